#pragma once

#include <algorithm>

#include "cpu/simd/dispatch.h"
#include "cpu/simd/math.h"

// What the two quantized kernels share: activations as integers, and the sums of their products.
namespace lazulite::cpu::LAZULITE_ISA {

// The order of additions in every quantized product. A group's codes times its activations add up
// to an exact integer, in any order. That makes the group's term, and the terms are added to zero
// from the first group to the last. Both kernels round here and nowhere else, so a row's result has
// the same bits whatever other rows, and however many threads, the product has.
[[gnu::always_inline]] inline Vector<float> group_term(Vector<int32_t> products,
                                                       Vector<float> scale, Vector<float> bias,
                                                       Vector<float> x_sum) {
  return multiply_add(__builtin_convertvector(products, Vector<float>), scale, bias * x_sum);
}
[[gnu::always_inline]] inline Vector<float> add_group(Vector<float> total, Vector<float> term,
                                                      float x_scale) {
  return multiply_add(term, splat(x_scale), total);
}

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
    target.sums[group] = static_cast<float>(total);
  }
}

inline void narrow(const Activations& target, const float* x, int64_t groups, int64_t group_size) {
  dispatch_group_size(group_size,
                      [&]<int GroupSize>() { narrow_groups<GroupSize>(target, x, groups); });
}

}  // namespace lazulite::cpu::LAZULITE_ISA
