#pragma once

#include "cpu/simd/vector_types.h"

namespace lazulite::cpu::LAZULITE_ISA {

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

// Inlined into an unrolled decoder, it would take minutes to compile.
[[gnu::noinline]] inline Vector<uint8_t> look_up(const uint8_t (&table)[16],
                                                 Vector<uint8_t> places) {
  for (int lane = 0; lane < kVectorBytes; ++lane) places[lane] = table[places[lane]];
  return places;
}

inline Vector<int32_t> add_dot_pairs(Vector<int32_t> sums, Vector<int16_t> a, Vector<int16_t> b) {
  const auto x = as_lanes<int32_t>(a), y = as_lanes<int32_t>(b);
  return sums + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
}

inline Vector<int16_t> dot_byte_pairs(Vector<uint8_t> a, Vector<int8_t> b) {
  const auto x = as_lanes<uint16_t>(a);
  const auto y = as_lanes<int16_t>(b);
  return as_lanes<int16_t>(x & 255) * (y << 8 >> 8) + as_lanes<int16_t>(x >> 8) * (y >> 8);
}

}  // namespace lazulite::cpu::LAZULITE_ISA
