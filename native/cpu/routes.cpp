#include "cpu/routes.h"

#include <cstring>
#include <numeric>

#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/strided.h"
#include "runtime/interrupt.h"
#include "runtime/refusals.h"

namespace lazulite::cpu {
namespace {

// Calls `visit(row, index)` for each row of the result, in order.
template <typename Visit>
void for_each_row(const Tensor& x, const Tensor& index, Visit visit) {
  const Tensor sources(Type{x.dtype, without_last(x.shape, 1)});
  const Dims batch = broadcast_shapes("gather_mm", sources.shape, index.shape);
  const Layout<2> layout(
      batch, {sources.view(sources.shape, row_major_strides(sources.shape)).strides_as(batch),
              index.strides_as(batch)});
  layout.for_each_run(0, product(batch), [&](int64_t position, auto offsets, int64_t length) {
    for (int64_t i = 0; i < length; ++i) {
      visit(Routes::Row{offsets[0] + i * layout.inner_stride(0), position + i},
            index.as<int64_t>()[offsets[1] + i * layout.inner_stride(1)]);
    }
  });
}

// With few groups, each product has the pool to itself.
template <typename Body>
void for_each_group(const Routes& routes, int64_t row_work, Body body) {
  const auto groups = routes.groups();
  const int64_t count = groups.size();
  const auto run = [&](int64_t i) {
    stop_if_interrupted();
    body(groups[i]);
  };
  if (count >= 2 * thread_count() && piece_count(count, groups[0].size() * row_work) > 1)
    return parallel_for(count, run);
  for (int64_t i = 0; i < count; ++i) run(i);
}

}  // namespace

Routes::Routes(const Call& call, int64_t matrices, int64_t most_rows) {
  const Tensor index = as_indices(*call.inputs.back());
  const auto matrix_of = [&](int64_t given) {
    if (given < -matrices || given >= matrices) refuse_index(call.op, given, 0, matrices);
    return given < 0 ? given + matrices : given;
  };
  std::vector<int64_t> next(matrices + 1);
  for_each_row(call.input(0), index, [&](Row, int64_t given) { ++next[matrix_of(given) + 1]; });
  std::partial_sum(next.begin(), next.end(), next.begin());
  rows_.resize(next.back());

  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    const int64_t first = next[matrix], count = next[matrix + 1] - first;
    const int64_t parts = count ? (count - 1) / most_rows + 1 : 0;
    for (int64_t part = 0; part < parts; ++part) {
      const Row* const rows = rows_.data() + first;
      groups_.push_back({matrix, {rows + count * part / parts, rows + count * (part + 1) / parts}});
    }
  }
  for_each_row(call.input(0), index,
               [&](Row row, int64_t given) { rows_[next[matrix_of(given)]++] = row; });
  if (!std::ranges::is_sorted(groups_, std::greater{}, &Group::size))
    std::ranges::sort(groups_, std::greater{}, &Group::size);
}

Tensor Routes::Group::take(const Matrix& x) const {
  const Tensor taken = Tensor::allocated(x.dtype, {size(), x.columns});
  for (int64_t i = 0; i < size() && x.columns > 0; ++i)
    std::memcpy(taken.at(i * x.columns), x.at(rows[i].source, 0), x.columns * size_of(x.dtype));
  return taken;
}

void Routes::Group::deliver(const Matrix& result, const Matrix& own) const {
  for (int64_t i = 0; i < size(); ++i)
    std::memcpy(result.at(rows[i].target, 0), own.at(i, 0), own.columns * size_of(own.dtype));
}

void multiply_by_groups(const Call& call, int64_t matrices, const GroupProduct& multiply) {
  // Enough to make up for packing a matrix, and few enough for the copies to stay in the cache.
  constexpr int64_t kMostRows = 512;
  const Routes routes(call, matrices, kMostRows);
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 0) return;
  const Tensor x = row_major(call.input(0));
  if (x.size(-1) == 0) return void(std::memset(result.data, 0, result.bytes()));
  for_each_group(routes, x.size(-1) * result.size(-1), [&](const Routes::Group& group) {
    const Tensor products = Tensor::allocated(result.dtype, {group.size(), result.size(-1)});
    multiply(as_rows(products), as_rows(group.take(as_rows(x))), group.matrix);
    group.deliver(as_rows(result), as_rows(products));
  });
}

void gather_mm(const Call& call) {
  const Tensor& stack = call.input(1);
  multiply_by_groups(call, stack.size(0), [&](const Matrix& c, const Matrix& rows, int64_t matrix) {
    multiply(c, rows, matrix_at(stack, matrix * stack.stride(0)));
  });
}

void gather_mm_backward(const Call& call) {
  Tensor& sums = call.output();
  const Routes routes(call, sums.size(0), INT64_MAX);
  sums.allocate();
  if (sums.size() == 0) return;
  const Tensor left = row_major(call.input(0)), right = row_major(call.input(1));
  const int64_t size = sums.stride(0);
  std::vector<bool> is_chosen(sums.size(0));
  for (const Routes::Group& group : routes.groups()) is_chosen[group.matrix] = true;
  for (int64_t matrix = 0; matrix < sums.size(0); ++matrix) {
    if (!is_chosen[matrix]) std::memset(sums.at(matrix * size), 0, size * size_of(sums.dtype));
  }
  for_each_group(routes, size, [&](const Routes::Group& group) {
    multiply(matrix_at(sums, group.matrix * size), as_rows(group.take(as_rows(left))).transposed(),
             as_rows(group.take(as_rows(right))));
  });
}

}  // namespace lazulite::cpu
