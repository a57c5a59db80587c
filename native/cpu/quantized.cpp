#include "cpu/quantized.h"

#include <cstring>

#include "cpu/batches.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace lazulite::cpu {
namespace {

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

void quantized_matmul(const Call& call) {
  const auto [transpose, group_size, bits] = call.arguments<args::QuantizedMatmul>();
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 0) return;
  const Tensor words = row_major(call.input(1));
  const Tensor scales = row_major(call.input(2)), biases = row_major(call.input(3));
  const int64_t rows = words.size(-2), columns = scales.size(-1) * group_size;

  for_each_product(result, call.input(0), words,
                   [&](const Matrix& c, const Matrix& x, int64_t offset) {
                     const int64_t first_group = offset * 32 / bits / group_size;
                     const Quantized w{reinterpret_cast<const uint8_t*>(words.at(offset)),
                                       scales.at(first_group),
                                       biases.at(first_group),
                                       scales.dtype,
                                       rows,
                                       columns,
                                       group_size,
                                       bits};
                     transpose&& columns > 0 ? multiply_transposed(c, x, w) : multiply(c, x, w);
                   });
}

}  // namespace lazulite::cpu
