#include "ops/checks.h"
#include "ops/ops.h"

namespace lazulite {
namespace {

Dims reduced_shape(const Query& query, const Dims& axes, bool keepdims, bool has_identity) {
  Dims shape = query.input(0).shape;
  for (size_t i = axes.size(); i-- > 0;) {
    const int64_t axis = resolve_axis(query.name, axes[i], query.input(0).rank());
    if (shape[axis] == 0 && !has_identity) {
      fail(query.name, "Cannot reduce over axis ", axis, ", whose size is 0.");
    }
    if (keepdims) {
      shape[axis] = 1;
    } else {
      shape.erase(axis);
    }
  }
  return shape;
}

Dtype total_type(Dtype dtype) {
  if (is_inexact(dtype) || size_of(dtype) >= 4) return dtype;
  return kind_of(dtype) == 'u' ? Dtype::UInt32 : Dtype::Int32;
}

// The size of `axis`, along which every position must fit the uint32 indices.
int64_t indexable_size(const Query& query, int64_t axis) {
  const Type& input = query.input(0);
  const int64_t size = input.shape[resolve_axis(query.name, axis, input.rank())];
  if (size > int64_t{1} << 32) {
    fail(query.name, "The axis has ", size, " elements, but uint32 indices reach only 2^32.");
  }
  return size;
}

}  // namespace

Array ops::reduce(Op op, const Array& a, const std::optional<Dims>& axes, bool keepdims) {
  Dims resolved;
  if (axes) {
    resolved = resolve_axes(name_of(op), *axes, a.rank());
    std::ranges::sort(resolved);
  } else {
    for (int64_t axis = 0; axis < a.rank(); ++axis) resolved.push_back(axis);
  }
  return apply(op, {a}, args::Reduce{std::move(resolved), keepdims});
}

Types infer::reduce(const Query& query) {
  const auto& [axes, keepdims] = query.arguments<args::Reduce>();
  const bool is_extreme = query.op == Op::Max || query.op == Op::Min;
  Dtype dtype = query.input(0).dtype;
  if (query.op == Op::Sum || query.op == Op::Prod) dtype = total_type(dtype);
  if (query.op == Op::All || query.op == Op::Any) dtype = Dtype::Bool;
  const Type result{dtype, reduced_shape(query, axes, keepdims, !is_extreme)};
  if (query.op == Op::Sum && query.input(0).dtype == Dtype::Bool && result.size() > 0 &&
      query.input(0).size() / result.size() > INT32_MAX) {
    fail(query.name, "A count of 2^31 or more elements does not fit int32. Count them in pieces.");
  }
  return {result};
}

Array ops::arg_reduce(Op op, const Array& a, int64_t axis, bool keepdims) {
  return apply(op, {a}, args::ArgReduce{resolve_axis(name_of(op), axis, a.rank()), keepdims});
}

Types infer::arg_reduce(const Query& query) {
  const auto [axis, keepdims] = query.arguments<args::ArgReduce>();
  indexable_size(query, axis);
  return {{Dtype::UInt32, reduced_shape(query, {axis}, keepdims, false)}};
}

Array ops::scan(Op op, const Array& a, int64_t axis, bool reverse, bool inclusive) {
  Dtype dtype = a.dtype();
  if (op == Op::CumSum && dtype == Dtype::Bool) dtype = Dtype::Int32;
  if (op == Op::LogCumSumExp) dtype = at_least_float(dtype);
  return apply(op, {cast(a, dtype)},
               args::Scan{resolve_axis(name_of(op), axis, a.rank()), reverse, inclusive});
}

Types infer::scan(const Query& query) {
  resolve_axis(query.name, query.arguments<args::Scan>().axis, query.input(0).rank());
  return {query.input(0)};
}

Array ops::sort(Op op, const Array& a, int64_t axis) {
  return apply(op, {a}, args::Axis{resolve_axis(name_of(op), axis, a.rank())});
}

Types infer::sort(const Query& query) {
  const Type& input = query.input(0);
  indexable_size(query, query.arguments<args::Axis>().axis);
  return {{query.op == Op::Sort ? input.dtype : Dtype::UInt32, input.shape}};
}

Array ops::partition(Op op, const Array& a, int64_t kth, int64_t axis) {
  return apply(op, {a}, args::Partition{kth, resolve_axis(name_of(op), axis, a.rank())});
}

Types infer::partition(const Query& query) {
  const Type& input = query.input(0);
  const auto [kth, axis] = query.arguments<args::Partition>();
  const int64_t size = indexable_size(query, axis);
  if (kth < -size || kth >= size) {
    fail<OutOfRange>(query.name, "Invalid kth ", kth, " for an axis of size ", size, ".");
  }
  return {{query.op == Op::Partition ? input.dtype : Dtype::UInt32, input.shape}};
}

}  // namespace lazulite
