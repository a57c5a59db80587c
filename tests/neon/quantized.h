#pragma once

#include "check.h"
#include "cpu/quantized_loops.h"

namespace lazulite::cpu::check {

// The heights of a strip of activations: for few rows, and for each tile.
inline constexpr int64_t kHeights[] = {1, Activations::kLowTile, Activations::kHighTile};

// Activations are rounded to whole multiples of their block's peak over this.
constexpr int64_t activation_levels(const quant::Format& format, int64_t bits) {
  return bits == 8 && !format.has_byte_codes() ? 127 : 32767;
}

// x times the transpose of `w`. Each set prepares the activations in a layout of its own.
Run product(const Values& x, const Quantized& w, int64_t bits, int64_t height);

}  // namespace lazulite::cpu::check
