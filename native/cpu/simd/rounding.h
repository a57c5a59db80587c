#pragma once

#include <algorithm>

#include "cpu/simd/math.h"

namespace lazulite::cpu::LAZULITE_ISA {

// How a block of activations is rounded to integers, which times `scale` stand for it.
struct Rounding {
  float factor, scale;

  // To integers from minus `largest` to that. Magnitudes are compared as integers, under which NaN
  // is the largest.
  template <int Count>
  [[gnu::always_inline]] static Rounding of(const float* x, float largest) {
    int32_t bits = 0;
    _Pragma("GCC unroll 2") for (int i = 0; i < Count; ++i) {
      bits = std::max(bits, std::bit_cast<int32_t>(x[i]) & 0x7fffffff);
    }
    const float peak = std::bit_cast<float>(bits);
    return {peak > 0x1p-100f ? largest / peak : 0, peak / largest};
  }

  // Returns the sum of the integers.
  template <int Count>
  [[gnu::always_inline]] int32_t apply(int16_t* values, const float* x) const {
    int32_t sum = 0;
    _Pragma("GCC unroll 2") for (int i = 0; i < Count; ++i) {
      const int32_t rounded = math::nearest_integer(x[i], factor).integer;
      values[i] = static_cast<int16_t>(rounded);
      sum += rounded;
    }
    return sum;
  }
};

}  // namespace lazulite::cpu::LAZULITE_ISA
