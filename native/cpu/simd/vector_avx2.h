#pragma once

#include <immintrin.h>

#include "cpu/simd/vector_types.h"

namespace lazulite::cpu::LAZULITE_ISA {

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

inline Vector<uint8_t> look_up(const uint8_t (&table)[16], Vector<uint8_t> places) {
  const __m256i both = _mm256_broadcastsi128_si256(load_halves(table));
  return as_lanes<uint8_t>(_mm256_shuffle_epi8(both, as_lanes<long long>(places)));
}

template <int Count>
inline Vector<uint16_t> look_up_shorts(const uint16_t* table, Vector<uint16_t> places) {
  const auto gather = [table](Vector<uint32_t> indices) {
    return _mm256_i32gather_epi32(reinterpret_cast<const int*>(table), as_lanes<long long>(indices),
                                  sizeof *table);
  };
  const auto both = as_lanes<uint32_t>(places);
  return as_lanes<uint16_t>(
      _mm256_blend_epi16(gather(both & 0xffff), _mm256_slli_epi32(gather(both >> 16), 16), 0xaa));
}

inline Vector<float> load_parts(const uint8_t* from, int64_t stride) {
  return _mm256_loadu2_m128(reinterpret_cast<const float*>(from + stride),
                            reinterpret_cast<const float*>(from));
}

inline void transpose_within_parts(Vector<float>* rows) {
  const __m256 ab_low = _mm256_shuffle_ps(rows[0], rows[1], 0x44),
               ab_high = _mm256_shuffle_ps(rows[0], rows[1], 0xee);
  const __m256 cd_low = _mm256_shuffle_ps(rows[2], rows[3], 0x44),
               cd_high = _mm256_shuffle_ps(rows[2], rows[3], 0xee);
  rows[0] = _mm256_shuffle_ps(ab_low, cd_low, 0x88);
  rows[1] = _mm256_shuffle_ps(ab_low, cd_low, 0xdd);
  rows[2] = _mm256_shuffle_ps(ab_high, cd_high, 0x88);
  rows[3] = _mm256_shuffle_ps(ab_high, cd_high, 0xdd);
}

#define LAZULITE_FOLDS_LANES
inline Vector<int32_t> lane_numbers() { return Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7}; }

inline Vector<float> pick_lanes(Vector<float> vector, Vector<int32_t> lanes) {
  return _mm256_permutevar8x32_ps(vector, reinterpret_cast<__m256i>(lanes));
}

inline Vector<int32_t> add_neighbours(Vector<int32_t> a, Vector<int32_t> b) {
  const __m256 x = as_lanes<float>(a), y = as_lanes<float>(b);
  return as_lanes<int32_t>(_mm256_shuffle_ps(x, y, 0x88)) +
         as_lanes<int32_t>(_mm256_shuffle_ps(x, y, 0xdd));
}
inline Vector<int32_t> add_short_neighbours(Vector<int32_t> a, Vector<int32_t> b) {
  const __m256i both = _mm256_packs_epi32(as_lanes<long long>(a), as_lanes<long long>(b));
  return as_lanes<int32_t>(_mm256_madd_epi16(both, _mm256_set1_epi16(1)));
}
inline Vector<int32_t> add_neighbouring_parts(Vector<int32_t> a, Vector<int32_t> b) {
  const __m256i x = as_lanes<long long>(a), y = as_lanes<long long>(b);
  return as_lanes<int32_t>(_mm256_permute2x128_si256(x, y, 0x21)) +
         as_lanes<int32_t>(_mm256_blend_epi32(x, y, 0xf0));
}

inline Vector<int32_t> add_dot_pairs(Vector<int32_t> sums, Vector<int16_t> a, Vector<int16_t> b) {
  return sums +
         as_lanes<int32_t>(_mm256_madd_epi16(as_lanes<long long>(a), as_lanes<long long>(b)));
}

inline Vector<int16_t> dot_byte_pairs(Vector<uint8_t> a, Vector<int8_t> b) {
  return as_lanes<int16_t>(_mm256_maddubs_epi16(as_lanes<long long>(a), as_lanes<long long>(b)));
}

inline Vector<float> splat_part(const float* from) {
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
}

inline Vector<float> add_part_lanes(Vector<float> total, Vector<float> a) {
  return total + _mm256_permute_ps(a, 0x00) + _mm256_permute_ps(a, 0x55) +
         _mm256_permute_ps(a, 0xaa) + _mm256_permute_ps(a, 0xff);
}

inline void transpose_parts(Vector<float> (&rows)[2]) {
  const Vector<float> first = _mm256_permute2f128_ps(rows[0], rows[1], 0x20);
  rows[1] = _mm256_permute2f128_ps(rows[0], rows[1], 0x31);
  rows[0] = first;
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

inline void sum_lanes(const Vector<float> (&vectors)[4], float (&sums)[4]) {
  const __m256 mixed = _mm256_hadd_ps(_mm256_hadd_ps(vectors[0], vectors[1]),
                                      _mm256_hadd_ps(vectors[2], vectors[3]));
  _mm_storeu_ps(sums, _mm256_castps256_ps128(mixed) + _mm256_extractf128_ps(mixed, 1));
}

}  // namespace lazulite::cpu::LAZULITE_ISA
