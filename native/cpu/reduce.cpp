#include "cpu/kernels.h"
#include "cpu/strided.h"

namespace lazulite::cpu {
namespace {

void fill_with_identity(std::byte* target, int64_t count, Op combiner, Dtype dtype) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  dispatch(dtype, [&]<typename T>() {
    T identity = convert<T>(combiner == Op::Multiply ? 1 : 0);
    if (combiner != Op::Add && combiner != Op::Multiply) {
      const bool is_top = combiner == Op::Minimum;
      if constexpr (std::is_integral_v<T>) {
        identity = is_top ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min();
      } else {
        identity = convert<T>(is_top ? kInfinity : -kInfinity);
        if constexpr (std::is_same_v<T, Complex64>) {
          if (combiner != Op::LogAddExp) identity.imag(identity.real());
        }
      }
    }
    std::fill_n(reinterpret_cast<T*>(target), count, identity);
  });
}

// Reduces the middle axis of a row-major (outer, length, inner) array. A long axis is cut into
// chunks of a fixed size, whose results are reduced in turn. That keeps sums accurate, and makes
// them the same for any number of threads.
class Reducer {
 public:
  Reducer(Op combiner, Dtype dtype) : combiner_(combiner), dtype_(dtype) {}

  Tensor operator()(Tensor input, AroundAxes extent) const {
    do {
      const int64_t chunk = extent.inner == 1 ? kRowChunk : kColumnChunk;
      const Tensor partials =
          Tensor::allocated(dtype_, {extent.outer, ceil_div(extent.length, chunk), extent.inner});
      if (extent.inner == 1) {
        reduce_rows(partials, input, extent);
      } else {
        reduce_columns(partials, input, extent);
      }
      input = partials;
      extent.length = partials.shape[1];
    } while (extent.length > 1);
    return input;
  }

 private:
  static constexpr int64_t kRowChunk = 4096;
  static constexpr int64_t kColumnChunk = 32;
  static constexpr int64_t kColumnWidth = 2048;

  // Elements in the type of the totals, cast into `buffer` if they are not.
  const void* read(const Tensor& input, int64_t offset, int64_t count, void* buffer) const {
    if (input.dtype == dtype_) return input.at(offset);
    loops().elementwise.cast(input.dtype, dtype_)(buffer, count, input.at(offset));
    return buffer;
  }

  void reduce_rows(const Tensor& partials, const Tensor& input, AroundAxes extent) const {
    const ReductionLoops::Fold fold = loops().reductions.fold(combiner_, dtype_);
    const int64_t length = extent.length, chunks = partials.shape[1];
    const int64_t rows_together = std::max<int64_t>(kRowChunk / length, 1);
    parallel_ranges(partials.size(), std::min(length, kRowChunk), [&](int64_t begin, int64_t end) {
      alignas(64) uint64_t buffer[kRowChunk];
      for (int64_t i = begin; i < end; i += rows_together) {
        const int64_t start = i % chunks * kRowChunk, count = std::min(kRowChunk, length - start);
        const int64_t rows = std::min(rows_together, end - i);
        fold(partials.at(i), read(input, i / chunks * length + start, rows * count, buffer), rows,
             count);
      }
    });
  }

  void reduce_columns(const Tensor& partials, const Tensor& input, AroundAxes extent) const {
    const Loop combine = loops().elementwise.op(combiner_, dtype_);
    const Loop cast = loops().elementwise.cast(input.dtype, dtype_);
    const int64_t outer = extent.outer, length = extent.length, inner = extent.inner;
    const int64_t chunks = partials.shape[1], strips = ceil_div(inner, kColumnWidth);
    const int64_t work =
        std::min(length, kColumnChunk) * std::clamp<int64_t>(inner, 16, kColumnWidth);
    parallel_ranges(outer * chunks * strips, work, [&](int64_t begin, int64_t end) {
      alignas(64) uint64_t buffer[kColumnWidth];
      for (int64_t task = begin; task < end; ++task) {
        const int64_t row = task / strips, column = task % strips * kColumnWidth;
        const int64_t start = row % chunks * kColumnChunk;
        const int64_t width = std::min(kColumnWidth, inner - column);
        const int64_t offset = (row / chunks * length + start) * inner + column;
        std::byte* totals = partials.at(row * inner + column);
        cast(totals, width, input.at(offset));
        for (int64_t i = 1; i < std::min(kColumnChunk, length - start); ++i) {
          combine(totals, width, totals, read(input, offset + i * inner, width, buffer));
        }
      }
    });
  }

  Op combiner_;
  Dtype dtype_;
};

// The tensor with its axes in the order in which they lie in memory; `order` receives that order.
Tensor in_memory_order(const Tensor& tensor, Dims& order) {
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) order.push_back(axis);
  if (tensor.is_row_major()) return tensor;
  Dims sorted = order;
  std::ranges::stable_sort(sorted, std::greater(),
                           [&](int64_t axis) { return tensor.strides[axis]; });
  Tensor permuted = tensor;
  for (int64_t i = 0; i < tensor.rank(); ++i) {
    permuted.shape[i] = tensor.shape[sorted[i]];
    permuted.strides[i] = tensor.strides[sorted[i]];
  }
  if (!permuted.is_row_major()) return row_major(tensor);
  order = sorted;
  return permuted;
}

// Whether a single fold is the whole reduction.
bool is_one_short_row(const Tensor& input, const Tensor& result) {
  return result.size() == 1 && input.dtype == result.dtype && !is_half(input.dtype) &&
         input.size() < kParallelWork && input.is_row_major();
}

// Calls `visit(outer index, first column, width)` on the pool, for strips of the inner axis.
template <typename Visit>
void for_each_strip(AroundAxes extent, Visit visit) {
  constexpr int64_t kWidth = ReductionLoops::kMaxWidth;
  const int64_t strips = ceil_div(extent.inner, kWidth);
  const int64_t work = 2 * extent.length * std::min(extent.inner, kWidth);
  parallel_ranges(extent.outer * strips, work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % strips * kWidth;
      visit(task / strips, column, std::min(kWidth, extent.inner - column));
    }
  });
}

// Searches the parts of one row in parallel, and then their winners.
uint32_t search_long_row(const Tensor& row, ReductionLoops::Search search) {
  const int64_t length = row.size(), parts = piece_count(length, 1);
  const Tensor winners = Tensor::allocated(row.dtype, {parts});
  const Scratch<uint32_t> places(parts);
  parallel_for(parts, [&](int64_t part) {
    const int64_t start = length * part / parts;
    search(&places[part], row.at(start), length * (part + 1) / parts - start, 1, 1);
    places[part] += start;
    std::copy_n(row.at(places[part]), size_of(row.dtype), winners.at(part));
  });
  uint32_t best;
  search(&best, winners.data, parts, 1, 1);
  return places[best];
}

}  // namespace

void reduce(const Call& call) {
  const Dims& axes = call.arguments<args::Reduce>().axes;
  const bool keepdims = call.arguments<args::Reduce>().keepdims;
  const Op combiner = combiner_of(call.op);
  Tensor& result = call.output();
  if (call.input(0).size() == 0) {
    result.allocate();
    return fill_with_identity(result.data, result.size(), combiner, result.dtype);
  }

  if (is_one_short_row(call.input(0), result)) {
    result.allocate();
    return loops().reductions.fold(combiner, result.dtype)(result.data, call.input(0).data, 1,
                                                           call.input(0).size());
  }

  Dims order;
  Tensor totals = in_memory_order(call.input(0), order);
  Dims shape = totals.shape;
  const Reducer reducer(combiner, compute_type(result.dtype));
  const auto is_reduced = [&](int64_t place) { return axes.contains(order[place]); };
  // One pass for each run of neighbouring axes.
  for (int64_t last = rank_of(shape) - 1; last >= 0; --last) {
    if (!is_reduced(last) || shape[last] == 1) continue;
    int64_t first = last;
    while (first > 0 && (is_reduced(first - 1) || shape[first - 1] == 1)) --first;
    totals = reducer(std::move(totals), AroundAxes(shape, first, last));
    std::fill(&shape[first], &shape[last] + 1, 1);
  }

  const Dims permuted_strides = row_major_strides(shape);
  Dims strides;
  for (int64_t axis = 0; axis < rank_of(shape); ++axis) {
    if (!keepdims && axes.contains(axis)) continue;
    strides.push_back(permuted_strides[std::ranges::find(order, axis) - order.begin()]);
  }
  result.share(row_major(totals.view(result.shape, std::move(strides)), result.dtype));
}

void arg_reduce(const Call& call) {
  const Tensor input = row_major(call.input(0), compute_type(call.input(0).dtype));
  const int64_t axis = call.arguments<args::ArgReduce>().axis;
  const AroundAxes extent(input.shape, axis, axis);
  const ReductionLoops::Search search =
      loops().reductions.search(combiner_of(call.op), input.dtype);
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 1) {
    *result.as<uint32_t>() = search_long_row(input, search);
    return;
  }
  for_each_strip(extent, [&](int64_t row, int64_t column, int64_t width) {
    search(result.as<uint32_t>() + row * extent.inner + column,
           input.at(row * extent.length * extent.inner + column), extent.length, extent.inner,
           width);
  });
}

void scan(const Call& call) {
  const auto& settings = call.arguments<args::Scan>();
  const bool reverse = settings.reverse, inclusive = settings.inclusive;
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 0) return;
  const Tensor totals = wide_target(result);
  const Tensor input = row_major(call.input(0), totals.dtype);
  const Op combiner = combiner_of(call.op);
  const ReductionLoops::Scan scan_strip = loops().reductions.scan(combiner, input.dtype);
  const AroundAxes extent(input.shape, settings.axis, settings.axis);
  const int64_t step = reverse ? -extent.inner : extent.inner;
  // An exclusive scan is an inclusive one, written one place further on.
  const int64_t count = inclusive ? extent.length : extent.length - 1, shift = inclusive ? 0 : step;

  for_each_strip(extent, [&](int64_t row, int64_t column, int64_t width) {
    const int64_t start = reverse ? extent.length - 1 : 0;
    const int64_t first = (row * extent.length + start) * extent.inner + column;
    if (!inclusive) fill_with_identity(totals.at(first), width, combiner, input.dtype);
    if (count > 0) scan_strip(totals.at(first + shift), input.at(first), count, step, width);
  });
  cast_into(result, totals);
}

}  // namespace lazulite::cpu
