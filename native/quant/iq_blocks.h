#pragma once

#include "fields.h"
#include "grids.h"
#include "plain_blocks.h"

// GGUF's IQ types. All but IQ1_M start with a float16.
namespace lazulite {
namespace quant {

// Four bits choose one of these levels, which have 128 added.
LAZULITE_TABLE uint8_t kUnevenLevels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                            129, 141, 153, 166, 181, 197, 217, 241};

struct IQ4_NL {
  LAZULITE_ONE_SCALE(20, 32, 18, 0);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 241, kOffset = 128, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return block.look_up(kUnevenLevels, layered(block, 2, 16, 4, quad));
  }
};

// The high bits of the steps, their low bits, and the codes.
struct IQ4_XS {
  LAZULITE_BLOCK(23, 256, 136, 32);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 241, kOffset = 128, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return block.look_up(kUnevenLevels, layered(block, 8, 16, 4, quad));
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    const auto step = item_at(block, 4, 4, group) | item_at(block, 2, 2, group) << 4;
    return block.real(step - 32) * half_at(block, 0);
  }
};

// In the other types, an index chooses a point of a grid: the sizes of eight or four weights. Two
// points are looked up at a time, in the halves of a word, and make up a run of kPlanes quads.

// Items `2 * pair` and the next, of `width` bits, in the halves of a word.
template <typename Block>
LAZULITE_DECODER auto two_items(Block block, int byte, int width, int pair) {
  const auto both = item_at(block, byte, 2 * width, pair);
  return (both | both << (16 - width)) & ((1u << width) - 1) * 0x00010001u;
}

// Scales are odd multiples of `unit`.
template <typename Block, typename Word, typename Real>
LAZULITE_DECODER Real odd_multiple(Block block, Word step, Real unit) {
  return block.real(step + step + 1) * unit;
}

// From a byte in each half to a nibble in each byte.
template <typename Word>
LAZULITE_DECODER Word spread_nibbles(Word halves) {
  return of_each_byte(halves | halves << 4, 0, 4);
}

// Where seven signs are stored, the eighth makes the number of minuses even.
template <typename Word>
LAZULITE_DECODER Word with_eighth_sign(Word halves) {
  const Word four = halves ^ halves << 4, two = four ^ four << 2;
  return halves | ((two ^ two << 1) & 0x00800080u);
}

// The levels of a grid with the largest added, and then those with a minus.
LAZULITE_TABLE uint8_t kIQ2Levels[16] = {51, 68, 86, 0, 0, 0, 0, 0, 35, 18, 0, 0, 0, 0, 0, 0};
LAZULITE_TABLE uint8_t kIQ3XXSLevels[16] = {66, 74, 82, 90, 98, 106, 114, 124,
                                            58, 50, 42, 34, 26, 18,  10,  0};
LAZULITE_TABLE uint8_t kIQ3SLevels[16] = {16, 18, 20, 22, 24, 26, 28, 30,
                                          14, 12, 10, 8,  6,  4,  2,  0};

template <typename Block, typename Word>
LAZULITE_DECODER Word iq2_levels(Block block, Word points, Word signs, int quad) {
  const Word minus = of_each_byte(spread_nibbles(signs), quad % 4, 1, 3);
  return block.look_up(kIQ2Levels, of_each_byte(points, quad % 4 * 2, 2) | minus);
}

// Each group has four bytes of indices, and a word with four times seven signs and its step.
struct IQ2_XXS {
  LAZULITE_BLOCK(16, 256, 66, 32);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 86, kOffset = 43, kPlanes = 4 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    const int start = 2 + quad / 8 * 8, pair = quad / 4 % 2;
    const auto points = block.look_up_two(kIQ2XXSGrid, two_items(block, start, 8, pair));
    return iq2_levels(block, points, with_eighth_sign(two_items(block, start + 4, 7, pair)), quad);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    return odd_multiple(block, item_at(block, 6 + 8 * group, 4, 7), half_at(block, 0) * 0.125f);
  }
};

// Nine bits of index and seven signs for each point, and then the steps.
struct IQ2_XS {
  LAZULITE_BLOCK(17, 256, 74, 16);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 86, kOffset = 43, kPlanes = 4 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    const auto both = word_at(block, 2 + quad / 4 * 4);
    const auto points = block.look_up_two(kIQ2XSGrid, both & 0x01ff01ffu);
    return iq2_levels(block, points, with_eighth_sign(both >> 9 & 0x007f007fu), quad);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    return odd_multiple(block, item_at(block, 66, 4, group), half_at(block, 0) * 0.125f);
  }
};

// The low bytes of the indices, the signs, two high bits for each index, and the steps.
struct IQ2_S {
  LAZULITE_BLOCK(22, 256, 82, 16);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 86, kOffset = 43, kPlanes = 4 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    const auto indices = two_items(block, 2, 8, quad / 4) | two_items(block, 66, 2, quad / 4) << 8;
    const auto points = block.look_up_two(kIQ2SGrid, indices);
    return iq2_levels(block, points, two_items(block, 34, 8, quad / 4), quad);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    return odd_multiple(block, item_at(block, 74, 4, group), half_at(block, 0) * 0.125f);
  }
};

// `signs` has a byte for these two points and one for the next two.
template <typename Word>
LAZULITE_DECODER Word iq3_places(Word points, Word signs, int quad) {
  const Word own = quad / 2 % 2 ? signs >> 16 : signs;
  // The copies of every other bit lie six bits apart, and never meet.
  const Word minus = (own >> quad % 2 & 0x55u) * 0x00208208u;
  return of_each_byte(points, quad % 2 * 4, 3) | of_each_byte(minus, 3, 1, 3);
}

// 64 indices, and for each group a word with four times seven signs and its step.
struct IQ3_XXS {
  LAZULITE_BLOCK(18, 256, 98, 32);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 124, kOffset = 62, kPlanes = 2 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    const auto points = block.look_up_two(kIQ3XXSGrid, two_items(block, 2, 8, quad / 2));
    const auto signs = with_eighth_sign(two_items(block, 66 + quad / 8 * 4, 7, quad / 4 % 2));
    return block.look_up(kIQ3XXSLevels, iq3_places(points, signs, quad));
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    return odd_multiple(block, item_at(block, 66 + 4 * group, 4, 7), half_at(block, 0) * 0.25f);
  }
};

// The low bytes of the indices, their ninth bits, the signs, and the steps.
struct IQ3_S {
  LAZULITE_BLOCK(21, 256, 110, 32);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 30, kOffset = 15, kPlanes = 2 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    const auto indices = two_items(block, 2, 8, quad / 2) | two_items(block, 66, 1, quad / 2) << 8;
    const auto points = block.look_up_two(kIQ3SGrid, indices);
    return block.look_up(kIQ3SLevels, iq3_places(points, two_items(block, 74, 8, quad / 4), quad));
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    return odd_multiple(block, item_at(block, 106, 4, group), half_at(block, 0));
  }
};

// A weight is -1, 0 or 1, plus or minus an eighth. The codes count eighths. Each half of
// `is_lowered` is 0 or 1.
template <typename Block, typename Word>
LAZULITE_DECODER Word eighths(Block block, Word indices, Word is_lowered, int quad) {
  const Word raised = (is_lowered ^ 0x00010001u) * 0x0202u;
  return of_each_byte(block.look_up_two(kIQ1Grid, indices), quad % 4 * 2, 2, 3) | raised;
}

// The low bytes of the indices, and for each group 16 bits: three more for each of its indices,
// three of step, and the eighth's sign.
struct IQ1_S {
  LAZULITE_BLOCK(19, 256, 50, 32);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 18, kOffset = 9, kPlanes = 4 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    const int rest = 34 + quad / 8 * 2;
    const auto high = two_items(block, rest, 3, quad / 4 % 2);
    const auto is_lowered = item_at(block, rest, 1, 15) * 0x00010001u;
    return eighths(block, two_items(block, 2, 8, quad / 4) | high << 8, is_lowered, quad);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    return odd_multiple(block, item_at(block, 34 + 2 * group, 3, 4), half_at(block, 0) * 0.125f);
  }
};

// The low bytes of the indices, and a nibble for each with three more bits and the eighth's sign.
// Then four times 16 bits, each with four steps and a nibble of the float16.
struct IQ1_M {
  LAZULITE_BLOCK(29, 256, 56, 16);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 18, kOffset = 9, kPlanes = 4 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    const auto rest = two_items(block, 32, 4, quad / 4);
    const auto indices = two_items(block, 0, 8, quad / 4) | (rest & 0x00070007u) << 8;
    return eighths(block, indices, rest >> 3 & 0x00010001u, quad);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    const auto low = item_at(block, 48, 4, 3) | item_at(block, 50, 4, 3) << 4;
    const auto high = item_at(block, 52, 4, 3) | item_at(block, 54, 4, 3) << 4;
    const auto unit = block.from_half(low | high << 8) * 0.125f;
    return odd_multiple(block, item_at(block, 48 + group / 4 * 2, 3, group % 4), unit);
  }
};

}  // namespace quant
}  // namespace lazulite
