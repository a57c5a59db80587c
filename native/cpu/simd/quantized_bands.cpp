#include "cpu/simd/quantized_bands.h"

namespace lazulite::cpu::LAZULITE_ISA {
namespace {

// Reads and writes whole parts of 16 bytes.
template <bool Prefetches>
[[gnu::noinline]] void transpose_words(Word* out, const uint8_t* from, int64_t stride,
                                       int64_t bytes, Lookahead* shared) {
  Lookahead lookahead = Prefetches ? *shared : Lookahead{};
  // With four parts to a vector, whole vectors take fewer instructions.
  for (; kParts == 4 && bytes > kVectorBytes - 16; bytes -= kVectorBytes) {
    Real square[kWords];
    const uint8_t* row = from;
    LAZULITE_UNROLL
    for (int i = 0; i < kWords; ++i, row += stride) {
      square[i] = as_lanes<float>(load_once(row));
      if (Prefetches && i % 8 == 0) lookahead.step();
      // Otherwise GCC keeps an address for each row, and runs out of registers.
      asm("" : "+r"(row));
    }
    transpose(square);
    LAZULITE_UNROLL
    for (int i = 0; i < kWords; ++i) *out++ = as_lanes<uint32_t>(square[i]);
    from += kVectorBytes;
  }
  for (int part = 0; bytes > 0; ++part, bytes -= 16, from += 16) {
    Real rows[4];
    LAZULITE_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = load_parts(from + i * stride, 4 * stride);
    if (Prefetches && part % (8 / kParts) == 0) lookahead.step();
    transpose_within_parts(rows);
    LAZULITE_UNROLL
    for (int i = 0; i < 4; ++i) *out++ = as_lanes<uint32_t>(rows[i]);
  }
  if (Prefetches) shared->next = lookahead.next;
}

[[gnu::noinline]] void transpose_near_end(Word* out, const Rows& rows, int64_t first_row,
                                          int64_t start, int64_t bytes) {
  alignas(64) uint8_t copy[kWords][Stretch::kMostBytes];
  for (int64_t i = 0; i < kWords; ++i) {
    const int64_t present = first_row + i < rows.count ? bytes : 0;
    if (present) std::memcpy(copy[i], rows.data + (first_row + i) * rows.stride + start, present);
    std::memset(copy[i] + present, 0, round_up(bytes, 16) - present);
  }
  transpose_words<false>(out, copy[0], sizeof copy[0], bytes, nullptr);
}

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

}  // namespace

void Rows::transpose(Word* out, int64_t first_row, int64_t start, int64_t bytes,
                     Lookahead* ahead) const {
  const int64_t first = first_row * stride + start;
  if (first + (kWords - 1) * stride + round_up(bytes, 16) > count * stride) [[unlikely]]
    return transpose_near_end(out, *this, first_row, start, bytes);
  if (ahead) return transpose_words<true>(out, data + first, stride, bytes, ahead);
  transpose_words<false>(out, data + first, stride, bytes, nullptr);
}

void Stretch::read_factors(Real* out, const Rows& stored, int64_t first_row,
                           int64_t first_block) const {
  const int64_t size = size_of(scale_dtype_);
  Word words[kMostStoredScales + kWords];
  stored.transpose(words, first_row, first_block * size, blocks_ * size, nullptr);
  if (scale_dtype_ == Dtype::BFloat16) {
    convert_each<16>(out, words, blocks_, [](Word word) { return Block::with_bits(word << 16); });
  } else if (scale_dtype_ == Dtype::Float16) {
    convert_each<16>(out, words, blocks_, [](Word word) { return Block::from_half(word); });
  } else if (scale_dtype_ == Dtype::Float32) {
    std::memcpy(out, words, blocks_ * sizeof *out);
  } else if (format.values == 16) {
    convert_each<8>(out, words, blocks_,
                    [](Word word) { return quant::e4m3(Block{nullptr}, word); });
  } else {
    convert_each<8>(out, words, blocks_, [](Word word) { return e8m0(word & 255); });
  }
}

void Stretch::fill(int64_t first_row, int64_t first_block, int64_t blocks, Lookahead& lookahead) {
  const int64_t bytes = format.bytes;
  blocks_ = blocks;
  if (stored_scales_.data) read_factors(scales_, stored_scales_, first_row, first_block);
  if (stored_biases_.data) read_factors(biases_, stored_biases_, first_row, first_block);
  if (!aligns_blocks(format.values, format.bytes))
    return stored_blocks_.transpose(words_, first_row, first_block * bytes, blocks * bytes,
                                    &lookahead);
  for (int64_t i = 0; i < blocks; ++i) {
    stored_blocks_.transpose(words_ + i * ceil_div(bytes, 4), first_row, (first_block + i) * bytes,
                             bytes, &lookahead);
  }
}

Lookahead Stretch::look_ahead(int64_t first_row, int64_t rows, int64_t first_block,
                              int64_t blocks) const {
  for (const Rows* factors : {&stored_scales_, &stored_biases_}) {
    if (!factors->data) break;
    const int64_t size = rows * size_of(scale_dtype_);
    const uint8_t* const first = factors->data + first_row * factors->stride + first_block * size;
    for (int64_t at = 0; at < blocks * size; at += kLine) __builtin_prefetch(first + at);
  }
  const int64_t share = rows / Lookahead::kStreams, stride = stored_blocks_.stride;
  return {stored_blocks_.data + first_row * stride + first_block * format.bytes * share,
          stride * share};
}

}  // namespace lazulite::cpu::LAZULITE_ISA
