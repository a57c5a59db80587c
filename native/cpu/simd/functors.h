#pragma once

#include "cpu/simd/math.h"

// What each elementwise op does to one element, under the id that it has in elementwise.def.
// Integers wrap around, and no input is undefined.
namespace lazulite::cpu::LAZULITE_ISA::functors {

template <typename T>
concept RealNumber = std::is_floating_point_v<T>;
template <typename T>
concept ComplexNumber = std::is_same_v<T, Complex64>;

// Unlike ||, it is no branch, which would keep a loop from being vectorized.
LAZULITE_LANEWISE bool either(bool a, bool b) { return a | b; }

template <typename T>
LAZULITE_LANEWISE bool is_nan(T x) {
  return x != x;
}

template <typename T>
LAZULITE_LANEWISE bool is_inf(T x) {
  if constexpr (ComplexNumber<T>) return is_inf(x.real()) || is_inf(x.imag());
  if constexpr (RealNumber<T>) return std::fabs(x) == math::kInfinity;
  return false;
}

// Complex numbers are ordered by their real parts, then by their imaginary parts.
template <typename T>
LAZULITE_LANEWISE bool less(T a, T b) {
  if constexpr (ComplexNumber<T>) {
    if (is_nan(a) || is_nan(b)) return false;
    return a.real() < b.real() || (a.real() == b.real() && a.imag() < b.imag());
  } else {
    return a < b;
  }
}

template <typename T>
LAZULITE_LANEWISE T multiply(T a, T b) {
  if constexpr (ComplexNumber<T>) {
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  } else if constexpr (std::is_same_v<T, bool>) {
    return a & b;
  } else {
    return static_cast<T>(a * b);
  }
}

template <typename T>
LAZULITE_LANEWISE T conjugate(T x) {
  if constexpr (ComplexNumber<T>) return std::conj(x);
  return x;
}

template <typename T>
LAZULITE_LANEWISE T imaginary_part(T x) {
  if constexpr (ComplexNumber<T>) return x.imag();
  return 0;
}

template <typename T>
LAZULITE_LANEWISE T absolute(T x) {
  if constexpr (RealNumber<T> || ComplexNumber<T>) {
    return std::abs(x);
  } else {
    return less(x, T(0)) ? static_cast<T>(T(0) - x) : x;
  }
}

template <typename T>
LAZULITE_LANEWISE T sign(T x) {
  if constexpr (ComplexNumber<T>) {
    return x == T(0) ? x : x / std::abs(x);
  } else {
    return is_nan(x) ? x : static_cast<T>(less(T(0), x) - less(x, T(0)));
  }
}

template <typename T, typename Round>
LAZULITE_LANEWISE T rounded(T x, Round round) {
  if constexpr (ComplexNumber<T>) return {round(x.real()), round(x.imag())};
  if constexpr (RealNumber<T>) return round(x);
  return x;
}

template <typename T>
LAZULITE_LANEWISE T sigmoid(T x) {
  if constexpr (ComplexNumber<T>) {
    return T(1) / (T(1) + std::exp(-x));
  } else {
    const T decay = math::exp(-std::fabs(x));
    return (x < 0 ? decay : T(1)) / (1 + decay);
  }
}

template <typename T>
struct Division {
  T quotient, remainder;
};

// Python's: the quotient is rounded down, and the remainder has the divisor's sign.
template <typename T>
LAZULITE_LANEWISE Division<T> floor_division(T a, T b) {
  if constexpr (RealNumber<T>) {
    const T truncated = std::fmod(a, b);
    if (b == 0) return {a / b, truncated};
    const bool overshot = truncated != 0 && (truncated < 0) != (b < 0);
    const T quotient = std::rint((a - truncated) / b) - overshot;
    const T remainder = overshot ? truncated + b : truncated;
    return {quotient == 0 ? std::copysign(T(0), a / b) : quotient, std::copysign(remainder, b)};
  } else {
    if (b == 0) return {0, a};
    // The smallest integer divided by -1 would trap.
    if (std::is_signed_v<T> && b == T(-1)) return {static_cast<T>(T(0) - a), 0};
    const T truncated = a % b;
    const bool overshot = truncated != 0 && less(truncated, T(0)) != less(b, T(0));
    return {static_cast<T>(a / b - overshot), overshot ? static_cast<T>(truncated + b) : truncated};
  }
}

template <typename T>
LAZULITE_LANEWISE T power(T base, T exponent) {
  if constexpr (ComplexNumber<T>) {
    if (exponent == T(0)) return 1;
    if (base == T(0) && exponent.real() > 0) return 0;
    return T(std::pow(std::complex<double>(base), std::complex<double>(exponent)));
  } else if constexpr (RealNumber<T>) {
    return std::pow(base, exponent);
  } else {
    if (less(exponent, T(0)) && absolute(base) != 1) return 0;
    T result = 1;
    for (uint64_t bits = exponent; bits != 0; bits >>= 1, base = multiply(base, base)) {
      if (bits & 1) result = multiply(result, base);
    }
    return result;
  }
}

template <typename T>
LAZULITE_LANEWISE T log_add_exp(T a, T b) {
  const T high = less(a, b) ? b : a;
  const T low = less(a, b) ? a : b;
  const T sum = high + math::log1p(math::exp(low - high));
  if constexpr (ComplexNumber<T>) {
    return low.real() == -math::kInfinity ? high : sum;
  } else {
    // Equal infinities would make the difference NaN.
    return ((a == b) & is_inf(a)) ? a : sum;
  }
}

template <typename T>
LAZULITE_LANEWISE bool shifts_within(T distance) {
  return static_cast<std::make_unsigned_t<T>>(distance) < 8 * sizeof(T);
}

#define FUNCTOR(id, parameters, ...)                      \
  struct id {                                             \
    template <typename T>                                 \
    [[gnu::always_inline]] static auto apply parameters { \
      return __VA_ARGS__;                                 \
    }                                                     \
  };
#define UNARY(id, ...) FUNCTOR(id, (T x), __VA_ARGS__)
#define BINARY(id, ...) FUNCTOR(id, (T a, T b), __VA_ARGS__)

UNARY(Abs, absolute(x))
UNARY(Negative, -x)
UNARY(Sign, sign(x))
UNARY(Floor, rounded(x, [](auto part) { return std::floor(part); }))
UNARY(Ceil, rounded(x, [](auto part) { return std::ceil(part); }))
UNARY(Trunc, rounded(x, [](auto part) { return std::trunc(part); }))
UNARY(Rint, rounded(x, [](auto part) { return std::rint(part); }))
UNARY(Square, multiply(x, x))
UNARY(Sqrt, std::sqrt(x))
UNARY(Rsqrt, T(1) / std::sqrt(x))
UNARY(Exp, math::exp(x))
UNARY(Expm1, math::expm1(x))
UNARY(Log, math::log(x))
UNARY(Log2, math::log2(x))
UNARY(Log10, math::log10(x))
UNARY(Log1p, math::log1p(x))
UNARY(Sin, math::sin(x))
UNARY(Cos, math::cos(x))
UNARY(Tan, math::tan(x))
UNARY(Arcsin, math::asin(x))
UNARY(Arccos, math::acos(x))
UNARY(Arctan, math::atan(x))
UNARY(Sinh, math::sinh(x))
UNARY(Cosh, math::cosh(x))
UNARY(Tanh, math::tanh(x))
UNARY(Arcsinh, math::asinh(x))
UNARY(Arccosh, math::acosh(x))
UNARY(Arctanh, math::atanh(x))
UNARY(Erf, math::erf(x))
UNARY(Erfinv, math::erfinv(x))
UNARY(Sigmoid, sigmoid(x))
UNARY(LogicalNot, !x)
UNARY(BitwiseInvert, x ^ static_cast<T>(-1))
UNARY(Conjugate, conjugate(x))
UNARY(Real, x)  // storing it as the result's dtype drops the imaginary part
UNARY(Imag, imaginary_part(x))
UNARY(IsNan, is_nan(x))
UNARY(IsInf, is_inf(x))
UNARY(IsFinite, !either(is_nan(x), is_inf(x)))

BINARY(Add, a + b)
BINARY(Subtract, a - b)
BINARY(Multiply, multiply(a, b))
BINARY(Divide, a / b)
BINARY(FloorDivide, floor_division(a, b).quotient)
BINARY(Remainder, floor_division(a, b).remainder)
BINARY(Power, power(a, b))
BINARY(Maximum, either(less(b, a), is_nan(a)) ? a : b)
BINARY(Minimum, either(less(a, b), is_nan(a)) ? a : b)
BINARY(LogAddExp, log_add_exp(a, b))
BINARY(Arctan2, math::atan2(a, b))
BINARY(Equal, a == b)
BINARY(NotEqual, a != b)
BINARY(Less, less(a, b))
BINARY(LessEqual, either(less(a, b), a == b))
BINARY(Greater, less(b, a))
BINARY(GreaterEqual, either(less(b, a), a == b))
BINARY(LogicalAnd, a& b)
BINARY(LogicalOr, a | b)
BINARY(BitwiseAnd, a& b)
BINARY(BitwiseOr, a | b)
BINARY(BitwiseXor, a ^ b)
BINARY(LeftShift, shifts_within(b) ? a << b : 0)
BINARY(RightShift, shifts_within(b) ? a >> b : less(a, T(0)) ? T(-1) : T(0))

FUNCTOR(Where, (uint8_t condition, T x, T y), condition != 0 ? x : y)

#undef BINARY
#undef UNARY
#undef FUNCTOR

}  // namespace lazulite::cpu::LAZULITE_ISA::functors
