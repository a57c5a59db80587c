#include "cpu/kernels.h"
#include "cpu/strided.h"
#include "runtime/refusals.h"
#include "runtime/selected_axes.h"

namespace lazulite::cpu {
namespace {

// What index arrays pick from an array, as (leading axes, picks, trailing axes). Every index is
// checked when it is made.
class Selection {
 public:
  Selection(const Call& call, std::span<const Tensor* const> indices, const Dims& strides)
      : trailing_({}, {}) {
    const Dims& axes = call.arguments<args::Gather>().axes;
    const SelectedAxes selected(call, indices, strides);
    trailing_ = Layout<1>(selected.trailing.sizes, {selected.trailing.strides});
    slice_size_ = product(selected.trailing.sizes);
    shape_ = selected.shape();

    picks_ = Tensor::allocated(Dtype::Int64, selected.picks);
    if (indices.empty()) *picks_.as<int64_t>() = 0;
    for (size_t i = 0; i < indices.size(); ++i) {
      add_offsets(call, *indices[i], axes[i], strides[axes[i]], i == 0);
    }
    leading_ = offsets_of(selected.leading.sizes, selected.leading.strides);
  }

  const Dims& shape() const { return shape_; }
  int64_t leading_count() const { return leading_.size(); }
  int64_t pick_count() const { return picks_.size(); }
  const int64_t* leading_offsets() const { return leading_.as<int64_t>(); }
  const int64_t* pick_offsets() const { return picks_.as<int64_t>(); }
  int64_t slice_size() const { return slice_size_; }
  int64_t run_stride() const { return trailing_.inner_stride(0); }

  // For the slices from `begin` to `end`, calls `visit(position in the selection, offset in the
  // array, count)` on runs whose elements lie `run_stride` apart in the array.
  template <typename Visit>
  void for_each_run(int64_t begin, int64_t end, Visit visit) const {
    const int64_t picks = pick_count(), size = slice_size_;
    if (begin == end || size == 0) return;
    const bool is_one_run = trailing_.shape.size() == 1;
    const int64_t *const leads = leading_offsets(), *const picked = pick_offsets();
    for (int64_t slice = begin, lead = begin / picks, pick = begin % picks; slice < end; ++slice) {
      const int64_t base = leads[lead] + picked[pick];
      if (size == 1) {
        visit(slice, base, 1);
      } else if (is_one_run) {
        visit(slice * size, base, size);
      } else {
        trailing_.for_each_run(0, size, [&](int64_t position, auto offsets, int64_t count) {
          visit(slice * size + position, base + offsets[0], count);
        });
      }
      if (++pick == picks) pick = 0, ++lead;
    }
  }

 private:
  static Tensor offsets_of(const Dims& shape, const Dims& strides) {
    Tensor table = Tensor::allocated(Dtype::Int64, shape);
    const Layout<1> layout(shape, {strides});
    layout.for_each_run(0, table.size(), [&](int64_t position, auto offsets, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        table.as<int64_t>()[position + i] = offsets[0] + i * layout.inner_stride(0);
      }
    });
    return table;
  }

  void add_offsets(const Call& call, const Tensor& given, int64_t axis, int64_t stride,
                   bool is_first) {
    // The usual index types are read where they lie.
    const bool is_narrow = size_of(given.dtype) == 4;
    const Tensor indices = is_narrow ? given : as_indices(given);
    const Layout<1> layout(picks_.shape, {indices.strides_as(picks_.shape)});
    const int64_t size = call.input(0).shape[axis], step = layout.inner_stride(0);
    const auto add_run = [=, &call]<typename Index>(int64_t* offsets, const Index* run,
                                                    int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t index = run[i * step];
        if (index < -size || index >= size) {
          refuse_index(call.op, index, axis, size);
        }
        offsets[i] = (is_first ? 0 : offsets[i]) + (index < 0 ? index + size : index) * stride;
      }
    };
    parallel_ranges(picks_.size(), 1, [&](int64_t begin, int64_t end) {
      layout.for_each_run(begin, end, [&](int64_t position, auto offsets, int64_t count) {
        int64_t* target = picks_.as<int64_t>() + position;
        if (!is_narrow) return add_run(target, indices.as<int64_t>() + offsets[0], count);
        if (indices.dtype == Dtype::Int32)
          return add_run(target, indices.as<int32_t>() + offsets[0], count);
        add_run(target, indices.as<uint32_t>() + offsets[0], count);
      });
    });
  }

  Dims shape_;
  Tensor leading_;
  Tensor picks_;
  Layout<1> trailing_;
  int64_t slice_size_;
};

// Indices may repeat, so threads share out only the leading axes.
template <typename Visit>
void for_each_update(const Selection& selection, Visit visit) {
  const int64_t picks = selection.pick_count();
  parallel_ranges(selection.leading_count(), picks * selection.slice_size(),
                  [&](int64_t begin, int64_t end) {
                    selection.for_each_run(begin * picks, end * picks, visit);
                  });
}

void assign(const Tensor& target, const Tensor& updates, const Selection& selection) {
  dispatch_size(size_of(target.dtype), [&]<typename T>() {
    T* const to = target.as<T>();
    const T* const from = updates.as<T>();
    const int64_t stride = selection.run_stride();
    for_each_update(selection, [=](int64_t position, int64_t offset, int64_t count) {
      if (count == 1) {
        to[offset] = from[position];
      } else {
        copy_run(reinterpret_cast<std::byte*>(to + offset), stride,
                 reinterpret_cast<const std::byte*>(from + position), 1, count, sizeof(T));
      }
    });
  });
}

void accumulate(const Tensor& target, const Tensor& updates, const Selection& selection, Op op) {
  if (selection.slice_size() == 1 && selection.pick_count() > 0) {
    const ReductionLoops::Scatter scatter = loops().reductions.scatter(op, target.dtype);
    const int64_t picks = selection.pick_count();
    return parallel_ranges(selection.leading_count(), picks, [&](int64_t begin, int64_t end) {
      for (int64_t lead = begin; lead < end; ++lead) {
        scatter(target.at(selection.leading_offsets()[lead]), updates.at(lead * picks),
                selection.pick_offsets(), picks);
      }
    });
  }
  const Loop combine = loops().elementwise.op(op, target.dtype);
  const int64_t stride = selection.run_stride();
  for_each_update(selection, [&](int64_t position, int64_t offset, int64_t count) {
    const int64_t together = stride == 1 ? count : 1;
    for (int64_t i = 0; i < count; i += together) {
      std::byte* place = target.at(offset + i * stride);
      combine(place, together, place, updates.at(position + i));
    }
  });
}

}  // namespace

void gather(const Call& call) {
  const Tensor& source = call.input(0);
  const Selection selection(call, call.inputs.subspan(1), source.strides);
  Tensor& result = call.output();
  result.allocate();
  const int64_t slices = selection.leading_count() * selection.pick_count();
  dispatch_size(size_of(result.dtype), [&]<typename T>() {
    parallel_ranges(slices, selection.slice_size() + 2, [&](int64_t begin, int64_t end) {
      selection.for_each_run(begin, end, [&](int64_t position, int64_t offset, int64_t count) {
        if (count == 1) {
          result.as<T>()[position] = source.as<T>()[offset];
        } else {
          copy_run(result.at(position), 1, source.at(offset), selection.run_stride(), count,
                   sizeof(T));
        }
      });
    });
  });
}

void scatter(const Call& call) {
  Tensor& result = call.output();
  const Selection selection(call, call.inputs.subspan(2), row_major_strides(result.shape));
  const Dtype dtype = call.op == Op::Scatter ? result.dtype : compute_type(result.dtype);
  const Tensor updates = row_major(call.input(1).broadcast_to(selection.shape()), dtype);
  if (call.op == Op::Scatter) return assign(start_update(call), updates, selection);
  const Op op = combiner_of(call.op);
  if (dtype == result.dtype) return accumulate(start_update(call), updates, selection, op);

  // Many updates of one half-precision element must not stall.
  const Tensor wide = row_major(call.input(0), dtype);
  accumulate(wide, updates, selection, op);
  call.donate_or_allocate(0, result);
  cast_into(result, wide);
}

}  // namespace lazulite::cpu
