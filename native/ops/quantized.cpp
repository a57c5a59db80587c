#include "ops/checks.h"
#include "ops/ops.h"
#include "quant/formats.h"

namespace lazulite {
namespace {

// The input with its last axis changed from items of `from_bits` to items of `to_bits`.
Dims repacked_shape(const Query& query, Dtype expected, int64_t from_bits, int64_t to_bits) {
  const Type& input = query.input(0);
  const int64_t bits = query.arguments<args::Bits>().bits;
  infer::require_rank(query, input, 1);
  if (input.dtype != expected) fail(query.name, "Expected ", expected, ", not ", input.dtype, ".");
  if (bits < 1 || bits > 8) fail(query.name, "bits must be from 1 to 8, not ", bits, ".");
  const int64_t row_bits = input.size(-1) * from_bits;
  if (row_bits % to_bits != 0 || row_bits % (8 * bits) != 0) {
    fail(query.name, "Rows of ", row_bits, " bits do not fill whole words with sets of eight ",
         bits, "-bit codes.");
  }
  Dims shape = input.shape;
  shape.back() = row_bits / to_bits;
  return shape;
}

void require_narrow_float(const Query& query, const Type& type, const char* role) {
  if (compute_type(type.dtype) != Dtype::Float32) {
    fail(query.name, "The ", role, " must be float32, float16 or bfloat16, not ", type.dtype, ".");
  }
}

// The shape that the weights have when they are unpacked.
Dims weight_shape(const Query& query, int64_t group_size, int64_t bits) {
  const Type& words = query.input(1);
  const Type& scales = query.input(2);
  if (!Dims{2, 3, 4, 5, 6, 8}.contains(bits)) {
    fail(query.name, "bits must be 2, 3, 4, 5, 6 or 8, not ", bits, ".");
  }
  const bool is_minifloat =
      query.input(3).dtype == Dtype::UInt8 && quant::packed_format(bits, group_size, false);
  if (!is_minifloat && !quant::packed_format(bits, group_size, true)) {
    fail(query.name, "The group size must be 32, 64 or 128, not ", group_size, ".");
  }
  if (words.dtype != Dtype::UInt32) {
    fail(query.name, "The weights must be packed in uint32, but are ", words.dtype, ".");
  }
  infer::require_rank(query, words, 2);
  infer::require_rank(query, scales, 2);
  if (!is_minifloat || scales.dtype != Dtype::UInt8) require_narrow_float(query, scales, "scales");
  if (!is_minifloat && query.input(3) != scales)
    fail(query.name, "The scales and the biases must have one type and shape.");
  Dims shape = scales.shape;
  shape.back() *= group_size;
  if (without_last(words.shape, 1) != without_last(shape, 1) ||
      words.size(-1) * 4 != shape.back() / 8 * bits) {
    fail(query.name, "Weights of shape ", words.shape, " do not match scales of shape ",
         scales.shape, " for ", bits, " bits in groups of ", group_size, ".");
  }
  return shape;
}

// The shape of the weights that rows of GGUF's blocks stand for.
Dims expanded_shape(const Query& query, const Type& blocks, int64_t type) {
  const quant::Format* format = quant::gguf_format(type);
  if (!format) fail(query.name, "GGUF's type ", type, " is not one of the quantized formats.");
  if (blocks.dtype != Dtype::UInt8) {
    fail(query.name, "The blocks must be bytes, in uint8, but are ", blocks.dtype, ".");
  }
  infer::require_rank(query, blocks, 1);
  if (blocks.size(-1) % format->bytes != 0) {
    fail(query.name, "Rows of ", blocks.size(-1), " bytes are not whole blocks of ", format->name,
         ", which have ", format->bytes, ".");
  }
  Dims shape = blocks.shape;
  shape.back() = blocks.size(-1) / format->bytes * format->values;
  return shape;
}

Types product_with(const Query& query, Dims shape, bool transpose, int64_t activation_bits) {
  if (activation_bits != 8 && activation_bits != 16)
    fail(query.name, "Activations are rounded to 8 or 16 bits, not ", activation_bits, ".");
  require_narrow_float(query, query.input(0), "activations");
  if (transpose) std::swap(shape[shape.size() - 2], shape.back());
  if (query.op == Op::GatherQmm || query.op == Op::GatherBlockMm)
    return infer::gathered_product(query, shape);
  const Type weights{query.input(0).dtype, std::move(shape)};
  const Type* operands[] = {&query.input(0), &weights};
  return infer::matmul({query.op, query.name, nullptr, operands});
}

}  // namespace

Array ops::pack_bits(const Array& codes, int64_t bits) {
  return apply(Op::PackBits, {codes}, args::Bits{bits});
}

Types infer::pack_bits(const Query& query) {
  return {
      {Dtype::UInt32, repacked_shape(query, Dtype::UInt8, query.arguments<args::Bits>().bits, 32)}};
}

Array ops::unpack_bits(const Array& words, int64_t bits) {
  return apply(Op::UnpackBits, {words}, args::Bits{bits});
}

Types infer::unpack_bits(const Query& query) {
  return {
      {Dtype::UInt8, repacked_shape(query, Dtype::UInt32, 32, query.arguments<args::Bits>().bits)}};
}

Array ops::quantized_matmul(const Array& x, const Array& words, const Array& scales,
                            const Array& biases, bool transpose, int64_t group_size, int64_t bits,
                            int64_t activation_bits, const MaybeArray& index) {
  const args::QuantizedMatmul settings{transpose, group_size, bits, activation_bits};
  if (index) return apply(Op::GatherQmm, {x, words, scales, biases, *index}, settings);
  return apply(Op::QuantizedMatmul, {x, words, scales, biases}, settings);
}

Types infer::gather_qmm(const Query& query) { return quantized_matmul(query); }

Types infer::quantized_matmul(const Query& query) {
  const auto [transpose, group_size, bits, activation_bits] =
      query.arguments<args::QuantizedMatmul>();
  return product_with(query, weight_shape(query, group_size, bits), transpose, activation_bits);
}

Array ops::block_matmul(const Array& x, const Array& blocks, int64_t type, bool transpose,
                        int64_t activation_bits, const MaybeArray& index) {
  const args::BlockMatmul settings{type, transpose, activation_bits};
  if (index) return apply(Op::GatherBlockMm, {x, blocks, *index}, settings);
  return apply(Op::BlockMatmul, {x, blocks}, settings);
}

Types infer::gather_block_mm(const Query& query) { return block_matmul(query); }

Types infer::block_matmul(const Query& query) {
  const auto [type, transpose, activation_bits] = query.arguments<args::BlockMatmul>();
  require_rank(query, query.input(1), 2);
  return product_with(query, expanded_shape(query, query.input(1), type), transpose,
                      activation_bits);
}

Array ops::expand_blocks(const Array& blocks, int64_t type) {
  return apply(Op::ExpandBlocks, {blocks}, args::Blocks{type});
}

Types infer::expand_blocks(const Query& query) {
  const int64_t type = query.arguments<args::Blocks>().type;
  return {{Dtype::Float32, expanded_shape(query, query.input(0), type)}};
}

}  // namespace lazulite
