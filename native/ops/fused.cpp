#include <bit>

#include "ops/checks.h"
#include "ops/ops.h"

namespace lazulite {
namespace {

using ops::MaybeArray;

Arrays with_present(Arrays arrays, std::initializer_list<MaybeArray> optionals) {
  for (const MaybeArray& array : optionals) {
    if (array) arrays.push_back(*array);
  }
  return arrays;
}

Array as_float(const Array& a) { return ops::cast(a, at_least_float(a.dtype())); }

// The input, which must be rows of real numbers.
const Type& real_rows(const Query& query) {
  infer::require_rank(query, query.input(0), 1);
  infer::require_floating(query, query.input(0));
  return query.input(0);
}

// Positions and lengths are one integer for all, or one for each sequence.
void check_per_sequence(const Query& query, const Type& type, const char* role) {
  infer::require_integer(query, type, role);
  const int64_t batch = query.input(0).size(0);
  if (type.rank() > 1 || (type.size() != 1 && type.size() != batch)) {
    fail(query.name, "Expected the ", role, " as a scalar, or one for each of ", batch,
         " sequences, but their shape is ", type.shape, ".");
  }
}

// Makes a mask or sinks ready to be added to the scores of a result of type `dtype`.
Array as_scores(Op op, const Array& scores, Dtype dtype, const char* role) {
  if (promote(scores.dtype(), dtype) != dtype) {
    fail(name_of(op), "The ", role, " has the type ", scores.dtype(),
         ", which does not promote to the result's ", dtype, ".");
  }
  return ops::cast(scores, dtype);
}

[[noreturn]] void refuse_operands(const Query& query, const char* reason) {
  fail(query.name, reason, ", but q, k and v have the shapes ", query.input(0).shape, ", ",
       query.input(1).shape, " and ", query.input(2).shape, ".");
}

// The heads are on axis 1 of `q`, and on the third last of `k` and `v`. Each key and each value
// ends in `trailer` elements that are no features.
void check_heads(const Query& query, int64_t rank, int64_t trailer = 0) {
  const Type &q = real_rows(query), &k = query.input(1), &v = query.input(2);
  const auto require = [&](bool holds, const char* reason) {
    if (!holds) refuse_operands(query, reason);
  };
  require(q.rank() == rank && k.rank() == rank && v.rank() == rank,
          rank == 4 ? "Expected four dimensions" : "Expected three dimensions");
  // Codes may come in two runs, of which the second is as wide as a value.
  const bool has_two_runs =
      q.size(-1) + 2 * trailer == k.size(-1) && v.size(-1) - trailer < q.size(-1);
  require((q.size(-1) + trailer == k.size(-1) || has_two_runs) && v.size(-1) >= trailer,
          trailer ? "Keys and values of uint8 must have the head size and four more bytes"
                  : "Queries and keys must have one head size");
  require(without_last(k.shape, 1) == without_last(v.shape, 1), "Each key needs one value");
  require(k.size(-3) > 0 && q.size(1) % k.size(-3) == 0, "Key heads must divide query heads");
}

// Whether paged attention's kernels widen these keys and values as they read them.
bool widens_in_place(const Array& q, const Array& k, const Array& v) {
  if (k.dtype() != Dtype::UInt8 && v.dtype() != Dtype::UInt8) {
    return k.dtype() == v.dtype() && q.dtype() == Dtype::Float32 &&
           compute_type(k.dtype()) == Dtype::Float32;
  }
  if (k.dtype() != v.dtype() || compute_type(q.dtype()) != Dtype::Float32) {
    fail("paged_attention",
         "Codes of uint8 need both k and v in uint8, and q in float32 or a half type, but q, k and "
         "v are ",
         q.dtype(), ", ", k.dtype(), " and ", v.dtype(), ".");
  }
  return true;
}

Arrays apply_attention(Op op, Arrays operands, const MaybeArray& mask, const MaybeArray& sinks,
                       const MaybeArray& length, double scale, bool causal, int64_t window,
                       double softcap) {
  Arrays inputs = ops::promoted(std::move(operands));
  const Dtype dtype = inputs[0].dtype();
  if (mask) {
    inputs.push_back(mask->dtype() == Dtype::Bool ? *mask : as_scores(op, *mask, dtype, "mask"));
  }
  if (sinks) inputs.push_back(as_scores(op, *sinks, dtype, "array of sinks"));
  if (length) inputs.push_back(*length);
  const args::Attention arguments{
      scale, causal, window, softcap, mask.has_value(), sinks.has_value(), length.has_value()};
  return apply_multiple(op, std::move(inputs), make_attributes(arguments));
}

}  // namespace

Array ops::softmax(const Array& a) { return apply(Op::Softmax, {as_float(a)}); }
Array ops::logsumexp(const Array& a) { return apply(Op::LogSumExp, {as_float(a)}); }

Types infer::softmax(const Query& query) { return {real_rows(query)}; }

Types infer::logsumexp(const Query& query) {
  Type result = real_rows(query);
  result.shape.back() = 1;
  return {result};
}

Array ops::cross_entropy(const Array& logits, const Array& targets) {
  return apply(Op::CrossEntropy, {logits, targets});
}

Types infer::cross_entropy(const Query& query) {
  const Type& logits = real_rows(query);
  require_integer(query, query.input(1), "targets");
  require_shape(query, query.input(1), without_last(logits.shape, 1), "targets");
  return {{compute_type(logits.dtype), query.input(1).shape}};
}

Array ops::cross_entropy_backward(const Array& logits, const Array& targets,
                                  const Array& cotangent) {
  return apply(Op::CrossEntropyBackward,
               {logits, targets, cast(cotangent, compute_type(logits.dtype()))});
}

Types infer::cross_entropy_backward(const Query& query) {
  require_shape(query, query.input(2), cross_entropy(query)[0].shape, "cotangent");
  return {query.input(0)};
}

Array ops::rms_norm(const Array& x, const MaybeArray& weight, double eps) {
  return apply(Op::RmsNorm, promoted(with_present({x}, {weight})),
               args::Norm{eps, false, weight.has_value(), false});
}

Array ops::layer_norm(const Array& x, const MaybeArray& weight, const MaybeArray& bias,
                      double eps) {
  return apply(Op::LayerNorm, promoted(with_present({x}, {weight, bias})),
               args::Norm{eps, true, weight.has_value(), bias.has_value()});
}

Types infer::norm(const Query& query) {
  const Type& x = real_rows(query);
  for (const Type* parameter : query.inputs.subspan(1)) {
    require_shape(query, *parameter, {x.size(-1)}, "weight and the bias");
  }
  return {x};
}

Arrays ops::norm_backward(const Array& x, const Array& cotangent, const MaybeArray& weight,
                          double eps, bool centered) {
  return apply_multiple(Op::NormBackward, promoted(with_present({x, cotangent}, {weight})),
                        make_attributes(args::Norm{eps, centered, weight.has_value(), false}));
}

Types infer::norm_backward(const Query& query) {
  const Type& x = real_rows(query);
  const Type weight{x.dtype, {x.size(-1)}};
  require_shape(query, query.input(1), x.shape, "cotangent");
  if (query.inputs.size() > 2) require_shape(query, query.input(2), weight.shape, "weight");
  return {x, weight};
}

Array ops::rope(const Array& x, const Array& positions, const Array& frequencies, int64_t dims,
                bool traditional, double scale) {
  return apply(Op::Rope, {x, positions, as_float(frequencies)},
               args::Rope{dims, traditional, scale});
}

Types infer::rope(const Query& query) {
  const Type& x = real_rows(query);
  const int64_t dims = query.arguments<args::Rope>().dims;
  require_rank(query, x, 3);
  if (dims <= 0 || dims % 2 != 0 || dims > x.size(-1)) {
    fail(query.name, "dims must be even, positive and at most ", x.size(-1), ", but is ", dims,
         ".");
  }
  check_per_sequence(query, query.input(1), "offsets");
  require_floating(query, query.input(2));
  require_shape(query, query.input(2), {dims / 2}, "frequencies");
  return {x};
}

Array ops::attention(const Array& q, const Array& k, const Array& v, const MaybeArray& mask,
                     const MaybeArray& sinks, const MaybeArray& length, double scale, bool causal,
                     int64_t window, double softcap) {
  return apply_attention(Op::Attention, {q, k, v}, mask, sinks, length, scale, causal, window,
                         softcap)[0];
}

Types infer::attention(const Query& query) {
  check_heads(query, 4);
  const Type &q = query.input(0), &k = query.input(1), &v = query.input(2);
  if (q.size(0) != k.size(0)) refuse_operands(query, "The batch sizes must agree");

  const auto& arguments = query.arguments<args::Attention>();
  if (arguments.window < 0) fail(query.name, "The window cannot be negative.");
  const auto [mask, sinks, length] = arguments.optionals<Type>(query.inputs);
  const Dims scores{q.size(0), q.size(1), q.size(2), k.size(2)};
  if (mask && !broadcasts_to(mask->shape, scores)) {
    fail(query.name, "Cannot broadcast a mask of shape ", mask->shape, " to ", scores, ".");
  }
  if (sinks) require_shape(query, *sinks, {q.size(1)}, "sinks");
  if (length) check_per_sequence(query, *length, "lengths");
  return {{q.dtype, {q.size(0), q.size(1), q.size(2), v.size(3)}}};
}

Arrays ops::attention_backward(const Array& q, const Array& k, const Array& v,
                               const Array& cotangent, const MaybeArray& mask,
                               const MaybeArray& sinks, const MaybeArray& length, double scale,
                               bool causal, int64_t window, double softcap) {
  return apply_attention(Op::AttentionBackward, {q, k, v, cotangent}, mask, sinks, length, scale,
                         causal, window, softcap);
}

Types infer::attention_backward(const Query& query) {
  require_shape(query, query.input(3), attention(query)[0].shape, "cotangent");
  return {query.input(0), query.input(1), query.input(2)};
}

Array ops::paged_attention(const Array& q, const Array& k, const Array& v, const Array& pages,
                           const Array& rows, const Array& positions, const MaybeArray& sinks,
                           double scale, int64_t page_size, int64_t window, double softcap) {
  Arrays inputs = with_present(widens_in_place(q, k, v) ? Arrays{q, k, v} : promoted({q, k, v}),
                               {pages, rows, positions});
  if (sinks) {
    inputs.push_back(as_scores(Op::PagedAttention, *sinks, inputs[0].dtype(), "array of sinks"));
  }
  return apply(Op::PagedAttention, std::move(inputs),
               args::PagedAttention{scale, page_size, window, softcap, sinks.has_value()});
}

Types infer::paged_attention(const Query& query) {
  // The scale and the bias of a head's codes.
  const int64_t trailer = query.input(1).dtype == Dtype::UInt8 ? 2 * size_of(Dtype::BFloat16) : 0;
  check_heads(query, 3, trailer);
  const Type &q = query.input(0), &v = query.input(2), &pages = query.input(3);
  const auto& arguments = query.arguments<args::PagedAttention>();
  const int64_t page_size = arguments.page_size;
  if (page_size <= 0 || !std::has_single_bit<uint64_t>(page_size) || v.size(1) % page_size != 0) {
    fail(query.name, "Expected a page size that is a power of two and divides the ", v.size(1),
         " slots, but received ", page_size, ".");
  }
  if (arguments.window < 0) fail(query.name, "The window cannot be negative.");
  if (pages.rank() != 2) {
    fail(query.name, "Expected pages of two dimensions, but their shape is ", pages.shape, ".");
  }
  const auto require_int32 = [&](const Type& type, const char* role) {
    if (type.dtype != Dtype::Int32) {
      fail(query.name, "Expected the ", role, " as int32, but received ", type.dtype, ".");
    }
  };
  require_int32(pages, "pages");
  require_int32(query.input(4), "rows");
  require_int32(query.input(5), "positions");
  require_shape(query, query.input(4), {q.size(0)}, "rows");
  require_shape(query, query.input(5), {q.size(0)}, "positions");
  if (arguments.has_sinks) require_shape(query, query.input(6), {q.size(1)}, "sinks");
  return {{q.dtype, {q.size(0), q.size(1), v.size(2) - trailer}}};
}

}  // namespace lazulite
