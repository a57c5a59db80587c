#pragma once

// What the source of a `fast.metal_kernel` may rely on, under the names that MLX gives them. It
// includes none of the library's own headers, whose names could clash with the user's.

#include <metal_stdlib>

#include "user_bfloat.h"

using namespace metal;

typedef half float16_t;
typedef bfloat bfloat16_t;

#define MLX_MTL_CONST static constexpr constant
#define MLX_MTL_PRAGMA_UNROLL _Pragma("clang loop unroll(full)")

// `min` and `max` are infinite where the type has infinities.
template <typename T>
struct Limits {
  static constexpr constant T min = metal::numeric_limits<T>::min();
  static constexpr constant T max = metal::numeric_limits<T>::max();
  static constexpr constant T finite_min = metal::numeric_limits<T>::min();
  static constexpr constant T finite_max = metal::numeric_limits<T>::max();
};

#define LAZULITE_FLOAT_LIMITS(T)                                               \
  template <>                                                                  \
  struct Limits<T> {                                                           \
    static constexpr constant T min = -metal::numeric_limits<T>::infinity();   \
    static constexpr constant T max = metal::numeric_limits<T>::infinity();    \
    static constexpr constant T finite_min = -metal::numeric_limits<T>::max(); \
    static constexpr constant T finite_max = metal::numeric_limits<T>::max();  \
  };
LAZULITE_FLOAT_LIMITS(float)
LAZULITE_FLOAT_LIMITS(half)
LAZULITE_FLOAT_LIMITS(bfloat)
#undef LAZULITE_FLOAT_LIMITS

// Metal has none. These are templates, so that a `log1p` in the user's header takes their place.
template <typename = void>
inline float log1p(float x) {
  const float sum = 1.0f + x;
  if (sum == 1.0f) return x;
  // What the sum rounded away, times the slope there. It is NaN only where the result is special.
  const float correction = (x - (sum - 1.0f)) / sum;
  return metal::precise::log(sum) + (metal::isnan(correction) ? 0.0f : correction);
}

template <typename = void>
inline bfloat log1p(bfloat x) {
  return bfloat(log1p<>(float(x)));
}

template <typename T, typename U>
inline T ceildiv(T total, U piece) {
  return (total + piece - 1) / piece;
}

// The offset of the element at a row-major position, in an input that has other strides.
template <typename Offset = int64_t>
inline Offset elem_to_loc(int64_t position, constant int* shape, constant int64_t* strides,
                          int ndim) {
  int64_t offset = 0;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    offset += position % shape[axis] * strides[axis];
    position /= shape[axis];
  }
  return Offset(offset);
}
