#pragma once

#include "graph/attributes.h"

// The attributes of the built-in primitives. Axes are stored counted from the front.
namespace lazulite::args {

struct ToDtype {
  Dtype dtype;
  LAZULITE_FIELDS(dtype)
};

struct ToShape {
  Dims shape;
  LAZULITE_FIELDS(shape)
};

struct Axis {
  int64_t axis;
  LAZULITE_FIELDS(axis)
};

struct Axes {
  Dims axes;
  LAZULITE_FIELDS(axes)
};

struct Placeholder {
  Dims shape;
  Dtype dtype;
  LAZULITE_FIELDS(shape, dtype)
};

// A subclass carries the rules, which only the transforms understand.
struct Custom : Attributes {
  int64_t count = 0;
};

struct Flatten {
  int64_t start_axis, end_axis;
  LAZULITE_FIELDS(start_axis, end_axis)
};

struct Unflatten {
  int64_t axis;
  Dims shape;
  LAZULITE_FIELDS(axis, shape)
};

struct Slice {
  Dims starts, stops, steps;
  LAZULITE_FIELDS(starts, stops, steps)

  Range range(const Dims& shape, size_t axis) const {
    return resolve_slice(shape[axis], starts[axis], stops[axis], steps[axis]);
  }
};

struct DynamicSlice {
  Dims axes, shape;
  LAZULITE_FIELDS(axes, shape)
};

struct AsStrided {
  Dims shape, strides;
  int64_t offset;
  LAZULITE_FIELDS(shape, strides, offset)
};

struct Gather {
  Dims axes;
  int64_t position;
  LAZULITE_FIELDS(axes, position)
};

struct Arange {
  double start, step;
  int64_t count;
  Dtype dtype;
  LAZULITE_FIELDS(start, step, count, dtype)
};

struct RandomBits {
  Dims shape;
  int64_t width;
  LAZULITE_FIELDS(shape, width)
};

struct Reduce {
  Dims axes;
  bool keepdims;
  LAZULITE_FIELDS(axes, keepdims)
};

struct ArgReduce {
  int64_t axis;
  bool keepdims;
  LAZULITE_FIELDS(axis, keepdims)
};

struct Scan {
  int64_t axis;
  bool reverse, inclusive;
  LAZULITE_FIELDS(axis, reverse, inclusive)
};

struct Partition {
  int64_t kth, axis;
  LAZULITE_FIELDS(kth, axis)
};

struct Bits {
  int64_t bits;
  LAZULITE_FIELDS(bits)
};

struct Count {
  int64_t count;
  LAZULITE_FIELDS(count)
};

struct QuantizedMatmul {
  bool transpose;
  int64_t group_size, bits, activation_bits;
  LAZULITE_FIELDS(transpose, group_size, bits, activation_bits)
};

// `type` is GGUF's number for the format.
struct Blocks {
  int64_t type;
  LAZULITE_FIELDS(type)
};

struct BlockMatmul {
  int64_t type;
  bool transpose;
  int64_t activation_bits;
  LAZULITE_FIELDS(type, transpose, activation_bits)
};

struct Convolution {
  Dims stride, padding_low, padding_high, kernel_dilation, input_dilation;
  int64_t groups;
  bool flip;
  LAZULITE_FIELDS(stride, padding_low, padding_high, kernel_dilation, input_dilation, groups, flip)
};

struct SolveTriangular {
  bool upper, unit_diagonal;
  LAZULITE_FIELDS(upper, unit_diagonal)
};

struct Norm {
  double eps;
  bool centered, has_weight, has_bias;
  LAZULITE_FIELDS(eps, centered, has_weight, has_bias)
};

struct Rope {
  int64_t dims;
  bool traditional;
  double scale;
  LAZULITE_FIELDS(dims, traditional, scale)
};

struct Attention {
  double scale;
  bool causal;
  int64_t window;
  double softcap;
  bool has_mask, has_sinks, has_length;
  LAZULITE_FIELDS(scale, causal, window, softcap, has_mask, has_sinks, has_length)

  // The optional inputs come last, in this order; an absent one is null.
  template <typename T>
  struct Optionals {
    const T *mask, *sinks, *length;
  };
  template <typename T, typename Inputs>
  Optionals<T> optionals(const Inputs& inputs) const {
    size_t next = inputs.size() - has_mask - has_sinks - has_length;
    const auto take = [&](bool present) -> const T* { return present ? inputs[next++] : nullptr; };
    return {take(has_mask), take(has_sinks), take(has_length)};
  }
};

struct PagedAttention {
  double scale;
  int64_t page_size, window;
  double softcap;
  bool has_sinks;
  LAZULITE_FIELDS(scale, page_size, window, softcap, has_sinks)
};

}  // namespace lazulite::args
