#pragma once

// The weight formats' decoders, which the CPU compiles too, over one block for each thread.
// native/quant/fields.h describes them.
#define LAZULITE_TABLE constant
#define LAZULITE_DECODER static inline

#include "conversions.h"

// These need Metal's names for the integers.
#include "affine.h"
#include "iq_blocks.h"
#include "k_blocks.h"

// The widest integer to which every block of this many bytes is aligned.
template <int Remainder>
struct Alignment {
  typedef uchar Unit;
};
template <>
struct Alignment<2> {
  typedef ushort Unit;
};
template <>
struct Alignment<0> {
  typedef uint Unit;
};

template <typename Unit>
struct WeightBlock {
  typedef float Real;

  device const Unit* units;
  float scale, bias;

  // Reads only the units that hold these bits, since a buffer may end where the block does.
  uint bits(uint first, uint count) const {
    const uint width = 8 * sizeof(Unit), start = first / width, shift = first % width;
    uint word = uint(units[start]) >> shift;
    for (uint i = 1; i <= 32 / width; ++i) {
      if (i * width < shift + count) word |= uint(units[start + i]) << (i * width - shift);
    }
    return word & ~0u >> (32 - count);
  }
  static float real(uint word) { return float(int(word)); }
  static float from_half(uint word) { return float(as_type<half>(ushort(word))); }
  static float with_bits(uint word) { return as_type<float>(word); }
  static uint look_up(constant uint8_t* table, uint places) {
    uint word = 0;
    for (uint shift = 0; shift < 32; shift += 8) word |= uint(table[places >> shift & 15]) << shift;
    return word;
  }
  static uint look_up_two(constant uint16_t* grid, uint places) {
    return uint(grid[places & 0xffff]) | uint(grid[places >> 16]) << 16;
  }
  float stored_scale() const { return scale; }
  float stored_bias() const { return bias; }
};

template <typename Format, typename Scale>
inline float factor_of(Scale factor) {
  return widen(factor);
}

// A byte is an E4M3 number for nvfp4, which has groups of 16, and otherwise an E8M0 number.
template <typename Format>
inline float factor_of(uchar factor) {
  const uint code = factor;
  if (Format::kGroup == 16) return lazulite::quant::e4m3(WeightBlock<uint>{}, code);
  // The first code is a subnormal number, and the last is NaN where float has infinity.
  return as_type<float>(code << 23 | (code == 0 || code == 255 ? 1u << 22 : 0u));
}

// Row-major weights. GGUF's blocks hold their scales, and leave those two arrays unread.
template <typename Format, typename Scale>
struct Weights {
  device const uchar* blocks;
  device const Scale* scales;
  device const Scale* biases;
};

// What a thread decodes at a time: neighbouring weights of one group, in their order.
struct Run {
  float levels[kRunLength], scale, bias;
};

// `first` counts weights, and is a multiple of kRunLength.
template <typename Format, typename Scale>
inline Run run_at(Weights<Format, Scale> weights, uint64_t first) {
  typedef typename Alignment<Format::kBytes % 4>::Unit Unit;
  const uint64_t index = first / Format::kValues;
  const int start = int(first % Format::kValues / kRunLength) * kRunLength;
  WeightBlock<Unit> block = {
      reinterpret_cast<device const Unit*>(weights.blocks + index * Format::kBytes), 0.0f, 0.0f};
  if (Format::kType < 0) {
    block.scale = factor_of<Format>(weights.scales[index]);
    if (Format::kHasBias != 0) block.bias = factor_of<Format>(weights.biases[index]);
  }

  Run run;
  run.scale = Format::scale(block, start / Format::kGroup);
  run.bias = Format::bias(block, start / Format::kGroup);
  for (int i = 0; i < kRunLength / 4; ++i) {
    const uint codes = Format::codes(block, start / 4 + i);
    for (int place = 0; place < 4; ++place) {
      const uint code = codes >> 8 * place & 255;
      run.levels[lazulite::quant::position(Format::kPlanes, i, place)] =
          Format::kIsMinifloat != 0 ? lazulite::quant::e4m3(block, code)
                                    : float(int(code) - Format::kOffset);
    }
  }
  return run;
}

// With the CPU's bits, so the bias is not fused, and is left out where it could turn -0 into 0.
template <typename Format>
inline float weight_in(thread const Run& run, int place) {
  const float scaled = run.levels[place] * run.scale;
  return Format::kHasBias != 0 ? scaled + run.bias : scaled;
}
