#include "cpu/simd/quantized_bands.h"

namespace lazulite::cpu::LAZULITE_ISA {
namespace {

// Reads and writes whole parts of 16 bytes.
[[gnu::noinline]] void transpose_words(Word* out, const uint8_t* from, int64_t stride,
                                       int64_t bytes) {
  const uint8_t* const end = from + bytes;
#ifndef PARTS_ONLY
  // With four parts to a vector, whole vectors take fewer steps.
  for (; kParts == 4 && end - from > kVectorBytes - 16; from += kVectorBytes, out += kWords) {
    Real square[kWords];
    const uint8_t* row = from;
    LAZULITE_UNROLL
    for (int i = 0; i < kWords; ++i, row += stride) {
      square[i] = as_lanes<float>(load_once(row));
      // Otherwise GCC keeps an address for each row, and runs out of registers.
      asm("" : "+r"(row));
    }
    transpose(square);
    LAZULITE_UNROLL
    for (int i = 0; i < kWords; ++i) out[i] = as_lanes<uint32_t>(square[i]);
  }
#endif
  for (; from < end; from += 16, out += 4) {
    Real rows[4];
    LAZULITE_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = load_parts(from + i * stride, 4 * stride);
    transpose_within_parts(rows);
    LAZULITE_UNROLL
    for (int i = 0; i < 4; ++i) out[i] = as_lanes<uint32_t>(rows[i]);
  }
}

// One of the arrays of a matrix, from the first row of a band on.
struct Band {
  const uint8_t *first, *end;
  int64_t stride;

  Band(const uint8_t* all, int64_t rows, int64_t stride, int64_t first_row)
      : first(all + std::min(first_row, rows) * stride), end(all + rows * stride), stride(stride) {}

  void transpose(Word* out, int64_t start, int64_t bytes) const {
    if ((kWords - 1) * stride + start + round_up(bytes, 16) > end - first) [[unlikely]]
      return transpose_near_end(out, start, bytes);
    transpose_words(out, first + start, stride, bytes);
  }

  [[gnu::noinline]] void transpose_near_end(Word* out, int64_t start, int64_t bytes) const {
    alignas(64) uint8_t copy[kWords][Stretch::kMostBytes];
    for (int64_t i = 0; i < kWords; ++i) {
      const int64_t present = i * stride < end - first ? bytes : 0;
      if (present) std::memcpy(copy[i], first + i * stride + start, present);
      std::memset(copy[i] + present, 0, round_up(bytes, 16) - present);
    }
    transpose_words(out, copy[0], sizeof copy[0], bytes);
  }
};

Real e8m0(Word code) {
  // The first code is a subnormal number, and the last is NaN where float has infinity.
  return Block::with_bits(code << 23 | (as_lanes<uint32_t>((code == 0) | (code == 255)) & 1 << 22));
}

// Writes the numbers of whole words.
template <int Bits, typename Convert>
void convert_each(Real* out, const Word* words, int64_t count, Convert convert) {
  for (int64_t i = 0; i < count; i += 32 / Bits, ++words) {
    const Word word = *words;
    LAZULITE_UNROLL
    for (int j = 0; j < 32 / Bits; ++j) out[i + j] = convert(word >> j * Bits);
  }
}

void read_factors(Real* out, const uint8_t* all, const Quantized& w, int64_t first_row,
                  int64_t first, int64_t count) {
  const int64_t size = size_of(w.scale_dtype);
  Word words[Stretch::kMostStoredScales + kWords];
  Band(all, w.rows, w.scale_bytes(), first_row).transpose(words, first * size, count * size);
  if (w.scale_dtype == Dtype::BFloat16) {
    convert_each<16>(out, words, count, [](Word word) { return Block::with_bits(word << 16); });
  } else if (w.scale_dtype == Dtype::Float16) {
    convert_each<16>(out, words, count, [](Word word) { return Block::from_half(word); });
  } else if (w.scale_dtype == Dtype::Float32) {
    std::memcpy(out, words, count * sizeof *out);
  } else if (w.format->values == 16) {
    convert_each<8>(out, words, count, [](Word word) { return quant::e4m3(Block{nullptr}, word); });
  } else {
    convert_each<8>(out, words, count, [](Word word) { return e8m0(word & 255); });
  }
}

}  // namespace

void Stretch::fill(const Quantized& w, int64_t first_row, int64_t first_block, int64_t blocks) {
  const int bytes = w.format->bytes;
  const Band band(w.blocks, w.rows, w.block_bytes(), first_row);
  blocks_ = blocks;
  if (aligns_blocks(w.format->values, bytes)) {
    for (int64_t i = 0; i < blocks; ++i)
      band.transpose(words_ + i * ceil_div(bytes, 4), (first_block + i) * bytes, bytes);
  } else {
    band.transpose(words_, first_block * bytes, blocks * bytes);
  }
  if (w.scales) read_factors(scales_, w.scales, w, first_row, first_block, blocks);
  if (w.biases) read_factors(biases_, w.biases, w, first_row, first_block, blocks);
}

}  // namespace lazulite::cpu::LAZULITE_ISA
