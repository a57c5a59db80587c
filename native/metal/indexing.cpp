#include "metal/kernels.h"
#include "runtime/refusals.h"
#include "runtime/selected_axes.h"

namespace lazulite::metal {
namespace {

// The offset of each pick, under `strides`, as a vector.
Tensor offsets_of_picks(const Call& call, std::span<const Tensor* const> indices, const Dims& shape,
                        const Dims& strides) {
  const Tensor picks = Tensor::allocated(Dtype::Int64, {product(shape)});
  if (indices.empty()) *picks.as<int64_t>() = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const int64_t axis = call.arguments<args::Gather>().axes[i];
    add_offsets(picks, shape, *indices[i],
                {call.op, axis, call.input(0).shape[axis], strides[axis]}, i == 0);
  }
  return picks;
}

Dispatch& add_selection(Dispatch& dispatch, const Tensor& picks, const SelectedAxes& selected) {
  return dispatch.read(picks)
      .value(picks.size())
      .table(walk(selected.leading.sizes, {selected.leading.strides}))
      .table(walk(selected.trailing.sizes, {selected.trailing.strides}));
}

}  // namespace

void add_offsets(const Tensor& picks, const Dims& shape, const Tensor& index, PickedAxis axis,
                 bool is_first) {
  Dispatch(builtin("add_offsets"))
      .read(index)
      .write(picks)
      .table(walk(shape, {index.strides_as(shape)}))
      .value(IndexedAxis{index_type(index), axis.size, axis.stride, is_first})
      .fault([axis](int64_t bad, uint32_t) { refuse_index(axis.op, bad, axis.number, axis.size); })
      .run_each(picks.size());
}

void gather(const Call& call) {
  const Tensor& source = call.input(0);
  const auto indices = call.inputs.subspan(1);
  const SelectedAxes selected(call, indices, source.strides);
  const Tensor picks = offsets_of_picks(call, indices, selected.picks, source.strides);
  Tensor& result = call.output();
  result.allocate();
  Dispatch dispatch(builtin("gather_picks", {word_for(source.dtype)}));
  add_selection(dispatch.read(source).write(result), picks, selected).run_each(result.size());
}

void scatter(const Call& call) {
  const Dims strides = row_major_strides(call.output().shape);
  const auto indices = call.inputs.subspan(2);
  const SelectedAxes selected(call, indices, strides);
  if (product(selected.picks) > UINT32_MAX) {
    fail(name_of(call.op), "The GPU takes fewer than 2^32 indices. Use the CPU.");
  }
  const Tensor picks = offsets_of_picks(call, indices, selected.picks, strides);
  const Tensor order = sorting_places(picks);
  const Tensor& updates = call.input(1);
  const Dims shape = selected.shape();
  const Dtype dtype = call.op == Op::Scatter ? word_for(updates.dtype) : updates.dtype;

  Dispatch dispatch(builtin("scatter_runs", {operation_of(call.op), dtype}));
  dispatch.read(updates).write(kViews.start_update(call), product(shape) * size_of(dtype));
  add_selection(dispatch, picks, selected)
      .read(order)
      .table(walk(shape, {updates.strides_as(shape)}))
      .run_each(product(shape));
}

}  // namespace lazulite::metal
