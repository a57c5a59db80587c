#include "ops/checks.h"
#include "ops/ops.h"

namespace lazulite {
namespace {

Dims sliced_shape(const Query& query) {
  const Dims& shape = query.input(0).shape;
  const auto& slice = query.arguments<args::Slice>();
  for (const Dims* bounds : {&slice.starts, &slice.stops, &slice.steps}) {
    if (bounds->size() != shape.size()) {
      fail(query.name, "Received ", bounds->size(), " bounds for an array with ", shape.size(),
           " dimensions.");
    }
  }
  if (slice.steps.contains(0)) fail(query.name, "A slice's step cannot be zero.");
  Dims result;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    result.push_back(slice.range(shape, axis).count);
  return result;
}

void check_update(const Query& query, const Dims& target) {
  if (!broadcasts_to(query.input(1).shape, target)) {
    fail(query.name, "Cannot broadcast an update of shape ", query.input(1).shape,
         " to the selected shape ", target, ".");
  }
}

// A block of `shape` must fit into the array, at starts that are checked when they are known.
void check_block(const Query& query, const Dims& shape, const Dims& axes) {
  const Dims& whole = query.input(0).shape;
  const Type& starts = *query.inputs.back();
  resolve_axes(query.name, axes, rank_of(whole));
  infer::require_integer(query, starts, "start indices");
  if (starts.rank() > 1 || starts.size() != rank_of(axes)) {
    fail(query.name, "Expected one start for each of the axes ", axes,
         ", but the starts have the shape ", starts.shape, ".");
  }
  if (!std::ranges::equal(shape, whole, std::less_equal())) {
    fail(query.name, "A block of shape ", shape, " does not fit an array of shape ", whole, ".");
  }
}

Dims gathered_shape(const Query& query, std::span<const Type* const> indices) {
  const Dims& source = query.input(0).shape;
  const auto& [axes, position] = query.arguments<args::Gather>();
  resolve_axes(query.name, axes, rank_of(source));
  if (indices.size() != axes.size()) {
    fail(query.name, "Received ", indices.size(), " index arrays for the axes ", axes, ".");
  }
  Dims index_shape;
  for (const Type* index : indices) {
    infer::require_integer(query, *index, "indices");
    index_shape = broadcast_shapes(query.name, index_shape, index->shape);
  }
  Dims shape;
  for (int64_t axis = 0; axis < rank_of(source); ++axis) {
    if (!axes.contains(axis)) shape.push_back(source[axis]);
  }
  if (position < 0 || position > rank_of(shape)) {
    fail<OutOfRange>(query.name, "Cannot place the indices after ", position, " of ", shape.size(),
                     " remaining axes.");
  }
  for (size_t i = 0; i < index_shape.size(); ++i) shape.insert(position + i, index_shape[i]);
  check_shape(query.name, shape);
  return shape;
}

}  // namespace

Array ops::slice(const Array& a, Dims starts, Dims stops, Dims steps) {
  return apply(Op::Slice, {a}, args::Slice{std::move(starts), std::move(stops), std::move(steps)});
}

Types infer::slice(const Query& query) { return {{query.input(0).dtype, sliced_shape(query)}}; }

Array ops::slice_update(const Array& a, const Array& update, Dims starts, Dims stops, Dims steps) {
  return apply(Op::SliceUpdate, {a, cast(update, a.dtype())},
               args::Slice{std::move(starts), std::move(stops), std::move(steps)});
}

Types infer::slice_update(const Query& query) {
  check_update(query, sliced_shape(query));
  return {query.input(0)};
}

Array ops::dynamic_slice(const Array& a, const Array& starts, const Dims& axes, Dims shape) {
  return apply(Op::DynamicSlice, {a, starts},
               args::DynamicSlice{resolve_axes("slice", axes, a.rank()), std::move(shape)});
}

Types infer::dynamic_slice(const Query& query) {
  const auto& [axes, shape] = query.arguments<args::DynamicSlice>();
  check_block(query, shape, axes);
  return {{query.input(0).dtype, shape}};
}

Array ops::dynamic_slice_update(const Array& a, const Array& update, const Array& starts,
                                const Dims& axes) {
  return apply(Op::DynamicSliceUpdate, {a, cast(update, a.dtype()), starts},
               args::Axes{resolve_axes("slice_update", axes, a.rank())});
}

Types infer::dynamic_slice_update(const Query& query) {
  check_block(query, query.input(1).shape, query.arguments<args::Axes>().axes);
  return {query.input(0)};
}

Array ops::concatenate(Arrays arrays, int64_t axis) {
  if (arrays.empty()) fail("concatenate", "No arrays were given.");
  axis = resolve_axis("concatenate", axis, arrays[0].rank());
  return apply(Op::Concatenate, promoted(std::move(arrays)), args::Axis{axis});
}

Types infer::concatenate(const Query& query) {
  Type result = query.input(0);
  const int64_t axis = resolve_axis(query.name, query.arguments<args::Axis>().axis, result.rank());
  for (const Type* part : query.inputs.subspan(1)) {
    Dims expected = result.shape;
    if (part->rank() == result.rank()) expected[axis] = part->shape[axis];
    if (part->shape != expected) {
      fail(query.name, "The shapes ", query.input(0).shape, " and ", part->shape,
           " must agree on every axis but ", axis, ".");
    }
    result.shape[axis] += part->shape[axis];
    check_shape(query.name, result.shape);
  }
  return {result};
}

Array ops::gather(const Array& a, const Arrays& indices, const Dims& axes, int64_t position) {
  Arrays inputs{a};
  inputs.append(indices.begin(), indices.end());
  return apply(Op::Gather, std::move(inputs),
               args::Gather{resolve_axes("gather", axes, a.rank()), position});
}

Types infer::gather(const Query& query) {
  return {{query.input(0).dtype, gathered_shape(query, query.inputs.subspan(1))}};
}

Array ops::scatter(Op op, const Array& a, const Array& updates, const Arrays& indices,
                   const Dims& axes, int64_t position) {
  Arrays inputs{a, cast(updates, a.dtype())};
  inputs.append(indices.begin(), indices.end());
  return apply(op, std::move(inputs),
               args::Gather{resolve_axes(name_of(op), axes, a.rank()), position});
}

Types infer::scatter(const Query& query) {
  check_update(query, gathered_shape(query, query.inputs.subspan(2)));
  return {query.input(0)};
}

}  // namespace lazulite
