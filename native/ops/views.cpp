#include <numeric>

#include "ops/checks.h"
#include "ops/ops.h"

namespace lazulite {
namespace {

// `shape`, with a -1 replaced so that it holds `count` elements.
Dims complete_shape(const char* op, const Dims& shape, int64_t count) {
  Dims result = shape;
  int64_t* open = std::ranges::find(result, -1);
  if (open != result.end()) {
    *open = 1;
    if (result.contains(-1)) fail(op, "Only one size may be -1, but the shape is ", shape, ".");
  }
  check_shape(op, result);
  const int64_t known = product(result);
  if (open != result.end()) {
    if (known == 0) fail(op, "Cannot infer the -1 in ", shape, ", since another size is 0.");
    *open = count / known;
  }
  if (product(result) != count) {
    fail(op, "Cannot reshape an array of ", count, " elements into the shape ", shape, ".");
  }
  return result;
}

// `shape`, with the axes from `first` to `last` replaced by `middle`.
Dims splice(const Dims& shape, int64_t first, int64_t last, const Dims& middle) {
  Dims result(shape.begin(), shape.begin() + first);
  result.append(middle.begin(), middle.end());
  result.append(shape.begin() + last + 1, shape.end());
  return result;
}

Dims flattened_shape(const Query& query, const Dims& shape) {
  const auto [first, last] = query.arguments<args::Flatten>();
  resolve_axis(query.name, last, rank_of(shape));
  if (first > last)
    fail(query.name, "The start axis ", first, " is after the end axis ", last, ".");
  return splice(shape, first, last, {product(shape, first, last + 1)});
}

Dims unflattened_shape(const Query& query, const Dims& shape) {
  const auto& [axis, sizes] = query.arguments<args::Unflatten>();
  resolve_axis(query.name, axis, rank_of(shape));
  return splice(shape, axis, axis, complete_shape(query.name, sizes, shape[axis]));
}

Dims expanded_shape(const Query& query, Dims shape) {
  for (int64_t axis : query.arguments<args::Axes>().axes) {
    shape.insert(resolve_axis(query.name, axis, rank_of(shape) + 1), 1);
  }
  return shape;
}

Dims squeezed_shape(const Query& query, const Dims& shape) {
  Dims result = shape;
  const Dims& axes = query.arguments<args::Axes>().axes;
  for (size_t i = axes.size(); i-- > 0;) {
    const int64_t axis = resolve_axis(query.name, axes[i], rank_of(shape));
    if (shape[axis] != 1) {
      fail(query.name, "Cannot squeeze axis ", axis, " of the shape ", shape,
           ": its size is not 1.");
    }
    result.erase(axis);
  }
  return result;
}

args::Axes sorted_axes(const char* op, const Dims& axes, int64_t rank) {
  Dims resolved = resolve_axes(op, axes, rank);
  std::ranges::sort(resolved);
  return {std::move(resolved)};
}

Dims all_axes(int64_t rank) {
  Dims axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

}  // namespace

Array ops::identity(const Array& a) { return apply(Op::Identity, {a}); }
Array ops::stop_gradient(const Array& a) { return apply(Op::StopGradient, {a}); }
Array ops::contiguous(const Array& a) { return apply(Op::Contiguous, {a}); }

Types infer::identity(const Query& query) { return {query.input(0)}; }
Types infer::contiguous(const Query& query) { return identity(query); }

Types infer::custom(const Query& query) {
  Types types;
  for (const Type* type : query.inputs.first(query.arguments<args::Custom>().count)) {
    types.push_back(*type);
  }
  return types;
}

Array ops::reshape(const Array& a, Dims shape) {
  return apply(Op::Reshape, {a}, args::ToShape{std::move(shape)});
}

Array ops::flatten(const Array& a, int64_t start_axis, int64_t end_axis) {
  if (a.rank() == 0) return expand_dims(a, {0});
  return apply(Op::Flatten, {a},
               args::Flatten{resolve_axis("flatten", start_axis, a.rank()),
                             resolve_axis("flatten", end_axis, a.rank())});
}

Array ops::unflatten(const Array& a, int64_t axis, Dims shape) {
  return apply(Op::Unflatten, {a},
               args::Unflatten{resolve_axis("unflatten", axis, a.rank()), std::move(shape)});
}

Array ops::expand_dims(const Array& a, const Dims& axes) {
  return apply(Op::ExpandDims, {a}, sorted_axes("expand_dims", axes, a.rank() + rank_of(axes)));
}

Array ops::squeeze(const Array& a, const Dims& axes) {
  return apply(Op::Squeeze, {a}, sorted_axes("squeeze", axes, a.rank()));
}

Types infer::reshape(const Query& query) {
  const auto& [dtype, shape] = query.input(0);
  switch (query.op) {
    case Op::Flatten:
      return {{dtype, flattened_shape(query, shape)}};
    case Op::Unflatten:
      return {{dtype, unflattened_shape(query, shape)}};
    case Op::ExpandDims:
      return {{dtype, expanded_shape(query, shape)}};
    case Op::Squeeze:
      return {{dtype, squeezed_shape(query, shape)}};
    default:
      const Dims& wanted = query.arguments<args::ToShape>().shape;
      return {{dtype, complete_shape(query.name, wanted, product(shape))}};
  }
}

Array ops::transpose(const Array& a, const Dims& axes) {
  return apply(Op::Transpose, {a}, args::Axes{resolve_axes("transpose", axes, a.rank())});
}

Array ops::reverse_axes(const Array& a) {
  Dims axes = all_axes(a.rank());
  std::ranges::reverse(axes);
  return apply(Op::Transpose, {a}, args::Axes{std::move(axes)});
}

Array ops::swapaxes(const Array& a, int64_t first, int64_t second) {
  Dims axes = all_axes(a.rank());
  std::swap(axes[resolve_axis("swapaxes", first, a.rank())],
            axes[resolve_axis("swapaxes", second, a.rank())]);
  return apply(Op::Transpose, {a}, args::Axes{std::move(axes)});
}

Types infer::transpose(const Query& query) {
  const Type& input = query.input(0);
  const Dims& axes = query.arguments<args::Axes>().axes;
  if (rank_of(axes) != input.rank()) {
    fail(query.name, "Received ", axes.size(), " axes for an array with ", input.rank(),
         " dimensions.");
  }
  Dims shape;
  for (int64_t axis : axes) shape.push_back(input.shape[axis]);
  return {{input.dtype, shape}};
}

Array ops::broadcast(const Array& a, Dims shape) {
  return apply(Op::Broadcast, {a}, args::ToShape{std::move(shape)});
}

Types infer::broadcast(const Query& query) {
  const Type& input = query.input(0);
  const Dims& shape = query.arguments<args::ToShape>().shape;
  if (!broadcasts_to(input.shape, shape)) {
    fail(query.name, "Cannot broadcast the shape ", input.shape, " to ", shape, ".");
  }
  return {{input.dtype, shape}};
}

Array ops::view(const Array& a, Dtype dtype) {
  if (a.dtype() == dtype) return a;
  return apply(Op::View, {a}, args::ToDtype{dtype});
}

Types infer::view(const Query& query) {
  const Type& input = query.input(0);
  Type result{query.arguments<args::ToDtype>().dtype, input.shape};
  if (size_of(result.dtype) == size_of(input.dtype)) return {result};
  if (input.rank() == 0) fail(query.name, "A scalar can only be viewed as a type of its own size.");
  const int64_t row_bytes = input.size(-1) * size_of(input.dtype);
  if (row_bytes % size_of(result.dtype) != 0) {
    fail(query.name, "The last axis holds ", row_bytes, " bytes, which is no whole number of ",
         result.dtype, " elements.");
  }
  result.shape.back() = row_bytes / size_of(result.dtype);
  return {result};
}

Array ops::as_strided(const Array& a, Dims shape, Dims strides, int64_t offset) {
  return apply(Op::AsStrided, {a}, args::AsStrided{std::move(shape), std::move(strides), offset});
}

Types infer::as_strided(const Query& query) {
  const Type& input = query.input(0);
  const auto& [shape, strides, offset] = query.arguments<args::AsStrided>();
  check_shape(query.name, shape);
  if (shape.size() != strides.size()) {
    fail(query.name, "The shape ", shape, " and the strides ", strides, " differ in length.");
  }
  __int128 lowest = offset;
  __int128 highest = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? lowest : highest) += __int128{shape[axis] - 1} * strides[axis];
  }
  if (product(shape) > 0 && (lowest < 0 || highest >= input.size())) {
    fail<OutOfRange>(query.name, "The shape ", shape, " with strides ", strides, " and offset ",
                     offset, " reaches outside the array's ", input.size(), " elements.");
  }
  return {{input.dtype, shape}};
}

}  // namespace lazulite
