#pragma once

#include <bit>
#include <cmath>

#include "cpu/simd/vector.h"

// Elementary functions for float32, within a few units in the last place. They have no branches,
// so that loops over them vectorize, and an element gets the same bits in any lane or in a loop's
// scalar tail. The polynomials are minimax fits on the intervals that their comments give.
// Other types go to the standard library.
namespace lazulite::cpu::LAZULITE_ISA::math {

#define LAZULITE_LANEWISE [[gnu::always_inline]] inline

#define FROM_STANDARD_LIBRARY(name) \
  template <typename T>             \
  inline T name(T x) {              \
    return std::name(x);            \
  }
FROM_STANDARD_LIBRARY(exp)
FROM_STANDARD_LIBRARY(expm1)
FROM_STANDARD_LIBRARY(log)
FROM_STANDARD_LIBRARY(log2)
FROM_STANDARD_LIBRARY(log10)
FROM_STANDARD_LIBRARY(log1p)
FROM_STANDARD_LIBRARY(sin)
FROM_STANDARD_LIBRARY(cos)
FROM_STANDARD_LIBRARY(tan)
FROM_STANDARD_LIBRARY(asin)
FROM_STANDARD_LIBRARY(acos)
FROM_STANDARD_LIBRARY(atan)
FROM_STANDARD_LIBRARY(sinh)
FROM_STANDARD_LIBRARY(cosh)
FROM_STANDARD_LIBRARY(tanh)
FROM_STANDARD_LIBRARY(asinh)
FROM_STANDARD_LIBRARY(acosh)
FROM_STANDARD_LIBRARY(atanh)
FROM_STANDARD_LIBRARY(erf)
#undef FROM_STANDARD_LIBRARY

template <typename T>
inline T atan2(T y, T x) {
  return std::atan2(y, x);
}

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLog2E = 1.44269504f;
// ln 2 in two parts, the first so short that its product with an exponent is exact.
inline constexpr float kLn2High = 0x1.62e4p-1f;
inline constexpr float kLn2Low = 1.42860677e-6f;

// The coefficients start with the highest power's.
template <typename... Coefficients>
LAZULITE_LANEWISE float polynomial(float x, float sum, Coefficients... rest) {
  ((sum = multiply_add(sum, x, rest)), ...);
  return sum;
}

LAZULITE_LANEWISE float clamp(float x, float low, float high) {
  const float raised = x < low ? low : x;
  return raised > high ? high : raised;
}

LAZULITE_LANEWISE float power_of_two(int32_t n) { return std::bit_cast<float>((n + 127) << 23); }

struct Nearest {
  float real;
  int32_t integer;
};

// The integer nearest to x * factor. Beside 1.5 * 2^23, a float has no bits for a fraction.
LAZULITE_LANEWISE Nearest nearest_integer(float x, float factor) {
  constexpr float kShift = 0x1.8p23f;
  const float shifted = multiply_add(x, factor, kShift);
  return {shifted - kShift, std::bit_cast<int32_t>(shifted) - std::bit_cast<int32_t>(kShift)};
}

// exp(x) = 2^exponent * (1 + excess)
struct Exponential {
  int32_t exponent;
  float excess;
};

LAZULITE_LANEWISE Exponential split_exp(float x) {
  const Nearest n = nearest_integer(x, kLog2E);
  const float r = multiply_add(n.real, -kLn2Low, multiply_add(n.real, -kLn2High, x));
  // (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
  const float tail =
      polynomial(r, 0.00139465276f, 0.00836663134f, 0.0416662805f, 0.16666542f, 0.5f);
  return {n.integer, multiply_add(r * r, tail, r)};
}

LAZULITE_LANEWISE float exp(float x) {
  const auto [exponent, excess] = split_exp(clamp(x, -105.0f, 89.0f));
  // In two steps, so that subnormal results and those near overflow come out right.
  return (1 + excess) * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
}

// For x <= 0. Subnormal results become 0, since arithmetic on them is slow.
LAZULITE_LANEWISE float exp_nonpositive(float x) {
  const auto [exponent, excess] = split_exp(x);
  const float result = (1 + excess) * power_of_two(exponent);
  return x < -87.3f ? 0.0f : result;
}
inline double exp_nonpositive(double x) { return std::exp(x); }

LAZULITE_LANEWISE float expm1(float x) {
  const auto [exponent, excess] = split_exp(clamp(x, -20.0f, 89.0f));
  const float half_power = power_of_two(exponent - 1);
  const float result = 2 * multiply_add(half_power, excess, half_power - 0.5f);
  return std::fabs(x) < 0x1p-25f ? x : result;
}

// log(x) = exponent * ln 2 + fraction
struct Logarithm {
  float exponent;
  float fraction;
};

LAZULITE_LANEWISE Logarithm split_log(float x) {
  constexpr int32_t kSqrtHalf = 0x3f3504f3;
  const bool is_subnormal = x < 0x1p-126f;
  const int32_t offset = std::bit_cast<int32_t>(x * (is_subnormal ? 0x1p23f : 1.0f)) - kSqrtHalf;
  const float f = std::bit_cast<float>((offset & 0x7fffff) + kSqrtHalf) - 1;
  // (log(1 + f) - f + f^2 / 2) / f^3 for 1 + f from sqrt(1/2) to sqrt(2)
  const float tail = polynomial(f, -0.0786014125f, 0.128813803f, -0.131284177f, 0.141812176f,
                                -0.166245952f, 0.200022861f, -0.250008076f, 0.333333164f);
  return {static_cast<float>(offset >> 23) - (is_subnormal ? 23.0f : 0.0f),
          multiply_add(f * f, multiply_add(f, tail, -0.5f), f)};
}

LAZULITE_LANEWISE float with_log_limits(float x, float ordinary) {
  const float limit = x == 0 ? -kInfinity : __builtin_nanf("");
  const float finite = x > 0 ? ordinary : limit;
  return x == kInfinity ? x : finite;
}

LAZULITE_LANEWISE float log(float x) {
  const auto [e, fraction] = split_log(x);
  return with_log_limits(x, multiply_add(e, kLn2High, multiply_add(e, kLn2Low, fraction)));
}

LAZULITE_LANEWISE float log2(float x) {
  const auto [e, fraction] = split_log(x);
  return with_log_limits(x, multiply_add(fraction, kLog2E, e));
}

LAZULITE_LANEWISE float log10(float x) {
  constexpr float kHigh = 0x1.344p-2f, kLow = 4.60503907e-6f, kLog10E = 0.434294492f;
  const auto [e, fraction] = split_log(x);
  return with_log_limits(x, multiply_add(e, kHigh, multiply_add(fraction, kLog10E, e * kLow)));
}

LAZULITE_LANEWISE float log1p(float x) {
  const float sum = 1 + x;
  // What the sum rounded away, times the slope there. It is NaN only where the result is special.
  const float correction = (x - (sum - 1)) / sum;
  const float result = log(sum) + (correction == correction ? correction : 0.0f);
  return x == 0 ? x : result;
}

// Past this, the reduction below is not exact enough, and the standard library takes over.
inline constexpr float kLargestAngle = 32768;

// x = quadrant * pi / 2 + r
struct Angle {
  int32_t quadrant;
  float sin_r, cos_r;
};

LAZULITE_LANEWISE Angle split_angle(float x) {
  constexpr double kHalfPiHigh = 0x1.921fb544p0, kHalfPiLow = 6.077100506506192e-11;
  const Nearest n = nearest_integer(x, 0.636619772f);
  const double turns = n.real;
  const float r = static_cast<float>(x - turns * kHalfPiHigh - turns * kHalfPiLow);
  const float s = r * r;
  // Both for |r| <= pi / 4
  const float sine = polynomial(s, -0.000195108383f, 0.00833213143f, -0.166666538f);
  const float cosine = polynomial(s, 2.44312032e-05f, -0.0013887306f, 0.0416666456f, -0.5f, 1.0f);
  return {n.integer, std::copysign(multiply_add(r * s, sine, r), r), cosine};
}

LAZULITE_LANEWISE float sine_in_quadrant(Angle angle, int32_t quadrant) {
  const float value = (quadrant & 1) ? angle.cos_r : angle.sin_r;
  return std::bit_cast<float>(std::bit_cast<int32_t>(value) ^ ((quadrant & 2) << 30));
}

LAZULITE_LANEWISE float sin(float x) {
  const Angle angle = split_angle(x);
  return sine_in_quadrant(angle, angle.quadrant);
}

LAZULITE_LANEWISE float cos(float x) {
  const Angle angle = split_angle(x);
  return sine_in_quadrant(angle, angle.quadrant + 1);
}

LAZULITE_LANEWISE float tan(float x) {
  const Angle angle = split_angle(x);
  return sine_in_quadrant(angle, angle.quadrant) / sine_in_quadrant(angle, angle.quadrant + 1);
}

// pi / 2, and what rounding it to a float leaves out.
inline constexpr float kHalfPi = 1.57079637f, kHalfPiRest = -4.37113883e-8f;

// `quarters` quarter turns, less `angle`.
LAZULITE_LANEWISE float turns_less(float quarters, float angle) {
  return quarters * kHalfPi - (angle - quarters * kHalfPiRest);
}

// asin(a) for a up to 1/2. From there to 1, half of acos(a), which is asin(sqrt((1 - a) / 2)).
LAZULITE_LANEWISE float folded_asin(float a) {
  const float s = a > 0.5f ? 0.5f * (1 - a) : a * a;
  const float r = a > 0.5f ? std::sqrt(s) : a;
  // (asin(r) / r - 1) / r^2 for r <= 1/2
  const float tail =
      polynomial(s, 0.0422185659f, 0.0241475999f, 0.0454770997f, 0.0749524161f, 0.166667536f);
  return multiply_add(r * s, tail, r);
}

LAZULITE_LANEWISE float asin(float x) {
  const float a = std::fabs(x), folded = folded_asin(a);
  return std::copysign(a > 0.5f ? turns_less(1, 2 * folded) : folded, x);
}

LAZULITE_LANEWISE float acos(float x) {
  const float a = std::fabs(x), folded = folded_asin(a);
  const float outer = x > 0 ? 2 * folded : turns_less(2, 2 * folded);
  return a > 0.5f ? outer : turns_less(1, std::copysign(folded, x));
}

LAZULITE_LANEWISE float atan2(float y, float x) {
  const float rise = std::fabs(y), run = std::fabs(x);
  const bool is_steep = rise > run;
  const float quotient = (is_steep ? run : rise) / (is_steep ? rise : run);
  // Two zeros lie on the axis, and two infinities on the diagonal.
  const float r = rise == run ? (run == 0 ? 0.0f : 1.0f) : quotient;
  // (atan(r) / r - 1) / r^2 for r <= 1
  const float tail =
      polynomial(r * r, -0.00179362181f, 0.010914606f, -0.0311778467f, 0.0579575934f,
                 -0.0840345025f, 0.109521858f, -0.142642424f, 0.199985489f, -0.333332986f);
  const float shallow = multiply_add(r * (r * r), tail, r);
  const float acute = is_steep ? turns_less(1, shallow) : shallow;
  return std::copysign(std::bit_cast<int32_t>(x) < 0 ? turns_less(2, acute) : acute, y);
}

LAZULITE_LANEWISE float atan(float x) { return atan2(x, 1.0f); }

// exp(a) / 2 for a >= 0, which is finite a little further than exp(a).
LAZULITE_LANEWISE float half_exp(float a) {
  const auto [exponent, excess] = split_exp(clamp(a, 0.0f, 90.0f));
  return (1 + excess) * power_of_two((exponent >> 1) - 1) *
         power_of_two(exponent - (exponent >> 1));
}

LAZULITE_LANEWISE float sinh(float x) {
  const float a = std::fabs(x), half = half_exp(a);
  // (sinh(a) / a - 1) / a^2 for a <= 1
  const float tail =
      polynomial(a * a, 2.81743951e-06f, 0.000198360663f, 0.00833335053f, 0.166666672f);
  return std::copysign(a < 1 ? multiply_add(a * (a * a), tail, a) : half - 0.25f / half, x);
}

LAZULITE_LANEWISE float cosh(float x) {
  const float half = half_exp(std::fabs(x));
  return half + 0.25f / half;
}

// log(1 + excess), where 1 + excess is a + sqrt(a^2 +- 1). For a large `a`, whose square could
// overflow, that is log(2 a).
LAZULITE_LANEWISE float hyperbolic_angle(float a, float excess) {
  const bool is_large = a > 4096;
  return log1p(is_large ? a - 1 : excess) + (is_large ? kLn2High + kLn2Low : 0.0f);
}

LAZULITE_LANEWISE float asinh(float x) {
  const float a = std::fabs(x);
  return std::copysign(hyperbolic_angle(a, a + a * a / (1 + std::sqrt(1 + a * a))), x);
}

LAZULITE_LANEWISE float acosh(float x) {
  const float angle = hyperbolic_angle(x, (x - 1) + std::sqrt((x - 1) * (x + 1)));
  return x < 1 ? __builtin_nanf("") : angle;
}

LAZULITE_LANEWISE float atanh(float x) {
  const float a = std::fabs(x), twice = 2 * a;
  const float excess = a < 0.5f ? twice + twice * a / (1 - a) : twice / (1 - a);
  return std::copysign(0.5f * log1p(excess), x);
}

LAZULITE_LANEWISE float tanh(float x) {
  const float a = std::fabs(x);
  const float s = a * a;
  // (tanh(a) / a - 1) / a^2 for a <= 0.625
  const float tail =
      polynomial(s, -0.00571703678f, 0.0206505787f, -0.0537434965f, 0.133314908f, -0.333332837f);
  const float near = multiply_add(a * s, tail, a);
  const float decay = exp_nonpositive(-2 * a);
  const float far = 1 - 2 * decay / (1 + decay);
  return std::copysign(a < 0.625f ? near : far, x);
}

LAZULITE_LANEWISE float erf(float x) {
  const float a = clamp(std::fabs(x), 0.0f, 4.0f);
  // erf(a) / a - 1 for a <= 1
  const float tail = polynomial(a * a, 7.8891193e-05f, -0.000802084105f, 0.00518953521f,
                                -0.0268544443f, 0.112836003f, -0.37612626f, 0.128379166f);
  // log(1 - erf(a)) for a from 1 to 4
  const float log_rest = polynomial(a - 1, 0.0001855749f, -0.00182616641f, 0.00989089627f,
                                    -0.0415006913f, -0.84311831f, -2.6389668f, -1.84960556f);
  const float near = multiply_add(a, tail, a);
  const float far = 1 - exp_nonpositive(log_rest);
  return std::copysign(a < 1 ? near : far, x);
}

// erfinv(x) / x, as a function of w = -log(1 - x^2) up to 16.
LAZULITE_LANEWISE float erfinv_ratio(float w) {
  const float centre = polynomial(w - 2.5f, -8.59043237e-09f, 2.31843647e-08f, 4.63381326e-07f,
                                  -3.46211596e-06f, -4.95046606e-06f, 0.000218342218f,
                                  -0.00125276379f, -0.00417738408f, 0.246640295f, 1.50140941f);
  const float tail = polynomial(std::sqrt(w) - 3, -0.000178270173f, 8.48904674e-05f, 0.0013219479f,
                                -0.00365686975f, 0.00575065566f, -0.00762723712f, 0.00943734683f,
                                1.00167441f, 2.83297706f);
  return w < 5 ? centre : tail;
}

LAZULITE_LANEWISE float erfinv(float x) {
  const float w = -log((1 - x) * (1 + x));
  const float ratio = erfinv_ratio(w);
  return x * (w == kInfinity ? w : ratio);
}

inline double erfinv(double x) {
  constexpr double kSqrtPi = 1.7724538509055160;
  const double a = std::fabs(x);
  if (!(a < 1)) return a == 1 ? x * kInfinity : __builtin_nan("");
  const double w = -std::log((1 - a) * (1 + a));
  double y = w < 16 ? a * erfinv_ratio(static_cast<float>(w))
                    : std::sqrt(w + std::log(2 / (kSqrtPi * std::sqrt(w))));
  // Halley's method, on erfc where erf has run out of digits.
  for (int step = 0; step < 3; ++step) {
    const double error = a < 0.5 ? std::erf(y) - a : (1 - a) - std::erfc(y);
    y -= error / (2 / kSqrtPi * std::exp(-y * y) + y * error);
  }
  return std::copysign(y, x);
}

// The standard library has none of these three for complex numbers.
inline Complex64 log2(Complex64 z) { return std::log(z) * kLog2E; }

inline Complex64 expm1(Complex64 z) {
  const double x = z.real(), y = z.imag(), half_sine = std::sin(y / 2);
  return Complex64(std::expm1(x) * std::cos(y) - 2 * half_sine * half_sine,
                   std::exp(x) * std::sin(y));
}

inline Complex64 log1p(Complex64 z) {
  const double x = z.real(), y = z.imag();
  const double log_size =
      std::abs(z) < 0.5f ? std::log1p(x * (2 + x) + y * y) / 2 : std::log(std::hypot(1 + x, y));
  return Complex64(log_size, std::atan2(y, 1 + x));
}

}  // namespace lazulite::cpu::LAZULITE_ISA::math
