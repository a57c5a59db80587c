#pragma once

// What the weight formats are written with. The GPU compiles this folder too, so it is C++14 with
// no library and no derived classes. Each side first defines LAZULITE_TABLE and LAZULITE_DECODER,
// the qualifiers of its constant arrays and of its functions.
//
// A format says how a block of `kValues` weights in `kBytes` bytes becomes small integers and
// scales: a weight is (code - kOffset) * scale + bias, with a scale and a bias for each group.
//
//   codes(block, quad)   Four codes from 0 to kLargest, a byte each.
//   scale(block, group)
//   bias(block, group)
//
// Each run of 4 * kPlanes weights is dealt out to that many quads in turn. With kIsMinifloat, the
// codes are E4M3 numbers and not integers.
//
// A `Block` computes in its `Word` and `Real`: 32-bit numbers on the GPU, and on the CPU vectors of
// them with a lane for each of several rows. It has:
//
//   bits(first, count)     At most 32 of the block's bits, counted from the lowest of byte 0.
//   real(word)             A signed integer as a float.
//   from_half(word)        The float16 in the low bits.
//   with_bits(word)        The float32 that has these bits.
//   look_up(table, word)   For each byte, which is below 16, that entry of a table of bytes.
//   look_up_two(grid, word)  For each half, that entry of a table of 16-bit numbers.
//   stored_scale(), stored_bias()  For the formats that keep those in arrays of their own.

// `type` is GGUF's number for the format. Those of `mx.quantize` have -1.
#define LAZULITE_BLOCK(type, values, bytes, group) \
  enum : int {                                     \
    kType = type,                                  \
    kValues = values,                              \
    kBytes = bytes,                                \
    kGroup = group,                                \
    kIsMinifloat = false                           \
  }

#define LAZULITE_NO_BIAS                   \
  template <typename Block>                \
  LAZULITE_DECODER auto bias(Block, int) { \
    return typename Block::Real{};         \
  }                                        \
  enum : int { kHasBias = false }

namespace lazulite {
namespace quant {

// Which weight of a block is in byte `place` of this quad.
constexpr int position(int planes, int quad, int place) {
  return quad / planes * 4 * planes + place * planes + quad % planes;
}

template <typename Block>
LAZULITE_DECODER auto word_at(Block block, int byte) {
  return block.bits(8 * byte, 32);
}

template <typename Block>
LAZULITE_DECODER auto half_at(Block block, int byte) {
  return block.from_half(block.bits(8 * byte, 16));
}

// Item `index` of those of `width` bits that start at `byte`.
template <typename Block>
LAZULITE_DECODER auto item_at(Block block, int byte, int width, int index) {
  return block.bits(8 * byte + width * index, width);
}

// Of each byte, `width` bits from bit `from` on, moved to bit `to`.
template <typename Word>
LAZULITE_DECODER Word of_each_byte(Word word, int from, int width, int to = 0) {
  const Word moved = from >= to ? word >> (from - to) : word << (to - from);
  return moved & (((1u << width) - 1) << to) * 0x01010101u;
}

// Gives each of the four fields of `width` bits in `word` its own byte.
template <typename Word>
LAZULITE_DECODER Word spread_fields(Word word, int width) {
  const uint32_t one = ((1u << width) - 1) * 0x00010001u, two = (1u << 2 * width) - 1;
  const Word halves = (word & two) | (word << (16 - 2 * width) & ~0xffffu);
  return (halves & one) | (halves << (8 - width) & one << 8);
}

// Moves each of four bits to bit `to`, at most 7, of its own byte. No two of the copies overlap.
template <typename Word>
LAZULITE_DECODER Word spread_bits(Word nibble, int to) {
  return nibble * (0x00204081u << to) & 0x01010101u << to;
}

// The quads of `run` bytes at `byte` hold the lowest fields of `width` bits, and then the next
// ones up. More such runs follow.
template <typename Block>
LAZULITE_DECODER auto layered(Block block, int byte, int run, int width, int quad, int to = 0) {
  const int words = run / 4, layers = 8 / width, layer = quad / words;
  const int word = layer / layers * words + quad % words;
  return of_each_byte(word_at(block, byte + 4 * word), layer % layers * width, width, to);
}

// E2M1 numbers, in halves, plus 12.
LAZULITE_TABLE uint8_t kE2M1Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                          12, 11, 10, 9,  8,  6,  4,  0};

// The size of an E4M3 number with these seven bits. Taken for normal, a subnormal one lies half as
// far below the least normal number as it should.
template <typename Block, typename Word>
LAZULITE_DECODER auto e4m3_size(Block block, Word bits) {
  const auto normal = block.with_bits((bits << 20) + (120u << 23));
  const auto subnormal = normal + normal - 0.015625f;
  return subnormal < normal ? subnormal : normal;
}

// The E4M3 number in the low byte.
template <typename Block, typename Word>
LAZULITE_DECODER auto e4m3(Block block, Word word) {
  const auto unit = block.with_bits((word << 24 & 0x80000000u) | 0x3f800000u);
  const auto nan = block.with_bits(word | 0x7fc00000u);
  return (word & 127) == 127 ? nan : e4m3_size(block, word & 127) * unit;
}

// 2^(exponent - 128), in two factors since it may be subnormal.
template <typename Block, typename Word>
LAZULITE_DECODER auto half_power_of_two(Block block, Word exponent) {
  const Word part = exponent >> 1;
  return block.with_bits((part + 63) << 23) * block.with_bits((exponent - part + 63) << 23);
}

}  // namespace quant
}  // namespace lazulite
