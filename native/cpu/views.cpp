#include <optional>

#include "cpu/kernels.h"
#include "cpu/strided.h"

namespace lazulite::cpu {
namespace {

// Strides under which `shape` reads the tensor's elements in their row-major order, if any do.
std::optional<Dims> reshaped_strides(const Tensor& tensor, const Dims& shape) {
  if (tensor.is_row_major()) return row_major_strides(shape);
  const Layout<1> runs(tensor.shape, {tensor.strides});
  Dims strides(shape.size());
  size_t run = runs.shape.size() - 1;
  int64_t covered = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (covered == runs.shape[run] && shape[axis] != 1) {
      --run;
      covered = 1;
    }
    strides[axis] = runs.strides[0][run] * covered;
    covered *= shape[axis];
    if (runs.shape[run] % covered != 0) return std::nullopt;
  }
  return strides;
}

void share_slice(Tensor& result, const Tensor& whole, const args::Slice& slice) {
  Dims strides = whole.strides;
  int64_t offset = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const Range range = slice.range(whole.shape, axis);
    offset += range.start * strides[axis];
    if (range.count > 1) strides[axis] *= slice.steps[axis];
  }
  result.share(whole, std::move(strides), offset);
}

// The offset, under `strides`, of a block whose starts are known only now.
int64_t block_offset(const Call& call, const Dims& axes, const Dims& block, const Dims& strides) {
  const Dims& whole = call.input(0).shape;
  const Tensor starts = as_indices(*call.inputs.back());
  int64_t offset = 0;
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = axes[i], given = starts.as<int64_t>()[i];
    const int64_t start = given < 0 ? given + whole[axis] : given;
    if (start < 0 || start > whole[axis] - block[axis]) {
      fail<OutOfRange>(name_of(call.op), "A block of size ", block[axis], " that starts at ", given,
                       " does not fit axis ", axis, " of size ", whole[axis], ".");
    }
    offset += start * strides[axis];
  }
  return offset;
}

}  // namespace

Tensor& start_update(const Call& call) {
  Tensor& result = call.output();
  if (!call.donate_or_allocate(0, result)) {
    copy_into(result, call.input(0));
    count_copied_bytes(result.bytes());
  }
  return result;
}

void identity(const Call& call) { call.output().share(call.input(0)); }

void custom(const Call& call) {
  for (size_t i = 0; i < call.outputs.size(); ++i) call.output(i).share(call.input(i));
}

void contiguous(const Call& call) { call.output().share(row_major(call.input(0))); }

void reshape(const Call& call) {
  Tensor& result = call.output();
  if (std::optional<Dims> strides = reshaped_strides(call.input(0), result.shape)) {
    return result.share(call.input(0), std::move(*strides));
  }
  result.share(row_major(call.input(0)), row_major_strides(result.shape));
}

void transpose(const Call& call) {
  Dims strides;
  for (int64_t axis : call.arguments<args::Axes>().axes)
    strides.push_back(call.input(0).strides[axis]);
  call.output().share(call.input(0), std::move(strides));
}

void broadcast(const Call& call) {
  call.output().share(call.input(0), call.input(0).strides_as(call.output().shape));
}

void as_strided(const Call& call) {
  const auto& [shape, strides, offset] = call.arguments<args::AsStrided>();
  if (product(shape) == 0) return call.output().allocate();
  call.output().share(row_major(call.input(0)), strides, offset);
}

void view(const Call& call) {
  const Tensor& source = call.input(0);
  Tensor& result = call.output();
  const bool is_aligned = reinterpret_cast<uintptr_t>(source.data) % size_of(result.dtype) == 0;
  if (size_of(source.dtype) == size_of(result.dtype)) return result.share(source);
  if (is_aligned && source.is_row_major())
    return result.share(source, row_major_strides(result.shape));
  const Tensor copy = Tensor::allocated(source.dtype, source.shape);
  copy_into(copy, source);
  result.share(copy, row_major_strides(result.shape));
}

void slice(const Call& call) {
  share_slice(call.output(), call.input(0), call.arguments<args::Slice>());
}

void slice_update(const Call& call) {
  const auto& slice = call.arguments<args::Slice>();
  const Tensor& whole = start_update(call);
  Tensor target(Type{whole.dtype, {}});
  for (size_t axis = 0; axis < whole.shape.size(); ++axis) {
    target.shape.push_back(slice.range(whole.shape, axis).count);
  }
  share_slice(target, whole, slice);
  copy_into(target, call.input(1).broadcast_to(target.shape));
}

void dynamic_slice(const Call& call) {
  const Tensor& whole = call.input(0);
  const auto& [axes, shape] = call.arguments<args::DynamicSlice>();
  call.output().share(whole, whole.strides, block_offset(call, axes, shape, whole.strides));
}

void dynamic_slice_update(const Call& call) {
  const Tensor& update = call.input(1);
  const Dims strides = row_major_strides(call.output().shape);
  const int64_t offset =
      block_offset(call, call.arguments<args::Axes>().axes, update.shape, strides);
  copy_into(start_update(call).view(update.shape, strides, offset), update);
}

void concatenate(const Call& call) {
  const int64_t axis = call.arguments<args::Axis>().axis;
  Tensor& result = call.output();
  result.allocate();
  int64_t start = 0;
  for (const Tensor* part : call.inputs) {
    copy_into(result.view(part->shape, result.strides, start * result.strides[axis]), *part);
    start += part->shape[axis];
  }
}

}  // namespace lazulite::cpu
