#pragma once

#include <cstring>

#include "cpu/instruction_set.h"

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(LAZULITE_NEON)
#include <arm_neon.h>
#endif

// The vector layer: the one file that knows which instruction set is being compiled. The portable
// build uses the compiler's generic 16-byte vectors, which become SSE2 or NEON. As every aarch64
// build defines __ARM_NEON, the NEON branch has a macro of its own.

// Tells the vectorizer that an output is either apart from each input or exactly on it.
#ifdef __clang__
#define LAZULITE_INDEPENDENT _Pragma("clang loop interleave(enable)")
#else
#define LAZULITE_INDEPENDENT _Pragma("GCC ivdep")
#endif
#define LAZULITE_UNROLL _Pragma("GCC unroll 16")

namespace lazulite::cpu::LAZULITE_ISA {

LAZULITE_DECLARE_LOOPS

#ifdef __AVX2__
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <typename T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

// There are no vectors of the half types, and Clang would stop at an overload that asked for one.
template <typename T>
struct VectorOf {};
template <typename T>
  requires std::is_arithmetic_v<T>
struct VectorOf<T> {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <typename T>
using Vector = typename VectorOf<T>::Type;

// Subtracting zero changes no value, not even -0, and so compiles to the broadcast alone.
template <typename T>
inline Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <typename T>
inline Vector<T> load(const T* from) {
  Vector<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename T>
inline void store(T* to, Vector<T> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// a * b + c, fused where the instruction set can. Nothing else is ever contracted.
template <typename T>
inline T multiply_add(T a, T b, T c) {
  return a * b + c;
}

#ifdef __AVX2__

inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline Vector<float> multiply_add(Vector<float> a, Vector<float> b, Vector<float> c) {
  return _mm256_fmadd_ps(a, b, c);
}
inline Vector<double> multiply_add(Vector<double> a, Vector<double> b, Vector<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}

inline __m128i load_halves(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
inline Vector<float> load(const Float16* from) { return _mm256_cvtph_ps(load_halves(from)); }
inline Vector<float> load(const BFloat16* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(from)), 16));
}
inline void store(Float16* to, Vector<float> vector) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

inline Vector<float> load_as_floats(const uint8_t* from) {
  return _mm256_cvtepi32_ps(
      _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

inline Vector<int32_t> lane_numbers() { return Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7}; }

inline Vector<float> pick_lanes(Vector<float> vector, Vector<int32_t> lanes) {
  return _mm256_permutevar8x32_ps(vector, reinterpret_cast<__m256i>(lanes));
}

// Multiplies 16-bit lanes, and adds the products of each neighbouring pair.
inline Vector<int32_t> dot_pairs(Vector<int16_t> a, Vector<int16_t> b) {
  return reinterpret_cast<Vector<int32_t>>(
      _mm256_madd_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
}

// In each 32-bit lane, the sum of its eight bytes' products. The codes are below 16.
inline Vector<int32_t> dot_octets(const Vector<uint8_t> (&codes)[2], const int8_t* x) {
  const auto products = [&](int half) {
    return _mm256_maddubs_epi16(reinterpret_cast<__m256i>(codes[half]),
                                reinterpret_cast<__m256i>(load(x + half * kVectorBytes)));
  };
  return dot_pairs(reinterpret_cast<Vector<int16_t>>(_mm256_add_epi16(products(0), products(1))),
                   splat<int16_t>(1));
}

inline void transpose(Vector<float> (&rows)[8]) {
  Vector<float> pairs[8], quads[8];
  LAZULITE_UNROLL
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  LAZULITE_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const int first = i / 4 * 4 + i % 4 / 2;
    quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
  LAZULITE_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

// Adds up the lanes of each of four vectors.
inline void sum_lanes(const Vector<float> (&vectors)[4], float (&sums)[4]) {
  const __m256 mixed = _mm256_hadd_ps(_mm256_hadd_ps(vectors[0], vectors[1]),
                                      _mm256_hadd_ps(vectors[2], vectors[3]));
  _mm_storeu_ps(sums, _mm256_castps256_ps128(mixed) + _mm256_extractf128_ps(mixed, 1));
}

#elif defined(LAZULITE_NEON)

inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline Vector<float> multiply_add(Vector<float> a, Vector<float> b, Vector<float> c) {
  return vfmaq_f32(c, a, b);
}
inline Vector<double> multiply_add(Vector<double> a, Vector<double> b, Vector<double> c) {
  return vfmaq_f64(c, a, b);
}

inline uint16x4_t load_halves(const void* from) {
  return vld1_u16(static_cast<const uint16_t*>(from));
}
inline Vector<float> load(const Float16* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from)));
}
inline Vector<float> load(const BFloat16* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(load_halves(from), 16));
}
inline void store(Float16* to, Vector<float> vector) {
  vst1_u16(reinterpret_cast<uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(vector)));
}

inline Vector<float> load_as_floats(const uint8_t* from) {
  uint32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes)))));
}

inline Vector<int32_t> lane_numbers() { return Vector<int32_t>{0, 1, 2, 3}; }

// The table instruction picks bytes, and those of lane n are 4n to 4n + 3.
inline Vector<float> pick_lanes(Vector<float> vector, Vector<int32_t> lanes) {
  const uint8x16_t bytes = vreinterpretq_u8_s32(lanes * 0x04040404 + 0x03020100);
  return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(vector), bytes));
}

inline Vector<int32_t> dot_pairs(Vector<int16_t> a, Vector<int16_t> b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#ifdef LAZULITE_DOT_QUADS
// Multiplies bytes, and adds the products of each four neighbours to a lane of `sums`.
inline Vector<int32_t> add_dot_quads(Vector<int32_t> sums, Vector<int8_t> a, Vector<int8_t> b) {
  return vdotq_s32(sums, a, b);
}
inline Vector<int32_t> add_dot_quads(Vector<int32_t> sums, Vector<uint8_t> a, Vector<uint8_t> b) {
  return vreinterpretq_s32_u32(vdotq_u32(vreinterpretq_u32_s32(sums), a, b));
}
#endif

// Interleaving the upper rows with the lower ones twice is a transposition.
inline void transpose(Vector<float> (&rows)[4]) {
  const float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
  LAZULITE_UNROLL
  for (int half = 0; half < 2; ++half) {
    rows[2 * half] = vzip1q_f32(even.val[half], odd.val[half]);
    rows[2 * half + 1] = vzip2q_f32(even.val[half], odd.val[half]);
  }
}
inline void transpose(Vector<double> (&rows)[2]) {
  const Vector<double> first = vzip1q_f64(rows[0], rows[1]);
  rows[1] = vzip2q_f64(rows[0], rows[1]);
  rows[0] = first;
}

inline void sum_lanes(const Vector<float> (&vectors)[4], float (&sums)[4]) {
  store(sums, vpaddq_f32(vpaddq_f32(vectors[0], vectors[1]), vpaddq_f32(vectors[2], vectors[3])));
}

#else

inline Vector<float> load(const Float16* from) {
  return Vector<float>{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
}
inline Vector<float> load(const BFloat16* from) {
  typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  return reinterpret_cast<Vector<float>>(__builtin_convertvector(halves, Vector<uint32_t>) << 16);
}
inline void store(Float16* to, Vector<float> vector) {
  for (int lane = 0; lane < kLanes<float>; ++lane) to[lane] = Float16(vector[lane]);
}

inline Vector<float> load_as_floats(const uint8_t* from) {
  return __builtin_convertvector((Vector<int32_t>{from[0], from[1], from[2], from[3]}),
                                 Vector<float>);
}

inline Vector<int32_t> lane_numbers() { return Vector<int32_t>{0, 1, 2, 3}; }

inline Vector<float> pick_lanes(Vector<float> vector, Vector<int32_t> lanes) {
  return Vector<float>{vector[lanes[0]], vector[lanes[1]], vector[lanes[2]], vector[lanes[3]]};
}

inline Vector<int32_t> dot_pairs(Vector<int16_t> a, Vector<int16_t> b) {
  const auto x = reinterpret_cast<Vector<int32_t>>(a), y = reinterpret_cast<Vector<int32_t>>(b);
  return (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
}

#endif

#ifndef __AVX2__
inline Vector<int32_t> dot_octets(const Vector<uint8_t> (&codes)[2], const int8_t* x) {
  Vector<int32_t> sums{};
  LAZULITE_UNROLL
  for (int half = 0; half < 2; ++half, x += kVectorBytes) {
#ifdef LAZULITE_DOT_QUADS
    sums = add_dot_quads(sums, reinterpret_cast<Vector<int8_t>>(codes[half]), load(x));
#else
    const auto a = reinterpret_cast<Vector<int16_t>>(codes[half]);
    const auto b = reinterpret_cast<Vector<int16_t>>(load(x));
    sums += dot_pairs(a & 15, b << 8 >> 8) + dot_pairs(a >> 8, b >> 8);
#endif
  }
  return sums;
}
#endif

// Zero in the lanes where `mask`, the result of a comparison, is false.
inline Vector<float> keep_lanes(Vector<float> vector, Vector<int32_t> mask) {
  return reinterpret_cast<Vector<float>>(reinterpret_cast<Vector<int32_t>>(vector) & mask);
}

template <typename V, int Lanes>
inline void transpose(V (&rows)[Lanes]) {
  std::remove_cvref_t<decltype(rows[0][0])> square[Lanes][Lanes];
  std::memcpy(square, rows, sizeof square);
  for (int row = 0; row < Lanes; ++row) {
    for (int column = 0; column < row; ++column)
      std::swap(square[row][column], square[column][row]);
  }
  std::memcpy(rows, square, sizeof square);
}

template <typename T, int Count>
inline void sum_lanes(const Vector<T> (&vectors)[Count], T (&sums)[Count]) {
  for (int i = 0; i < Count; ++i) {
    sums[i] = 0;
    for (int lane = 0; lane < kLanes<T>; ++lane) sums[i] += vectors[i][lane];
  }
}

// Combines `term(0)` to `term(count - 1)`, at least one. The running totals fill four vectors,
// which hides the latency of `combine` and keeps the rounding error of a sum small.
template <typename T, typename Term, typename Combine>
[[gnu::always_inline]] inline T fold_terms(int64_t count, Term term, Combine combine) {
  constexpr int kTotals = 4 * kLanes<T>;
  int64_t next = 1;
  T total = term(0);
  if (count >= kTotals) {
    T totals[kTotals];
    for (int lane = 0; lane < kTotals; ++lane) totals[lane] = term(lane);
    for (next = kTotals; next + kTotals <= count; next += kTotals) {
      _Pragma("GCC unroll 4") for (int lane = 0; lane < kTotals; ++lane) {
        totals[lane] = combine(totals[lane], term(next + lane));
      }
    }
    LAZULITE_UNROLL
    for (int half = kTotals / 2; half > 0; half /= 2) {
      _Pragma("GCC unroll 2") for (int lane = 0; lane < half; ++lane) {
        totals[lane] = combine(totals[lane], totals[lane + half]);
      }
    }
    total = totals[0];
  }
  for (; next < count; ++next) total = combine(total, term(next));
  return total;
}

}  // namespace lazulite::cpu::LAZULITE_ISA
