#pragma once

#include "fields.h"

// The formats of `mx.quantize`. A block is one group's codes, packed from the lowest bit up.
namespace lazulite {
namespace quant {

template <int Bits, int Group>
struct Affine {
  LAZULITE_BLOCK(-1, Group, Group / 8 * Bits, Group);
  enum : int { kLargest = (1 << Bits) - 1, kOffset = 0, kPlanes = 8 % Bits ? 1 : 8 / Bits };
  enum : int { kHasBias = true };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    if (8 % Bits) return spread_fields(item_at(block, 0, 4 * Bits, quad), Bits);
    return layered(block, 0, 4, Bits, quad);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int) {
    return block.stored_scale();
  }
  template <typename Block>
  LAZULITE_DECODER auto bias(Block block, int) {
    return block.stored_bias();
  }
};

// mxfp4, and in groups of 16 nvfp4.
template <int Group>
struct Float4 {
  LAZULITE_BLOCK(-1, Group, Group / 2, Group);
  LAZULITE_NO_BIAS;
  enum : int { kLargest = 24, kOffset = 12, kPlanes = 2 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return block.look_up(kE2M1Levels, layered(block, 0, 4, 4, quad));
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int) {
    return block.stored_scale() * 0.5f;
  }
};

// mxfp8, and in groups of 128 the FP8 of DeepSeek and Qwen, whose scales are floats.
template <int Group>
struct Float8 {
  LAZULITE_NO_BIAS;
  enum : int { kType = -1, kValues = Group, kBytes = Group, kGroup = Group, kIsMinifloat = true };
  enum : int { kLargest = 255, kOffset = 0, kPlanes = 1 };

  template <typename Block>
  LAZULITE_DECODER auto codes(Block block, int quad) {
    return word_at(block, 4 * quad);
  }
  template <typename Block>
  LAZULITE_DECODER auto scale(Block block, int) {
    return block.stored_scale();
  }
};

}  // namespace quant
}  // namespace lazulite
