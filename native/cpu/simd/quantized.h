#pragma once

#include "cpu/quantized_loops.h"
#include "cpu/simd/vector.h"

// The quantized kernels give each row of the weights a lane, and never add across lanes.
namespace lazulite::cpu::LAZULITE_ISA {

using Word = Vector<uint32_t>;
using Real = Vector<float>;

inline constexpr int kWords = kLanes<uint32_t>;
inline constexpr int kLine = 64;

// Weights for a tile, decoded once for all the rows of activations, in the first-level cache.
struct Panel {
  static constexpr int kBands = 2, kWidth = kBands * kWords, kTerms = 128;

  // At first quads of codes, and then what a tile multiplies.
  Word terms[kTerms][kBands];
  Real scales[kTerms / 4][kBands], biases[kTerms / 4][kBands];
};

// The members of QuantizedLoops.
void expand(const Matrix& out, const Quantized& w, int64_t first_row, int64_t first_column);
int64_t prepared_words(const Quantized& w, int64_t bits);
void prepare(const Activations& target, int64_t row, const float* x, const Quantized& w);
void interleave(const Activations& target, const int32_t* const* rows, const Quantized& w);
void dot_rows(const Matrix& c, const Activations& x, const Quantized& w, int64_t first_row);
void multiply_tiles(const Matrix& c, const Activations& x, const Quantized& w, int64_t first_row);
#ifdef LAZULITE_FOLDS_LANES
extern const StreamLoops kStreamLoops;
inline constexpr const StreamLoops* kStreamsIfAny = &kStreamLoops;
#else
inline constexpr const StreamLoops* kStreamsIfAny = nullptr;
#endif

}  // namespace lazulite::cpu::LAZULITE_ISA
