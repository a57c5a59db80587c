#pragma once

#include <algorithm>

#include "cpu/simd/math.h"

// What the two quantized kernels share: activations as integers, and the sums of their products.
namespace lazulite::cpu::LAZULITE_ISA {

// As ByteSums, for two 16-bit integers in each lane.
struct PairSums {
  static constexpr int kMostTerms = 64;
  Vector<int32_t> sums{};

  void add(Vector<uint32_t> codes, Vector<int32_t> x) {
    sums = add_dot_pairs(sums, as_lanes<int16_t>(codes), as_lanes<int16_t>(x));
  }
  Vector<int32_t> total() const { return sums; }
};

// Compares magnitudes as integers, under which NaN is the largest.
inline float largest_magnitude(const float* x, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, std::bit_cast<int32_t>(x[i]) & 0x7fffffff);
  }
  return std::bit_cast<float>(largest);
}

template <int GroupSize>
void narrow_groups(const Activations& target, const float* x, int64_t groups) {
  const float largest = target.as_bytes ? 127 : 32767;
  int16_t* values = target.values;
  for (int64_t group = 0; group < groups; ++group, x += GroupSize, values += GroupSize) {
    const float peak = largest_magnitude(x, GroupSize);
    const float factor = peak > 0x1p-100f ? largest / peak : 0;
    int32_t total = 0;
    _Pragma("GCC unroll 2") for (int i = 0; i < GroupSize; ++i) {
      const int32_t rounded = math::nearest_integer(x[i], factor).integer;
      values[i] = static_cast<int16_t>(rounded);
      total += rounded;
    }
    target.scales[group] = peak / largest;
    target.sums[group] = peak / largest * total;
  }
}

inline void narrow(const Activations& target, const float* x, int64_t groups, int64_t group_size) {
  if (group_size == 16) return narrow_groups<16>(target, x, groups);
  if (group_size == 32) return narrow_groups<32>(target, x, groups);
  if (group_size == 64) return narrow_groups<64>(target, x, groups);
  narrow_groups<128>(target, x, groups);
}

}  // namespace lazulite::cpu::LAZULITE_ISA
