// Works the pool, the evaluator and the kernels from several threads, for ThreadSanitizer to watch.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <source_location>
#include <thread>

#include "graph/lock.h"
#include "graph/tape.h"
#include "graph/tracking.h"
#include "ops/ops.h"
#include "quant/formats.h"
#include "runtime/evaluator.h"
#include "runtime/plan.h"
#include "runtime/thread_pool.h"

namespace lazulite {
namespace {

using namespace std::chrono_literals;

constexpr int kCallers = 8;

void require(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: the check failed\n", where.file_name(), where.line());
  std::_Exit(1);
}

template <typename Work>
void on_each_caller(Work work) {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < kCallers; ++caller) callers.emplace_back(work, caller);
}

void resize_pool(int count) {
  const GraphLock lock;
  set_thread_count(count);
}

Array wave(Dims shape) {
  const Array steps = ops::arange(0, 0.37, product(shape), Dtype::Float32);
  return ops::reshape(ops::elementwise(Op::Sin, {steps}), shape);
}

bool same_bits(const Array& a, const Array& b) {
  const Array dense[] = {ops::contiguous(a), ops::contiguous(b)};
  eval(dense);
  return std::memcmp(dense[0].tensor().data, dense[1].tensor().data, a.type().bytes()) == 0;
}

// A pending result of each kernel family, large enough for the pool.
Arrays kernels_on(const Array& x) {
  const Array heads = ops::reshape(x, {1, 4, -1, 256}),
              row = ops::slice(x, {0, 0}, {1, 512}, {1, 1});
  const Array rows = ops::slice(x, {0, 0}, {16, 512}, {1, 1});
  const Array picks = ops::arg_reduce(Op::ArgMax, x, 1, false);
  const Array words = ops::view(ops::slice(x, {0, 0}, {256, 64}, {1, 1}), Dtype::UInt32);
  const Array scales = wave({256, 8});
  const quant::Format& q6_k = *quant::gguf_format(14);
  const Array blocks =
      ops::slice(ops::view(x, Dtype::UInt8), {0, 0}, {256, q6_k.bytes_of(512)}, {1, 1});
  return {
      ops::matmul(rows, ops::reverse_axes(x)),
      ops::matmul(row, ops::reverse_axes(x)),
      ops::quantized_matmul(row, words, scales, scales, true, 64, 4),
      ops::quantized_matmul(rows, words, scales, scales, true, 64, 4),
      ops::block_matmul(row, blocks, q6_k.type, true, 8),
      ops::block_matmul(rows, blocks, q6_k.type, true, 8),
      ops::block_matmul(ops::slice(x, {0, 0}, {16, 256}, {1, 1}), blocks, q6_k.type, false, 16),
      ops::expand_blocks(blocks, q6_k.type),
      ops::convolution(ops::reshape(x, {1, -1, 4}), wave({2, 3, 4}),
                       {{1}, {1}, {1}, {1}, {1}, 1, false}),
      ops::attention(ops::slice(heads, {0, 0, 0, 0}, {1, 4, 4, 256}, {1, 1, 1, 1}), heads, heads,
                     {}, {}, {}, 0.1, true, 0),
      ops::norm_backward(x, x, {}, 1e-5, true)[1],
      ops::cross_entropy(x, picks),
      ops::scatter(Op::ScatterAdd, x, ops::gather(x, {picks}, {1}, 1), {picks}, {1}, 1),
      ops::sort(Op::Sort, x, 0),
      ops::scan(Op::CumSum, x, 1, false, true),
      ops::reduce(Op::Sum, x, Dims{0}, false),
      ops::arg_reduce(Op::ArgMin, ops::reshape(x, {-1}), 0, false),
  };
}

void pool_runs_each_piece_once_for_rival_callers() {
  on_each_caller([](int caller) {
    for (int turn = 0; turn < 200; ++turn) {
      std::vector<int> runs(37);
      parallel_for(runs.size(), [&](int64_t i) {
        parallel_for(2, [&](int64_t j) {
          if (j == 0) ++runs[i];
        });
      });
      require(std::ranges::count(runs, 1) == 37);
      // Long enough for the workers to fall asleep.
      if (turn % 50 == caller) std::this_thread::sleep_for(5ms);
    }
  });
}

void pool_passes_on_an_exception_and_goes_on() {
  for (int turn = 0; turn < 200; ++turn) {
    try {
      parallel_for(16, [turn](int64_t i) {
        if (i % 5 == turn % 5) throw std::runtime_error("piece");
      });
      require(false);
    } catch (const std::runtime_error&) {
    }
    if (turn % 40 == 0) resize_pool(2 + turn / 40);
  }
  resize_pool(3);
}

void callers_evaluate_graphs_that_they_share() {
  const Array x = wave({256, 512});
  const Arrays shared = kernels_on(x), twins = kernels_on(x);
  on_each_caller([&](int caller) {
    for (size_t i = 0; i < shared.size(); ++i) {
      const size_t place = (i + 3 * caller) % shared.size();
      require(same_bits(shared[place], twins[place]));
      if (i == 5) clear_cache();
    }
  });
}

void callers_trace_replay_and_track() {
  const auto function = [](const Array& a) {
    return ops::softmax(ops::elementwise(Op::Multiply, {a, a}));
  };
  const Array x = wave({64, 512}), leaf = make_leaf(x, 1), expected = function(x);
  const Ref recording(new Trace);
  const Array hole = placeholder(*recording, x.type());
  const Ref<const Plan> plan(new Plan({hole}, {function(hole)}));
  end_trace(*recording);

  on_each_caller([&](int) {
    for (int turn = 0; turn < 5; ++turn) {
      require(same_bits((*plan)({x})[0], expected));

      const Ref trace(new Trace);
      const Array source = watch(*trace, leaf), result = function(source);
      require(same_bits(result, expected));
      require(record_tape({result}, Arrays{source}).size() == 2);
      end_trace(*trace);

      require(leaves_behind({result}).size() == 1);
      free_history({result}, 0);
    }
  });
}

void an_interrupted_kernel_starts_again() {
  static int stops = 0, handled = 0;
  embedder().is_interrupt_pending = [] { return stops < 2 && ++stops; };
  embedder().check_interrupt = [] { handled = stops; };
  for (int64_t length = 256; handled < 2; length *= 2) {
    const Array q = wave({1, 1, length, 8});
    const auto attend = [&q] { return ops::attention(q, q, q, {}, {}, {}, 1, false, 0); };
    require(same_bits(attend(), attend()));
  }
  embedder() = {};
}

}  // namespace
}  // namespace lazulite

int main() {
  using namespace lazulite;
  resize_pool(3);
  pool_runs_each_piece_once_for_rival_callers();
  pool_passes_on_an_exception_and_goes_on();
  callers_evaluate_graphs_that_they_share();
  callers_trace_replay_and_track();
  an_interrupted_kernel_starts_again();
  std::puts("ThreadSanitizer found nothing.");
}
