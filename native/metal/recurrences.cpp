#include <bit>
#include <cmath>

#include "metal/kernels.h"

namespace lazulite::metal {
namespace {

// How a threadgroup shares out the rows of a state.
struct Sharing {
  int64_t threads, rows_per_thread;

  explicit Sharing(int64_t features) {
    constexpr int64_t kUsualRows = 16;
    const int64_t groups = std::clamp<int64_t>(ceil_div(features, kUsualRows), 1, kMostSimdGroups);
    threads = groups * kSimdWidth;
    rows_per_thread = std::bit_ceil<uint64_t>(ceil_div(features, groups));
  }
};

// For (sequences, steps, heads, ...). A lone feature serves for all.
HeadStrides step_strides(const Tensor& tensor) {
  const bool has_features = tensor.rank() == 4 && tensor.size(3) != 1;
  return {tensor.stride(0), tensor.stride(2), tensor.stride(1),
          has_features ? tensor.stride(3) : 0};
}

// With the arguments that both kernels start with. A rate follows the `required` inputs.
Dispatch over_states(const char* kernel, const Call& call, size_t required) {
  const Tensor &q = call.input(0), &k = call.input(1), &v = call.input(2), &decay = call.input(3);
  const Tensor* rate = call.inputs.size() > required ? &call.input(required) : nullptr;
  const Recurrence sizes{.steps = v.size(1),
                         .heads = v.size(2),
                         .group = v.size(2) / q.size(2),
                         .features = q.size(3),
                         .width = v.size(3),
                         .q = step_strides(q),
                         .k = step_strides(k),
                         .v = step_strides(v),
                         .decay = step_strides(decay),
                         .rate = rate ? step_strides(*rate) : HeadStrides{},
                         .has_rate = rate != nullptr,
                         .decays_by_feature = decay.size(3) != 1};
  Dispatch dispatch(builtin(kernel, {Sharing(sizes.features).rows_per_thread}));
  dispatch.read(q).read(k).read(v).read(decay).read(rate).read(row_major(call.input(4)));
  dispatch.value(sizes);
  return dispatch;
}

}  // namespace

void recurrence(const Call& call) {
  Tensor &y = call.output(0), &state = call.output(1);
  y.allocate();
  call.donate_or_allocate(4, state);
  const int64_t bands = state.size(0) * state.size(1) * ceil_div(state.size(3), kSimdWidth);
  over_states("advance_states", call, 5)
      .write(y)
      .write(state)
      .run_groups(bands, Sharing(state.size(2)).threads);
}

void recurrence_backward(const Call& call) {
  const Tensor& state = call.input(4);
  const Sharing sharing(state.size(2));
  const int64_t heads = state.size(0) * state.size(1), steps = call.input(0).size(1);
  const int64_t chunk = std::max(std::ceil(std::sqrt(steps)), 1.0);
  const Tensor slots = Tensor::allocated(
      Dtype::Float32,
      {heads, ceil_div(steps, chunk) + chunk, sharing.rows_per_thread, sharing.threads});
  for (Tensor* output : call.outputs) output->allocate();
  Dispatch dispatch = over_states("pull_back_states", call, 7);
  dispatch.read(row_major(call.input(5))).read(row_major(call.input(6)));
  for (Tensor* output : call.outputs) dispatch.write(*output);
  if (call.inputs.size() == 7) dispatch.read(nullptr);  // There is no rate to have a cotangent.
  dispatch.write(slots).value(chunk).run_groups(heads, sharing.threads);
}

void causal_convolution(const Call& call) {
  const Tensor& x = call.input(0);
  Tensor &y = call.output(0), &state = call.output(1);
  y.allocate();
  state.allocate();
  Dispatch(builtin("convolve_causally"))
      .read(row_major(x))
      .read(row_major(call.input(1)))
      .read(row_major(call.input(2)))
      .write(y)
      .write(state)
      .value(CausalConvolution{x.size(0), x.size(1), x.size(2), call.input(1).size(0)})
      .run_each(y.size() + state.size());
}

}  // namespace lazulite::metal
