#pragma once

#include "cpu/instruction_set.h"
#include "quant/formats.h"

namespace lazulite::cpu {

// A row-major matrix of blocks. The formats of `mx.quantize` keep a scale for each block apart, and
// the affine ones a bias. Scales that are bytes are E8M0, or E4M3 for nvfp4.
struct Quantized {
  const quant::Format* format;
  int64_t rows, columns;
  const uint8_t* blocks;
  const uint8_t *scales = nullptr, *biases = nullptr;
  Dtype scale_dtype = Dtype::UInt8;

  // Of one row.
  int64_t block_count() const { return columns / format->values; }
  int64_t block_bytes() const { return format->bytes_of(columns); }
  int64_t scale_bytes() const { return scales ? block_count() * size_of(scale_dtype) : 0; }
  int64_t row_bytes() const { return block_bytes() + scale_bytes() * (biases ? 2 : 1); }

  // Of a stack of such matrices, which this one starts.
  Quantized in_stack(int64_t index) const {
    Quantized later = *this;
    later.blocks += index * rows * block_bytes();
    if (scales) later.scales += index * rows * scale_bytes();
    if (biases) later.biases += index * rows * scale_bytes();
    return later;
  }
};

// Rows of activations, rounded to integers of 8 or 16 bits, in the order in which the kernels read
// them. The words of a strip of `height` rows are interleaved, and `rows` is a multiple of that.
struct Activations {
  static constexpr int64_t kLowTile = 4, kHighTile = 6, kMostInTiles = 44 * kHighTile;

  int32_t* words;
  int64_t rows, height, bits;
};

// A faster `dot_rows` for some formats. It takes rows in strips of one, and `c` holds float.
struct StreamLoops {
  // How many groups it may read past the codes, the scales and the biases of a row.
  static constexpr int64_t kOverrun = 16;
  static constexpr int64_t scratch_size(int64_t groups) { return 16 * (groups + 4); }
  static constexpr bool takes(const quant::Format& format) {
    return !format.is_gguf() && format.has_bias && (format.largest == 15 || format.largest == 255);
  }

  int64_t (*prepared_words)(const Quantized& w, int64_t bits);
  void (*prepare)(const Activations& target, int64_t row, const float* x, const Quantized& w);
  void (*dot_rows)(const Matrix& c, const Activations& x, const Quantized& w, int64_t first_row,
                   int32_t* scratch);
};

struct QuantizedLoops {
  // The kernels take the weights in bands of rows, which are at most this high.
  static constexpr int64_t kBand = 16;
  // `tile_rows` is the faster of the two heights.
  int64_t panel_width, tile_rows;

  // From codes of `bits` bits to bytes. The count is a multiple of eight.
  void (*unpack)(uint8_t* codes, const uint8_t* packed, int64_t count, int64_t bits);
  // Fills `out`, which holds float, with whole blocks of `w`.
  void (*expand)(const Matrix& out, const Quantized& w, int64_t first_row, int64_t first_column);

  // How many words a row of activations takes.
  int64_t (*prepared_words)(const Quantized& w, int64_t bits);
  void (*prepare)(const Activations& target, int64_t row, const float* x, const Quantized& w);
  // Makes strips as high as a tile out of rows that were prepared in strips of one.
  void (*interleave)(const Activations& target, const int32_t* const* rows, const Quantized& w);

  // c[i, j] is x[i] times row `first_row + j` of `w`, and `c` may have any floating dtype. The
  // first takes a few rows in strips of one, and the second strips as high as a tile.
  static constexpr int64_t kFewRows = 3;
  using Multiply = void (*)(const Matrix& c, const Activations& x, const Quantized& w,
                            int64_t first_row);
  Multiply dot_rows, multiply_tiles;
  // Null for the sets on which nobody has measured it to be faster.
  const StreamLoops* streams;
};

}  // namespace lazulite::cpu
