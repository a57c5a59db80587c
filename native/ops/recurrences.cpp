#include "ops/checks.h"
#include "ops/ops.h"

namespace lazulite {
namespace {

// The kernels carry a state over many steps, so they take no half type.
void require_one_wide_dtype(const Query& query) {
  const Dtype dtype = query.input(0).dtype;
  for (const Type* input : query.inputs) {
    if (input->dtype != dtype || !is_floating(dtype) || compute_type(dtype) != dtype) {
      fail(query.name, "Expected all arrays in float32 or all in float64, but received ",
           input->dtype, ".");
    }
  }
}

void require_exact_rank(const Query& query, const Type& type, int64_t rank, const char* role) {
  if (type.rank() != rank) {
    fail(query.name, "The ", role, " must have ", rank, " dimensions, not the shape ", type.shape,
         ".");
  }
}

// The rate, if there is one, follows the first `required` inputs.
Types check_recurrence(const Query& query, size_t required) {
  require_one_wide_dtype(query);
  const Type &q = query.input(0), &v = query.input(2), &decay = query.input(3);
  require_exact_rank(query, q, 4, "queries");
  require_exact_rank(query, v, 4, "values");
  require_exact_rank(query, decay, 4, "decay");
  const int64_t batch = q.size(0), steps = q.size(1), heads = v.size(2), features = q.size(3);
  if (q.size(2) == 0 || heads % q.size(2) != 0) {
    fail(query.name, "The ", q.size(2), " key heads must divide the ", heads, " value heads.");
  }
  infer::require_shape(query, query.input(1), q.shape, "keys");
  infer::require_shape(query, v, {batch, steps, heads, v.size(3)}, "values");
  infer::require_shape(query, decay, {batch, steps, heads, decay.size(3) == 1 ? 1 : features},
                       "decay");
  infer::require_shape(query, query.input(4), {batch, heads, features, v.size(3)}, "state");
  if (query.inputs.size() > required) {
    infer::require_shape(query, query.input(required), {batch, steps, heads}, "rate");
  }
  return {v, query.input(4)};
}

Arrays apply_with_rate(Op op, Arrays inputs, const ops::MaybeArray& rate) {
  if (rate) inputs.push_back(*rate);
  return apply_multiple(op, std::move(inputs));
}

}  // namespace

Arrays ops::recurrence(const Array& q, const Array& k, const Array& v, const Array& decay,
                       const Array& state, const MaybeArray& rate) {
  return apply_with_rate(Op::Recurrence, {q, k, v, decay, state}, rate);
}

Types infer::recurrence(const Query& query) { return check_recurrence(query, 5); }

Arrays ops::recurrence_backward(const Array& q, const Array& k, const Array& v, const Array& decay,
                                const Array& state, const Array& cotangent,
                                const Array& state_cotangent, const MaybeArray& rate) {
  return apply_with_rate(Op::RecurrenceBackward,
                         {q, k, v, decay, state, cotangent, state_cotangent}, rate);
}

Types infer::recurrence_backward(const Query& query) {
  const Types forward = check_recurrence(query, 7);
  const Type &v = forward[0], &state = forward[1];
  require_shape(query, query.input(5), v.shape, "cotangent");
  require_shape(query, query.input(6), state.shape, "state's cotangent");
  // Each value head has its own share of the cotangents of its queries and keys.
  const Type shares{v.dtype, {v.size(0), v.size(1), v.size(2), state.size(2)}};
  Types outputs{shares, shares, v, query.input(3), state};
  if (query.inputs.size() > 7) outputs.push_back(query.input(7));
  return outputs;
}

Arrays ops::causal_convolution(const Array& x, const Array& taps, const Array& state) {
  return apply_multiple(Op::CausalConvolution, {x, taps, state});
}

Types infer::causal_convolution(const Query& query) {
  require_one_wide_dtype(query);
  const Type &x = query.input(0), &taps = query.input(1), &state = query.input(2);
  require_exact_rank(query, x, 3, "input");
  require_exact_rank(query, state, 3, "state");
  require_shape(query, state, {x.size(0), state.size(1), x.size(2)}, "state");
  require_shape(query, taps, {state.size(1) + 1, x.size(2)}, "taps");
  return {x, state};
}

}  // namespace lazulite
