#pragma once

// GCC 12 takes the undefined vectors in its own header for a mistake.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/simd/vector_types.h"

namespace lazulite::cpu::LAZULITE_ISA {

inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline Vector<float> multiply_add(Vector<float> a, Vector<float> b, Vector<float> c) {
  return _mm512_fmadd_ps(a, b, c);
}
inline Vector<double> multiply_add(Vector<double> a, Vector<double> b, Vector<double> c) {
  return _mm512_fmadd_pd(a, b, c);
}

inline __m256i load_halves(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
inline Vector<float> load(const Float16* from) { return _mm512_cvtph_ps(load_halves(from)); }
inline Vector<float> load(const BFloat16* from) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(from)), 16));
}
inline void store(Float16* to, Vector<float> vector) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

inline Vector<float> load_as_floats(const uint8_t* from) {
  return _mm512_cvtepi32_ps(
      _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

inline Vector<uint8_t> look_up(const uint8_t (&table)[16], Vector<uint8_t> places) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return as_lanes<uint8_t>(
      _mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), as_lanes<long long>(places)));
}

// A permutation reads 64 entries, far faster than a gather does. Each further bit of the places
// chooses between two such results.
template <int Count>
[[gnu::always_inline]] inline Vector<uint16_t> look_up_shorts(const uint16_t* table,
                                                              Vector<uint16_t> places) {
  const __m512i indices = as_lanes<long long>(places);
  if constexpr (Count == 64) {
    return as_lanes<uint16_t>(_mm512_permutex2var_epi16(_mm512_loadu_si512(table), indices,
                                                        _mm512_loadu_si512(table + 32)));
  } else {
    const __m512i low = as_lanes<long long>(look_up_shorts<Count / 2>(table, places));
    const __m512i high = as_lanes<long long>(look_up_shorts<Count / 2>(table + Count / 2, places));
    const __mmask32 is_high = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(Count / 2));
    return as_lanes<uint16_t>(_mm512_mask_blend_epi16(is_high, low, high));
  }
}

inline Vector<float> load_parts(const uint8_t* from, int64_t stride) {
  const auto part = [&](int i) {
    return _mm_loadu_ps(reinterpret_cast<const float*>(from + i * stride));
  };
  const __m512 first = _mm512_castps128_ps512(part(0));
  const __m512 two = _mm512_mask_broadcast_f32x4(first, 0x00f0, part(1));
  const __m512 three = _mm512_mask_broadcast_f32x4(two, 0x0f00, part(2));
  return _mm512_mask_broadcast_f32x4(three, 0xf000, part(3));
}

#define LAZULITE_FOLDS_LANES
inline Vector<int32_t> lane_numbers() {
  return Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

inline Vector<float> pick_lanes(Vector<float> vector, Vector<int32_t> lanes) {
  return _mm512_permutexvar_ps(as_lanes<long long>(lanes), vector);
}

inline Vector<int32_t> add_neighbours(Vector<int32_t> a, Vector<int32_t> b) {
  const __m512 x = as_lanes<float>(a), y = as_lanes<float>(b);
  return as_lanes<int32_t>(_mm512_shuffle_ps(x, y, 0x88)) +
         as_lanes<int32_t>(_mm512_shuffle_ps(x, y, 0xdd));
}
inline Vector<int32_t> add_short_neighbours(Vector<int32_t> a, Vector<int32_t> b) {
  const __m512i both = _mm512_packs_epi32(as_lanes<long long>(a), as_lanes<long long>(b));
  return as_lanes<int32_t>(_mm512_madd_epi16(both, _mm512_set1_epi16(1)));
}
inline Vector<int32_t> add_neighbouring_parts(Vector<int32_t> a, Vector<int32_t> b) {
  const __m512i x = as_lanes<long long>(a), y = as_lanes<long long>(b);
  return as_lanes<int32_t>(_mm512_shuffle_i32x4(x, y, 0x88)) +
         as_lanes<int32_t>(_mm512_shuffle_i32x4(x, y, 0xdd));
}

#ifdef __AVX512VNNI__

inline Vector<int32_t> add_dot_pairs(Vector<int32_t> sums, Vector<int16_t> a, Vector<int16_t> b) {
  return as_lanes<int32_t>(_mm512_dpwssd_epi32(as_lanes<long long>(sums), as_lanes<long long>(a),
                                               as_lanes<long long>(b)));
}

#define LAZULITE_DOT_QUADS
inline Vector<int32_t> add_dot_quads(Vector<int32_t> sums, Vector<uint8_t> a, Vector<int8_t> b) {
  return as_lanes<int32_t>(_mm512_dpbusd_epi32(as_lanes<long long>(sums), as_lanes<long long>(a),
                                               as_lanes<long long>(b)));
}

#else

inline Vector<int32_t> add_dot_pairs(Vector<int32_t> sums, Vector<int16_t> a, Vector<int16_t> b) {
  return sums +
         as_lanes<int32_t>(_mm512_madd_epi16(as_lanes<long long>(a), as_lanes<long long>(b)));
}

inline Vector<int16_t> dot_byte_pairs(Vector<uint8_t> a, Vector<int8_t> b) {
  return as_lanes<int16_t>(_mm512_maddubs_epi16(as_lanes<long long>(a), as_lanes<long long>(b)));
}

#endif

#ifdef __AVX512BF16__
// Each lane of `a` and `b` holds two bfloat16. Subnormal numbers count as zero.
inline Vector<float> multiply_add_pairs(Vector<float> a, Vector<float> b, Vector<float> c) {
  return _mm512_dpbf16_ps(c, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
}
#endif

// Transposes the four-by-four square whose elements are the quarters of these vectors.
inline void transpose_quarters(Vector<float>& a, Vector<float>& b, Vector<float>& c,
                               Vector<float>& d) {
  const __m512 ab_low = _mm512_shuffle_f32x4(a, b, 0x44),
               ab_high = _mm512_shuffle_f32x4(a, b, 0xee);
  const __m512 cd_low = _mm512_shuffle_f32x4(c, d, 0x44),
               cd_high = _mm512_shuffle_f32x4(c, d, 0xee);
  a = _mm512_shuffle_f32x4(ab_low, cd_low, 0x88);
  b = _mm512_shuffle_f32x4(ab_low, cd_low, 0xdd);
  c = _mm512_shuffle_f32x4(ab_high, cd_high, 0x88);
  d = _mm512_shuffle_f32x4(ab_high, cd_high, 0xdd);
}

inline void transpose_parts(Vector<float> (&rows)[4]) {
  transpose_quarters(rows[0], rows[1], rows[2], rows[3]);
}

inline Vector<float> splat_part(const float* from) {
  return _mm512_broadcast_f32x4(_mm_loadu_ps(from));
}

inline Vector<float> add_part_lanes(Vector<float> total, Vector<float> a) {
  return total + _mm512_permute_ps(a, 0x00) + _mm512_permute_ps(a, 0x55) +
         _mm512_permute_ps(a, 0xaa) + _mm512_permute_ps(a, 0xff);
}

inline void transpose_within_parts(Vector<float>* rows) {
  const __m512 ab_low = _mm512_unpacklo_ps(rows[0], rows[1]),
               ab_high = _mm512_unpackhi_ps(rows[0], rows[1]);
  const __m512 cd_low = _mm512_unpacklo_ps(rows[2], rows[3]),
               cd_high = _mm512_unpackhi_ps(rows[2], rows[3]);
  rows[0] = _mm512_shuffle_ps(ab_low, cd_low, 0x44);
  rows[1] = _mm512_shuffle_ps(ab_low, cd_low, 0xee);
  rows[2] = _mm512_shuffle_ps(ab_high, cd_high, 0x44);
  rows[3] = _mm512_shuffle_ps(ab_high, cd_high, 0xee);
}

[[gnu::always_inline]] inline void transpose(Vector<float> (&rows)[16]) {
  LAZULITE_UNROLL
  for (int i = 0; i < 16; i += 4) transpose_within_parts(rows + i);
  LAZULITE_UNROLL
  for (int i = 0; i < 4; ++i) transpose_quarters(rows[i], rows[i + 4], rows[i + 8], rows[i + 12]);
}

inline void sum_lanes(const Vector<float> (&vectors)[4], float (&sums)[4]) {
  Vector<float> rows[4] = {vectors[0], vectors[1], vectors[2], vectors[3]};
  transpose_within_parts(rows);
  const __m512 quarters = (rows[0] + rows[1]) + (rows[2] + rows[3]);
  const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
  _mm_storeu_ps(sums, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

}  // namespace lazulite::cpu::LAZULITE_ISA
