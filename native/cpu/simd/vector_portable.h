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

inline Vector<uint8_t> look_up(const uint8_t (&table)[16], Vector<uint8_t> places) {
  for (int lane = 0; lane < kVectorBytes; ++lane) places[lane] = table[places[lane]];
  return places;
}

inline Vector<int32_t> lane_numbers() { return Vector<int32_t>{0, 1, 2, 3}; }

inline Vector<float> pick_lanes(Vector<float> vector, Vector<int32_t> lanes) {
  return Vector<float>{vector[lanes[0]], vector[lanes[1]], vector[lanes[2]], vector[lanes[3]]};
}

inline Vector<int32_t> add_neighbours(Vector<int32_t> a, Vector<int32_t> b) {
  return Vector<int32_t>{a[0], a[2], b[0], b[2]} + Vector<int32_t>{a[1], a[3], b[1], b[3]};
}

inline Vector<int32_t> add_dot_pairs(Vector<int32_t> sums, Vector<int16_t> a, Vector<int16_t> b) {
  const auto x = as_lanes<int32_t>(a), y = as_lanes<int32_t>(b);
  return sums + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
}

// Eight additions of two products each are all that 16 bits hold.
struct ByteSums {
  static constexpr int kMostTerms = 8;
  Vector<int16_t> halves{};

  void add(Vector<uint32_t> codes, Vector<int32_t> x) {
    const auto a = as_lanes<int16_t>(codes), b = as_lanes<int16_t>(x);
    halves += (a & 15) * (b << 8 >> 8) + (a >> 8) * (b >> 8);
  }
  Vector<int32_t> total() const {
    const auto both = as_lanes<int32_t>(halves);
    return (both << 16 >> 16) + (both >> 16);
  }
};

}  // namespace lazulite::cpu::LAZULITE_ISA
