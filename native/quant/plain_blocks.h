#pragma once

#include "fields.h"

// GGUF's types with one scale for a block. Most start with it, as a float16.
namespace lazulite {
namespace quant {

#define LAZULITE_ONE_SCALE(type, values, bytes, scale_at) \
  template <typename Block>                               \
  LAZULITE_DECODER auto scale(Block block, int) {         \
    return half_at(block, scale_at);                      \
  }                                                       \
  LAZULITE_BLOCK(type, values, bytes, values)

// The last 16 bytes hold nibbles. With five bits, a word of the highest ones comes before them.
template <int Type, int Bytes, int Bits, bool HasBias>
struct Nibbles {
  LAZULITE_ONE_SCALE(Type, 32, Bytes, 0);
  enum : int { kLargest = (1 << Bits) - 1, kHasBias = HasBias };
  enum : int { kOffset = HasBias ? 0 : 1 << (Bits - 1), kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    const auto low = layered(block, Bytes - 16, 16, 4, quad);
    return Bits == 4 ? low : low | spread_bits(item_at(block, Bytes - 20, 4, quad), 4);
  }
  template <typename Block>
  LAZULITE_DECODER auto bias(Block block, int) {
    return half_at(block, 2);
  }
};

using Q4_0 = Nibbles<2, 18, 4, false>;
using Q4_1 = Nibbles<3, 20, 4, true>;
using Q5_0 = Nibbles<6, 22, 5, false>;
using Q5_1 = Nibbles<7, 24, 5, true>;

struct Q8_0 {
  LAZULITE_ONE_SCALE(8, 32, 34, 0);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 255, kOffset = 128, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return word_at(block, 2 + 4 * quad) ^ 0x80808080u;
  }
};

// A bit chooses between -1 and 1.
struct Q1_0 {
  LAZULITE_ONE_SCALE(41, 128, 18, 0);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 2, kOffset = 1, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return spread_bits(item_at(block, 2, 4, quad), 1);
  }
};

struct Q2_0 {
  LAZULITE_ONE_SCALE(42, 64, 18, 0);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 3, kOffset = 1, kPlanes = 4 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return layered(block, 2, 4, 2, quad);
  }
};

// A byte is a fraction of 256 whose first five digits in base 3 are codes. Runs of 32, 16 and 4
// bytes give their first digits, then their second ones, and so on. The last run has four.
struct TQ1_0 {
  LAZULITE_ONE_SCALE(34, 256, 54, 52);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 2, kOffset = 1, kPlanes = 1 };

  template <typename Word>
  LAZULITE_DECODER Word digits(Word word, int place) {
    const uint32_t shift = place < 4 ? 0x1b090301u >> 8 * place & 255 : 81, even = 0x00ff00ffu;
    const Word low = (word & even) * shift & even, high = (word >> 8 & even) * shift & even;
    return (low * 3 >> 8 & even) | (high * 3 & ~even);
  }
  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    if (quad < 40) return digits(word_at(block, quad % 8 * 4), quad / 8);
    if (quad < 60) return digits(word_at(block, 32 + quad % 4 * 4), (quad - 40) / 4);
    return digits(word_at(block, 48), quad - 60);
  }
};

struct TQ2_0 {
  LAZULITE_ONE_SCALE(35, 256, 66, 64);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 3, kOffset = 1, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return layered(block, 0, 32, 2, quad);
  }
};

// An E8M0 scale, and E2M1 nibbles.
struct MXFP4 {
  LAZULITE_BLOCK(39, 32, 17, 32);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 24, kOffset = 12, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return block.look_up(kE2M1Levels, layered(block, 1, 16, 4, quad));
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int) {
    return half_power_of_two(block, item_at(block, 0, 8, 0));
  }
};

// Four groups like it, with E4M3 scales that have no sign and take the code of NaN for zero.
struct NVFP4 {
  LAZULITE_BLOCK(40, 64, 36, 16);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 24, kOffset = 12, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return block.look_up(kE2M1Levels, layered(block, 4, 8, 4, quad));
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int group) {
    const auto bits = item_at(block, 0, 8, group);
    return bits == 127 ? typename Block::Real{} : e4m3_size(block, bits & 127) * 0.5f;
  }
};

}  // namespace quant
}  // namespace lazulite
