#pragma once

// Metal's library has no functions of bfloat, and converts no result to it. These compute in float,
// and round once. As templates they are compiled only if used, and yield to the user's own.

#include <metal_stdlib>

#define LAZULITE_ONE(name)         \
  template <typename Wide = float> \
  inline bfloat name(bfloat x) { return bfloat(name(Wide(x))); }
#define LAZULITE_TWO(name)         \
  template <typename Wide = float> \
  inline bfloat name(bfloat a, bfloat b) { return bfloat(name(Wide(a), Wide(b))); }
#define LAZULITE_THREE(name)       \
  template <typename Wide = float> \
  inline bfloat name(bfloat a, bfloat b, bfloat c) { return bfloat(name(Wide(a), Wide(b), Wide(c))); }
#define LAZULITE_FROM_LANE(name)   \
  template <typename Wide = float> \
  inline bfloat name(bfloat x, ushort lane) { return bfloat(name(Wide(x), lane)); }

#define LAZULITE_REAL_FUNCTIONS                                                                 \
  LAZULITE_ONE(exp) LAZULITE_ONE(exp2) LAZULITE_ONE(exp10) LAZULITE_ONE(log) LAZULITE_ONE(log2) \
  LAZULITE_ONE(log10) LAZULITE_ONE(sqrt) LAZULITE_ONE(rsqrt) LAZULITE_TWO(pow)                  \
  LAZULITE_TWO(powr) LAZULITE_ONE(sin) LAZULITE_ONE(cos) LAZULITE_ONE(tan) LAZULITE_ONE(sinpi)  \
  LAZULITE_ONE(cospi) LAZULITE_ONE(tanpi) LAZULITE_ONE(asin) LAZULITE_ONE(acos)                 \
  LAZULITE_ONE(atan) LAZULITE_TWO(atan2) LAZULITE_ONE(sinh) LAZULITE_ONE(cosh)                  \
  LAZULITE_ONE(tanh) LAZULITE_ONE(asinh) LAZULITE_ONE(acosh) LAZULITE_ONE(atanh)                \
  LAZULITE_ONE(abs) LAZULITE_ONE(fabs) LAZULITE_ONE(floor) LAZULITE_ONE(ceil)                   \
  LAZULITE_ONE(trunc) LAZULITE_ONE(rint) LAZULITE_ONE(round) LAZULITE_ONE(fract)                \
  LAZULITE_TWO(fmod) LAZULITE_TWO(fdim) LAZULITE_TWO(divide) LAZULITE_TWO(max)                  \
  LAZULITE_TWO(min) LAZULITE_TWO(fmax) LAZULITE_TWO(fmin) LAZULITE_THREE(fma)                   \
  LAZULITE_THREE(max3) LAZULITE_THREE(min3) LAZULITE_THREE(median3) LAZULITE_THREE(fmax3)       \
  LAZULITE_THREE(fmin3) LAZULITE_THREE(fmedian3)

namespace metal {

LAZULITE_REAL_FUNCTIONS
namespace fast {
LAZULITE_REAL_FUNCTIONS
}
namespace precise {
LAZULITE_REAL_FUNCTIONS
}

LAZULITE_ONE(simd_sum)
LAZULITE_ONE(simd_product)
LAZULITE_ONE(simd_max)
LAZULITE_ONE(simd_min)
LAZULITE_ONE(simd_prefix_inclusive_sum)
LAZULITE_ONE(simd_prefix_exclusive_sum)
LAZULITE_ONE(simd_prefix_inclusive_product)
LAZULITE_ONE(simd_prefix_exclusive_product)
LAZULITE_FROM_LANE(simd_broadcast)
LAZULITE_FROM_LANE(simd_shuffle)
LAZULITE_FROM_LANE(simd_shuffle_xor)
LAZULITE_FROM_LANE(simd_shuffle_up)
LAZULITE_FROM_LANE(simd_shuffle_down)
LAZULITE_FROM_LANE(simd_shuffle_rotate_up)
LAZULITE_FROM_LANE(simd_shuffle_rotate_down)

}  // namespace metal

#undef LAZULITE_REAL_FUNCTIONS
#undef LAZULITE_FROM_LANE
#undef LAZULITE_THREE
#undef LAZULITE_TWO
#undef LAZULITE_ONE
