#include <cmath>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/recurrence_loops.h"
#include "cpu/strided.h"
#include "runtime/interrupt.h"

namespace lazulite::cpu {
namespace {

// A slice of a wider projection is read where it lies.
Tensor with_contiguous_rows(const Tensor& tensor) {
  return tensor.size(-1) == 1 || tensor.stride(-1) == 1 ? tensor : row_major(tensor);
}

void fill_with_zeros(const Tensor& tensor) {
  std::fill_n(tensor.data, tensor.bytes(), std::byte{});
}

// The arrays of a recurrence, or their cotangents. An absent one has null data.
struct Operands {
  Tensor q, k, v, decay, rate, y, first, last;

  // With neither `y` nor `last`. The rate, if there is one, follows the `required` inputs.
  static Operands read_from(const Call& call, size_t required) {
    return {.q = with_contiguous_rows(call.input(0)),
            .k = with_contiguous_rows(call.input(1)),
            .v = with_contiguous_rows(call.input(2)),
            .decay = with_contiguous_rows(call.input(3)),
            .rate = call.inputs.size() > required ? call.input(required) : Tensor(),
            .y = {},
            .first = row_major(call.input(4)),
            .last = {}};
  }

  int64_t head_count() const { return first.size(0) * first.size(1); }
  int64_t head_size() const { return first.size(2) * first.size(3); }

  // `index` counts the heads of all sequences.
  template <typename T>
  Head<T> head(int64_t index) const {
    const int64_t heads = first.size(1), sequence = index / heads;
    const auto steps_of = [&](const Tensor& tensor) -> Steps<T> {
      if (!tensor.data) return {};
      const int64_t own = index % heads / (heads / tensor.size(2));
      return {tensor.as<T>() + sequence * tensor.stride(0) + own * tensor.stride(2),
              tensor.stride(1)};
    };
    const auto state_of = [&](const Tensor& tensor) {
      return tensor.data ? tensor.as<T>() + index * head_size() : nullptr;
    };
    return {v.size(1),      first.size(2), first.size(3),   decay.size(3) != 1,
            steps_of(q),    steps_of(k),   steps_of(v),     steps_of(decay),
            steps_of(rate), steps_of(y),   state_of(first), state_of(last)};
  }
};

template <typename T>
void advance_heads(const Operands& operands) {
  // A large state that is not updated in place is next read after a whole pass over a model.
  constexpr int64_t kLeastStreamedBytes = 1 << 18;
  const bool bypasses_caches =
      operands.first.data != operands.last.data && operands.last.bytes() >= kLeastStreamedBytes;
  const RecurrenceLoops<T>& kernels = loops().recurrences.of<T>();
  const int64_t heads = operands.head_count(), room = operands.first.size(2) * kernels.band;
  const int64_t steps = operands.v.size(1), work = steps * operands.head_size();
  // A step reads its state from memory, and one long piece for each thread streams best.
  const int64_t pieces =
      std::min<int64_t>(piece_count(heads, work), steps > 1 ? heads : thread_count());
  const Scratch<T> scratch(pieces * room);
  parallel_for(pieces, [&](int64_t piece) {
    InterruptPacer pacer;
    for (int64_t i = heads * piece / pieces; i < heads * (piece + 1) / pieces; ++i) {
      pacer.advance(work);
      kernels.advance(operands.head<T>(i), scratch.data() + piece * room, bypasses_caches);
    }
  });
}

template <typename T>
void pull_back_heads(const Operands& operands, const Operands& cotangents) {
  const RecurrenceLoops<T>& kernels = loops().recurrences.of<T>();
  const int64_t steps = operands.v.size(1), chunk = std::ceil(std::sqrt(steps));
  const int64_t work = 4 * steps * operands.head_size();
  parallel_ranges(operands.head_count(), work, [&](int64_t begin, int64_t end) {
    const int64_t band = std::min(kernels.band, operands.first.size(3));
    const Scratch<T> scratch((ceil_div(steps, chunk) + chunk) * operands.first.size(2) * band);
    InterruptPacer pacer;
    for (int64_t i = begin; i < end; ++i) {
      pacer.advance(work);
      kernels.pull_back(operands.head<T>(i), cotangents.head<T>(i), scratch.data(), chunk);
    }
  });
}

// The inputs of a causal convolution, those of the state first.
template <typename T>
struct History {
  const Tensor &past, &x;

  const T* at(int64_t sequence, int64_t place) const {
    const Tensor& source = place < past.size(1) ? past : x;
    const int64_t step = place < past.size(1) ? place : place - past.size(1);
    return source.as<T>() + sequence * source.stride(0) + step * source.stride(1);
  }
};

template <typename T>
void convolve_causally(const Call& call) {
  Tensor &y = call.output(0), &state = call.output(1);
  y.allocate();
  call.donate_or_allocate(2, state);
  const Tensor x = with_contiguous_rows(call.input(0)), taps = with_contiguous_rows(call.input(1));
  const Tensor past = with_contiguous_rows(call.input(2));
  const History<T> history{past, x};
  const int64_t steps = x.size(1), channels = x.size(2), width = taps.size(0);
  if (channels == 0) return;
  parallel_ranges(x.size(0) * steps, width * channels, [&](int64_t begin, int64_t end) {
    const Scratch<const T*> rows(width), weights(width);
    for (int64_t tap = 0; tap < width; ++tap) weights[tap] = taps.as<T>() + tap * taps.stride(0);
    for (int64_t i = begin; i < end; ++i) {
      for (int64_t tap = 0; tap < width; ++tap) rows[tap] = history.at(i / steps, i % steps + tap);
      loops().recurrences.of<T>().weigh_taps(y.as<T>() + i * channels, rows.data(), weights.data(),
                                             width, channels);
    }
  });
  // In rising order, a donated state loses only the inputs that have been moved.
  for (int64_t i = 0; i < x.size(0) * (width - 1); ++i) {
    std::memmove(state.as<T>() + i * channels, history.at(i / (width - 1), steps + i % (width - 1)),
                 channels * sizeof(T));
  }
}

}  // namespace

void recurrence(const Call& call) {
  Tensor &y = call.output(0), &state = call.output(1);
  y.allocate();
  const bool is_donated = call.donate_or_allocate(4, state);
  if (y.size() == 0 || state.size() == 0) {
    if (!is_donated) copy_into(state, call.input(4));
    return fill_with_zeros(y);
  }
  Operands operands = Operands::read_from(call, 5);
  operands.y = y;
  operands.last = state;
  dispatch_real(y.dtype, [&]<typename T>() { advance_heads<T>(operands); });
}

void recurrence_backward(const Call& call) {
  for (Tensor* output : call.outputs) {
    output->allocate();
    fill_with_zeros(*output);
  }
  if (call.input(2).size() == 0 || call.input(4).size() == 0) {
    return copy_into(call.output(4), call.input(6));
  }
  const Operands operands = Operands::read_from(call, 7);
  const Operands cotangents{.q = call.output(0),
                            .k = call.output(1),
                            .v = call.output(2),
                            .decay = call.output(3),
                            .rate = call.outputs.size() > 5 ? call.output(5) : Tensor(),
                            .y = with_contiguous_rows(call.input(5)),
                            .first = call.output(4),
                            .last = row_major(call.input(6))};
  dispatch_real(operands.v.dtype, [&]<typename T>() { pull_back_heads<T>(operands, cotangents); });
}

void causal_convolution(const Call& call) {
  dispatch_real(call.input(0).dtype, [&]<typename T>() { convolve_causally<T>(call); });
}

}  // namespace lazulite::cpu
