#pragma once

#include <optional>

#include "graph/arguments.h"
#include "graph/array.h"

// Builders: they promote dtypes, resolve axes and add nodes. src/lazulite/_native.pyi documents
// their arguments.
namespace lazulite::ops {

using MaybeArray = std::optional<Array>;

Array cast(const Array& a, Dtype dtype);
Array copy(const Array& a);
Array elementwise(Op op, Arrays operands);

Array identity(const Array& a);
Array stop_gradient(const Array& a);
Array contiguous(const Array& a);
Array reshape(const Array& a, Dims shape);
Array flatten(const Array& a, int64_t start_axis, int64_t end_axis);
Array unflatten(const Array& a, int64_t axis, Dims shape);
Array expand_dims(const Array& a, const Dims& axes);
Array squeeze(const Array& a, const Dims& axes);
Array transpose(const Array& a, const Dims& axes);
Array reverse_axes(const Array& a);
Array swapaxes(const Array& a, int64_t first, int64_t second);
Array broadcast(const Array& a, Dims shape);
Array view(const Array& a, Dtype dtype);
Array as_strided(const Array& a, Dims shape, Dims strides, int64_t offset);

Array slice(const Array& a, Dims starts, Dims stops, Dims steps);
Array slice_update(const Array& a, const Array& update, Dims starts, Dims stops, Dims steps);
Array dynamic_slice(const Array& a, const Array& starts, const Dims& axes, Dims shape);
Array dynamic_slice_update(const Array& a, const Array& update, const Array& starts,
                           const Dims& axes);
Array concatenate(Arrays arrays, int64_t axis);
Array gather(const Array& a, const Arrays& indices, const Dims& axes, int64_t position);
Array scatter(Op op, const Array& a, const Array& updates, const Arrays& indices, const Dims& axes,
              int64_t position);

Array arange(double start, double step, int64_t count, Dtype dtype);
Array random_bits(const Array& key, Dims shape, int64_t width);

Array reduce(Op op, const Array& a, const std::optional<Dims>& axes, bool keepdims);
Array arg_reduce(Op op, const Array& a, int64_t axis, bool keepdims);
Array scan(Op op, const Array& a, int64_t axis, bool reverse, bool inclusive);
Array sort(Op op, const Array& a, int64_t axis);
Array partition(Op op, const Array& a, int64_t kth, int64_t axis);

Array matmul(const Array& a, const Array& b);
Array gather_mm(const Array& x, const Array& matrices, const Array& index);
Array gather_mm_backward(const Array& left, const Array& right, const Array& index, int64_t count);
Array convolution(const Array& input, const Array& weight, args::Convolution arguments);
Arrays lu_factor(const Array& a);
Array solve_triangular(const Array& a, const Array& b, bool upper, bool unit_diagonal);

Array pack_bits(const Array& codes, int64_t bits);
Array unpack_bits(const Array& words, int64_t bits);
Array quantized_matmul(const Array& x, const Array& words, const Array& scales, const Array& biases,
                       bool transpose, int64_t group_size, int64_t bits,
                       int64_t activation_bits = 16, const MaybeArray& index = {});
// `blocks` holds the bytes of GGUF's blocks of the type with that number, by rows.
Array block_matmul(const Array& x, const Array& blocks, int64_t type, bool transpose,
                   int64_t activation_bits = 16, const MaybeArray& index = {});
Array expand_blocks(const Array& blocks, int64_t type);

Array softmax(const Array& a);
Array logsumexp(const Array& a);
Array cross_entropy(const Array& logits, const Array& targets);
Array cross_entropy_backward(const Array& logits, const Array& targets, const Array& cotangent);
Array rms_norm(const Array& x, const MaybeArray& weight, double eps);
Array layer_norm(const Array& x, const MaybeArray& weight, const MaybeArray& bias, double eps);
Arrays norm_backward(const Array& x, const Array& cotangent, const MaybeArray& weight, double eps,
                     bool centered);
Array rope(const Array& x, const Array& positions, const Array& frequencies, int64_t dims,
           bool traditional, double scale);
Array attention(const Array& q, const Array& k, const Array& v, const MaybeArray& mask,
                const MaybeArray& sinks, const MaybeArray& length, double scale, bool causal,
                int64_t window, double softcap = 0);
Arrays attention_backward(const Array& q, const Array& k, const Array& v, const Array& cotangent,
                          const MaybeArray& mask, const MaybeArray& sinks, const MaybeArray& length,
                          double scale, bool causal, int64_t window, double softcap = 0);
Array paged_attention(const Array& q, const Array& k, const Array& v, const Array& pages,
                      const Array& rows, const Array& positions, const MaybeArray& sinks,
                      double scale, int64_t page_size, int64_t window, double softcap = 0);

Arrays recurrence(const Array& q, const Array& k, const Array& v, const Array& decay,
                  const Array& state, const MaybeArray& rate);
Arrays recurrence_backward(const Array& q, const Array& k, const Array& v, const Array& decay,
                           const Array& state, const Array& cotangent, const Array& state_cotangent,
                           const MaybeArray& rate);
Arrays causal_convolution(const Array& x, const Array& taps, const Array& state);

// Casts the arrays to the dtype that they promote to.
Arrays promoted(Arrays arrays);

}  // namespace lazulite::ops
