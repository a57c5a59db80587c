#pragma once

#include "fields.h"

// GGUF's K types. A group's scale is a small integer, its step, times a float16 of the block.
namespace lazulite {
namespace quant {

// 16 bytes of steps for scales and minima, 64 of codes, and the two float16.
struct Q2_K {
  LAZULITE_BLOCK(10, 256, 84, 16);
  enum : int { kLargest = 3, kOffset = 0, kPlanes = 1, kHasBias = true };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return layered(block, 16, 32, 2, quad);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    return block.real(item_at(block, 0, 4, 2 * group)) * half_at(block, 80);
  }
  template <typename Block>
  LAZULITE_DECODER auto bias(Block block, int group) {
    return block.real(item_at(block, 0, 4, 2 * group + 1)) * -half_at(block, 82);
  }
};

// 32 bytes of high bits, 64 of low ones, the steps' low and high bits, and the float16.
struct Q3_K {
  LAZULITE_BLOCK(11, 256, 110, 16);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 7, kOffset = 4, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return layered(block, 32, 32, 2, quad) | layered(block, 0, 32, 1, quad, 2);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    const auto steps =
        layered(block, 96, 8, 4, group / 4) | layered(block, 104, 4, 2, group / 4, 4);
    return block.real((steps >> group % 4 * 8 & 255) - 32) * half_at(block, 108);
  }
};

// Two float16, and three words with steps of six bits. The first has four for scales, and the
// second four for minima. The other eight have their low bits in the third, and their high bits
// in what the first two leave free. The last 128 bytes hold nibbles. With five bits, 32 bytes of
// the highest ones come before them.
template <int Type, int Bytes, int Bits>
struct SixBitSteps {
  LAZULITE_BLOCK(Type, 256, Bytes, 32);
  enum : int { kLargest = (1 << Bits) - 1, kOffset = 0, kPlanes = 1, kHasBias = true };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    const auto low = layered(block, Bytes - 128, 32, 4, quad);
    return Bits == 4 ? low : low | layered(block, 16, 32, 1, quad, 4);
  }
  template <typename Block>
  LAZULITE_DECODER auto step(Block block, int group, int is_minimum) {
    const auto own = word_at(block, 4 + 4 * is_minimum);
    const auto split = layered(block, 12, 4, 4, is_minimum) | of_each_byte(own, 6, 2, 4);
    return block.real((group < 4 ? own : split) >> group % 4 * 8 & 63);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    return step(block, group, 0) * half_at(block, 0);
  }
  template <typename Block>
  LAZULITE_DECODER auto bias(Block block, int group) {
    return step(block, group, 1) * -half_at(block, 2);
  }
};

using Q4_K = SixBitSteps<12, 144, 4>;
using Q5_K = SixBitSteps<13, 176, 5>;

// 128 bytes of low bits, 64 of high ones, 16 signed steps, and the float16.
struct Q6_K {
  LAZULITE_BLOCK(14, 256, 210, 16);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 63, kOffset = 32, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return layered(block, 0, 64, 4, quad) | layered(block, 128, 32, 2, quad, 4);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    return block.real((item_at(block, 192, 8, group) ^ 128) - 128) * half_at(block, 208);
  }
};

}  // namespace quant
}  // namespace lazulite
