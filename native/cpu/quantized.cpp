#include "cpu/quantized.h"

#include <cstring>

#include "cpu/batches.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace lazulite::cpu {
namespace {

// Up to this many rows, multiplying the codes as they lie beats packing them into panels.
constexpr int64_t kFewRows = 5;

std::atomic<int> activation_bits{16};

// The kernel reads past the end of a row, so a matrix's last rows are given to it in a copy that
// has room behind it.
class PaddedTail {
 public:
  static int64_t first_row_of(const Quantized& w) {
    return w.rows - ceil_div(QuantizedLoops::kOverrun, std::min(code_bytes(w), scale_bytes(w)));
  }

  PaddedTail(const Quantized& w, int64_t first_row)
      : rows_(w),
        storage_((w.rows - first_row) * (code_bytes(w) + 2 * scale_bytes(w)) +
                 QuantizedLoops::kOverrun) {
    rows_.rows -= first_row;
    std::byte* next = storage_.data();
    const auto keep = [&](const void* all, int64_t row_bytes) {
      std::memcpy(next, static_cast<const std::byte*>(all) + first_row * row_bytes,
                  rows_.rows * row_bytes);
      return std::exchange(next, next + rows_.rows * row_bytes);
    };
    rows_.scales = keep(w.scales, scale_bytes(w));
    rows_.biases = keep(w.biases, scale_bytes(w));
    rows_.codes = reinterpret_cast<const uint8_t*>(keep(w.codes, code_bytes(w)));
  }

  const Quantized& rows() const { return rows_; }

 private:
  static int64_t code_bytes(const Quantized& w) { return w.columns / 8 * w.bits; }
  static int64_t scale_bytes(const Quantized& w) {
    return w.columns / w.group_size * size_of(w.scale_dtype);
  }

  Quantized rows_;
  Scratch<std::byte> storage_;
};

// c = x w^T, with `c` and `x` in float32.
void multiply_few_rows(const Matrix& c, const Matrix& x, const Quantized& w) {
  const bool as_bytes = w.bits == 4 && activation_bits == 8;
  const QuantizedLoops& kernels = loops().quantized;
  const int64_t padded = Activations::padded(w.columns), groups = padded / w.group_size + 16;
  const Scratch<int16_t> values(x.rows * padded);
  const Scratch<float> statistics(x.rows * 2 * groups);
  Activations rows[kFewRows];
  for (int64_t i = 0; i < x.rows; ++i) {
    rows[i] = {&values[i * padded], &statistics[2 * i * groups], &statistics[(2 * i + 1) * groups],
               as_bytes};
    kernels.prepare(rows[i], x.row_block(i, 1).as<float>(), w);
  }

  const int64_t pieces = stream_count(w.rows, x.rows * w.columns * w.bits / 8);
  parallel_for(pieces, [&](int64_t piece) {
    const int64_t begin = w.rows * piece / pieces, end = w.rows * (piece + 1) / pieces;
    const int64_t safe = std::clamp(PaddedTail::first_row_of(w), begin, end);
    kernels.dot_rows(c.column_block(begin, safe - begin), rows, w, begin);
    if (safe == end) return;
    const PaddedTail tail(w, safe);
    kernels.dot_rows(c.column_block(safe, end - safe), rows, tail.rows(), 0);
  });
}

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

int set_quantized_activation_bits(int bits) {
  if (bits != 8 && bits != 16)
    fail("set_quantized_activation_bits", "Expected 8 or 16, not ", bits, ".");
  return activation_bits.exchange(bits);
}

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

  for_each_product(
      result, call.input(0), words, [&](const Matrix& c, const Matrix& x, int64_t offset) {
        const int64_t first_group = offset * 32 / bits / group_size;
        const Quantized w{reinterpret_cast<const uint8_t*>(words.at(offset)),
                          scales.at(first_group),
                          biases.at(first_group),
                          scales.dtype,
                          rows,
                          columns,
                          group_size,
                          bits};
        if (!transpose || columns == 0) return multiply(c, x, w);
        if (x.rows > kFewRows) return multiply_many_rows(c, x, w);
        const Tensor wide = row_major(tensor_of(x), Dtype::Float32);
        compute_wide<float>(
            c, [&](const Matrix& sums) { multiply_few_rows(sums, matrix_at(wide, 0), w); });
      });
}

}  // namespace lazulite::cpu
