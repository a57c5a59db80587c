#include "cpu/quantized.h"

#include <cstring>
#include <optional>

#include "cpu/batches.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace lazulite::cpu {
namespace {

// The weights of a quantized_matmul or a block_matmul, and how they are multiplied.
class Weights {
 public:
  explicit Weights(const Call& call) : blocks(row_major(call.input(1))) {
    if (call.op == Op::BlockMatmul || call.op == Op::GatherBlockMm) {
      const auto& settings = call.arguments<args::BlockMatmul>();
      format_ = quant::gguf_format(settings.type);
      transpose = settings.transpose, activation_bits_ = settings.activation_bits;
    } else {
      const auto& settings = call.arguments<args::QuantizedMatmul>();
      const bool is_affine = call.input(3).dtype != Dtype::UInt8;
      format_ = quant::packed_format(settings.bits, settings.group_size, is_affine);
      transpose = settings.transpose, activation_bits_ = settings.activation_bits;
      scales_ = row_major(call.input(2));
      if (is_affine) biases_ = row_major(call.input(3));
    }
  }

  // The product with the matrix that starts `offset` elements in.
  QuantizedProduct product(const Matrix& c, int64_t offset) const {
    const auto blocks_in = [&](int64_t count) {
      return count * size_of(blocks.dtype) / format_->bytes;
    };
    const auto bytes_at = [](const std::optional<Tensor>& part, int64_t offset) {
      return part ? reinterpret_cast<const uint8_t*>(part->at(offset)) : nullptr;
    };
    const Quantized w{format_,
                      blocks.size(-2),
                      blocks_in(blocks.size(-1)) * format_->values,
                      reinterpret_cast<const uint8_t*>(blocks.at(offset)),
                      bytes_at(scales_, blocks_in(offset)),
                      bytes_at(biases_, blocks_in(offset)),
                      scales_ ? scales_->dtype : Dtype::UInt8};
    return {c, w, activation_bits_};
  }

  const Tensor blocks;
  bool transpose;

 private:
  const quant::Format* format_;
  std::optional<Tensor> scales_, biases_;
  int64_t activation_bits_;
};

// Squeezes eight bytes into their low `bits` bits each, by merging neighbours three times.
uint64_t squeeze_bytes(uint64_t word, int bits) {
  word &= ((uint64_t{1} << bits) - 1) * 0x0101010101010101;
  const auto merge = [&](int codes, uint64_t lower) {
    word = (word & lower) | (word & ~lower) >> (codes * (8 - bits));
  };
  merge(1, 0x00ff00ff00ff00ff);
  merge(2, 0x0000ffff0000ffff);
  merge(4, 0x00000000ffffffff);
  return word;
}

}  // namespace

void pack_bits(const Call& call) {
  const Tensor codes = row_major(call.input(0));
  const int64_t bits = call.arguments<args::Bits>().bits;
  Tensor& words = call.output();
  words.allocate();
  const uint8_t* const from = codes.as<uint8_t>();
  uint8_t* const to = words.as<uint8_t>();
  parallel_ranges(codes.size() / 8, 8, [=](int64_t begin, int64_t end) {
    for (int64_t set = begin; set < end; ++set) {
      uint64_t word;
      std::memcpy(&word, from + 8 * set, 8);
      word = squeeze_bytes(word, bits);
      // A whole word is quicker to store, and the sets that follow write over its excess.
      if ((end - set) * bits >= 8) {
        std::memcpy(to + set * bits, &word, 8);
      } else {
        std::memcpy(to + set * bits, &word, bits);
      }
    }
  });
}

void unpack_bits(const Call& call) {
  const Tensor words = row_major(call.input(0));
  const int64_t bits = call.arguments<args::Bits>().bits;
  Tensor& codes = call.output();
  codes.allocate();
  parallel_ranges(codes.size() / 8, 4, [&](int64_t begin, int64_t end) {
    loops().quantized.unpack(codes.as<uint8_t>() + 8 * begin, words.as<uint8_t>() + begin * bits,
                             8 * (end - begin), bits);
  });
}

void expand_blocks(const Call& call) {
  const Tensor blocks = row_major(call.input(0));
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 0) return;
  const int64_t columns = result.size(-1), rows = result.size() / columns;
  const Quantized w{quant::gguf_format(call.arguments<args::Blocks>().type), rows, columns,
                    blocks.as<uint8_t>()};
  const Matrix all = Matrix::dense(result.as<float>(), rows, columns);
  constexpr int64_t kBand = QuantizedLoops::kBand;
  parallel_ranges(ceil_div(rows, kBand), kBand * columns, [&](int64_t begin, int64_t end) {
    InterruptPacer pacer;
    for (int64_t row = begin * kBand; row < end * kBand; row += kBand) {
      pacer.advance(kBand * columns);
      loops().quantized.expand(all.row_block(row, kBand), w, row, 0);
    }
  });
}

void quantized_matmul(const Call& call) {
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 0) return;
  if (call.input(0).size(-1) == 0)
    return void(std::memset(result.data, 0, result.size() * size_of(result.dtype)));
  const Weights weights(call);
  for_each_product(result, call.input(0), weights.blocks,
                   [&](const Matrix& c, const Matrix& x, int64_t offset) {
                     const QuantizedProduct product = weights.product(c, offset);
                     if (!weights.transpose) return multiply_expanding(c, x, product.w);
                     multiply_transposed({&product, 1}, x);
                   });
}

void block_matmul(const Call& call) { quantized_matmul(call); }

void gather_qmm(const Call& call) {
  if (try_products_together({&call, 1})) return;
  const Weights weights(call);
  multiply_by_groups(call, weights.blocks.size(0),
                     [&](const Matrix& c, const Matrix& x, int64_t i) {
                       multiply_expanding(c, x, weights.product(c, 0).w.in_stack(i));
                     });
}

void gather_block_mm(const Call& call) { gather_qmm(call); }

bool try_products_together(std::span<const Call> calls) {
  const bool is_gathered = calls[0].op == Op::GatherQmm || calls[0].op == Op::GatherBlockMm;
  std::optional<Weights> weights[Backend::kMostTogether];
  for (size_t i = 0; i < calls.size(); ++i) {
    const Tensor& blocks = calls[i].input(1);
    if (blocks.size() == 0 || calls[i].output().size() == 0) return false;
    if (is_gathered ? blocks.size(0) != calls[0].input(1).size(0) : blocks.rank() != 2)
      return false;
    if (!weights[i].emplace(calls[i]).transpose) return false;
  }
  const Tensor x = row_major(calls[0].input(0));
  QuantizedProduct products[Backend::kMostTogether];
  for (size_t i = 0; i < calls.size(); ++i) {
    calls[i].output().allocate();
    products[i] = weights[i]->product(as_rows(calls[i].output()), 0);
  }
  if (is_gathered) {
    const Routes routes(calls[0], calls[0].input(1).size(0), Activations::kMostInTiles);
    multiply_gathered({products, calls.size()}, as_rows(x), routes);
  } else {
    multiply_transposed({products, calls.size()}, as_rows(x));
  }
  return true;
}

}  // namespace lazulite::cpu
