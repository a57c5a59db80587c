#include "ops/checks.h"
#include "ops/ops.h"

namespace lazulite {
namespace {

// Keeps the arithmetic on a convolution's geometry far from overflow.
constexpr int64_t kLargestStep = int64_t{1} << 24;

void check_geometry(const Query& query, const Dims& values, int64_t least, const char* role) {
  const int64_t spatial_rank = query.input(0).rank() - 2;
  if (rank_of(values) != spatial_rank) {
    fail(query.name, "Expected a ", role, " for each of ", spatial_rank,
         " spatial axes, but received ", values, ".");
  }
  for (int64_t value : values) {
    if (value < least || value > kLargestStep) {
      fail(query.name, "The ", role, " must lie between ", least, " and ", kLargestStep,
           ", but is ", values, ".");
    }
  }
}

void check_channels(const Query& query, int64_t groups) {
  const Type& input = query.input(0);
  const Type& weight = query.input(1);
  if (groups < 1 || input.size(-1) % groups != 0 || weight.size(0) % groups != 0) {
    fail(query.name, "Cannot split ", input.size(-1), " input and ", weight.size(0),
         " output channels into ", groups, " groups.");
  }
  if (weight.size(-1) != input.size(-1) / groups) {
    fail(query.name, "An input of shape ", input.shape, " in ", groups,
         " groups needs weights for ", input.size(-1) / groups, " channels, but their shape is ",
         weight.shape, ".");
  }
}

// The extent of `count` elements that lie `dilation` apart.
int64_t dilated(const Query& query, int64_t count, int64_t dilation) {
  check_shape(query.name, {count, dilation});
  return count == 0 ? 0 : (count - 1) * dilation + 1;
}

void require_full_precision(const Query& query, const Type& type) {
  if (!is_inexact(type.dtype) || is_half(type.dtype)) {
    fail(query.name, "Expected float32, float64 or complex64, but received ", type.dtype, ".");
  }
}

}  // namespace

Array ops::matmul(const Array& a, const Array& b) {
  if (a.rank() == 0 || b.rank() == 0) {
    fail("matmul", "Cannot multiply ", a.shape(), " by ", b.shape(), ": use * for a scalar.");
  }
  if (a.rank() == 1 || b.rank() == 1) {
    const Array product =
        matmul(a.rank() == 1 ? expand_dims(a, {0}) : a, b.rank() == 1 ? expand_dims(b, {1}) : b);
    if (a.rank() == b.rank()) return squeeze(product, {0, 1});
    return squeeze(product, {a.rank() == 1 ? -2 : -1});
  }
  return apply(Op::Matmul, promoted({a, b}));
}

Types infer::matmul(const Query& query) {
  const Type& a = query.input(0);
  const Type& b = query.input(1);
  require_rank(query, a, 2);
  require_rank(query, b, 2);
  if (!is_inexact(a.dtype)) {
    fail(query.name, "Cannot multiply matrices of ", a.dtype, ". Cast one to a floating type.");
  }
  if (a.size(-1) != b.size(-2)) {
    fail(query.name, "Cannot multiply ", a.shape, " by ", b.shape, ": the inner sizes ", a.size(-1),
         " and ", b.size(-2), " differ.");
  }
  Dims shape = broadcast_shapes(query.name, without_last(a.shape, 2), without_last(b.shape, 2));
  shape.push_back(a.size(-2));
  shape.push_back(b.size(-1));
  return {{a.dtype, shape}};
}

Types infer::gathered_product(const Query& query, const Dims& stack) {
  const Type &x = query.input(0), &index = *query.inputs.back();
  require_rank(query, x, 1);
  require_floating(query, x);
  require_integer(query, index, "indices");
  if (stack.size() != 3 || x.size(-1) != stack[1])
    fail(query.name, "Cannot multiply rows of ", x.shape, " by a stack of matrices ", stack, ".");
  Dims shape = broadcast_shapes(query.name, without_last(x.shape, 1), index.shape);
  shape.push_back(stack[2]);
  return {{x.dtype, shape}};
}

Array ops::gather_mm(const Array& x, const Array& matrices, const Array& index) {
  // The kernels widen halves as they read them, and so only the chosen matrices.
  if (x.dtype() == compute_type(matrices.dtype())) return apply(Op::GatherMm, {x, matrices, index});
  const Arrays operands = promoted({x, matrices});
  return apply(Op::GatherMm, {operands[0], operands[1], index});
}

Types infer::gather_mm(const Query& query) {
  const Dtype left = query.input(0).dtype, right = query.input(1).dtype;
  if (left != right && left != compute_type(right))
    fail(query.name, "Cannot multiply ", left, " by ", right, ".");
  return gathered_product(query, query.input(1).shape);
}

Array ops::gather_mm_backward(const Array& left, const Array& right, const Array& index,
                              int64_t count) {
  const Arrays operands = promoted({left, right});
  return apply(Op::GatherMmBackward, {operands[0], operands[1], index}, args::Count{count});
}

Types infer::gather_mm_backward(const Query& query) {
  const Type &left = query.input(0), &right = query.input(1), &index = query.input(2);
  require_floating(query, left);
  require_integer(query, index, "indices");
  if (left.rank() != 2 || right.rank() != 2 || left.size(0) != right.size(0) ||
      left.dtype != right.dtype) {
    fail(query.name, "Expected two matrices of one dtype and as many rows, not ", left.shape,
         " and ", right.shape, ".");
  }
  require_shape(query, index, {left.size(0)}, "indices");
  const Dims shape{query.arguments<args::Count>().count, left.size(1), right.size(1)};
  check_shape(query.name, shape);
  return {{left.dtype, shape}};
}

Array ops::convolution(const Array& input, const Array& weight, args::Convolution arguments) {
  return apply(Op::Convolution, promoted({input, weight}), std::move(arguments));
}

Types infer::convolution(const Query& query) {
  const Type& input = query.input(0);
  const Type& weight = query.input(1);
  const auto& geometry = query.arguments<args::Convolution>();
  require_rank(query, input, 3);
  require_floating(query, input);
  if (weight.rank() != input.rank()) {
    fail(query.name, "The input ", input.shape, " and the weights ", weight.shape,
         " must have the same number of dimensions.");
  }
  check_geometry(query, geometry.stride, 1, "stride");
  check_geometry(query, geometry.padding_low, -kLargestStep, "padding");
  check_geometry(query, geometry.padding_high, -kLargestStep, "padding");
  check_geometry(query, geometry.kernel_dilation, 1, "dilation");
  check_geometry(query, geometry.input_dilation, 1, "dilation");
  check_channels(query, geometry.groups);

  Dims shape{input.size(0)};
  for (int64_t axis = 0; axis < input.rank() - 2; ++axis) {
    const int64_t padded = dilated(query, input.size(axis + 1), geometry.input_dilation[axis]) +
                           geometry.padding_low[axis] + geometry.padding_high[axis];
    const int64_t window = dilated(query, weight.size(axis + 1), geometry.kernel_dilation[axis]);
    if (window == 0 || window > padded) {
      fail(query.name, "On spatial axis ", axis, " the kernel spans ", window,
           " elements, which must be from 1 to the padded input's ", padded, ".");
    }
    shape.push_back((padded - window) / geometry.stride[axis] + 1);
  }
  shape.push_back(weight.size(0));
  return {{input.dtype, shape}};
}

Arrays ops::lu_factor(const Array& a) { return apply_multiple(Op::LuFactor, {a}); }

Types infer::lu_factor(const Query& query) {
  const Type& a = query.input(0);
  require_rank(query, a, 2);
  require_full_precision(query, a);
  Dims swaps = without_last(a.shape, 2);
  swaps.push_back(std::min(a.size(-2), a.size(-1)));
  return {a, {Dtype::UInt32, swaps}};
}

Array ops::solve_triangular(const Array& a, const Array& b, bool upper, bool unit_diagonal) {
  return apply(Op::SolveTriangular, promoted({a, b}), args::SolveTriangular{upper, unit_diagonal});
}

Types infer::solve_triangular(const Query& query) {
  const Type& a = query.input(0);
  const Type& b = query.input(1);
  require_rank(query, a, 2);
  require_rank(query, b, 2);
  require_full_precision(query, a);
  if (a.size(-1) != a.size(-2) || without_last(a.shape, 1) != without_last(b.shape, 1)) {
    fail(query.name, "Expected the shapes (..., n, n) and (..., n, k), but received ", a.shape,
         " and ", b.shape, ".");
  }
  return {b};
}

}  // namespace lazulite
