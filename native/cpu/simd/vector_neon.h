#pragma once

#include <arm_neon.h>

#include "cpu/simd/vector_types.h"

namespace lazulite::cpu::LAZULITE_ISA {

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

inline Vector<uint8_t> look_up(const uint8_t (&table)[16], Vector<uint8_t> places) {
  return vqtbl1q_u8(vld1q_u8(table), places);
}

inline Vector<int32_t> add_dot_pairs(Vector<int32_t> sums, Vector<int16_t> a, Vector<int16_t> b) {
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#ifdef LAZULITE_DOT_QUADS
// Both sides of a product are signed or neither is.
#define LAZULITE_SIGNED_QUADS
inline Vector<int32_t> add_dot_quads(Vector<int32_t> sums, Vector<int8_t> a, Vector<int8_t> b) {
  return vdotq_s32(sums, a, b);
}
inline Vector<int32_t> add_dot_quads(Vector<int32_t> sums, Vector<uint8_t> a, Vector<uint8_t> b) {
  return vreinterpretq_s32_u32(vdotq_u32(vreinterpretq_u32_s32(sums), a, b));
}
#else
inline Vector<int16_t> dot_byte_pairs(Vector<uint8_t> a, Vector<int8_t> b) {
  const auto codes = as_lanes<int8_t>(a);
  return vpaddq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(b)), vmull_high_s8(codes, b));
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

}  // namespace lazulite::cpu::LAZULITE_ISA
