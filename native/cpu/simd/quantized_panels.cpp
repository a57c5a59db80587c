#include "cpu/simd/quantized_dots.h"

// Weights as a panel of codes and scales, and as floats.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

template <typename F>
[[gnu::noinline]] void decode_stretch(Panel& __restrict panel, int band,
                                      const Stretch& __restrict stretch) {
  constexpr int kQuads = F::kGroup / 4;
  Word* codes = &panel.terms[0][band];
  Real *scales = &panel.scales[0][band], *biases = &panel.biases[0][band];
  stretch.for_each_block<F>([&](Block block) __attribute__((always_inline)) {
    LAZULITE_UNROLL
    for (int group = 0; group < F::kValues / F::kGroup; ++group) {
      _Pragma("GCC unroll 64") for (int quad = 0; quad < kQuads; ++quad) {
        codes[quad * Panel::kBands] = F::codes(block, group * kQuads + quad);
      }
      *scales = F::scale(block, group);
      if (F::kHasBias) *biases = F::bias(block, group);
      codes += kQuads * Panel::kBands, scales += Panel::kBands, biases += Panel::kBands;
    }
  });
}

// Four quads of a panel's first band, as 16 columns of floats.
struct Columns {
  static constexpr int kCount = 16;
  Real values[kCount];

  Columns(const Panel& panel, int64_t first, const quant::Format& format) {
    const Real scale = panel.scales[first / format.group][0];
    const uint32_t offset = format.offset;
    LAZULITE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Word code = panel.terms[first / 4 + i / 4][0] >> i % 4 * 8;
      Real value = format.is_minifloat ? quant::e4m3(Block{nullptr}, code)
                                       : Block::real((code & 255) - offset);
      value *= scale;
      if (format.has_bias) value += panel.biases[first / format.group][0];
      const int planes = format.planes;
      values[planes == 1   ? i
             : planes == 2 ? quant::position(2, i / 4, i % 4)
                           : quant::position(4, i / 4, i % 4)] = value;
    }
  }

  void store_as_rows(float* out, int64_t stride, int64_t rows) const {
    for (int first = 0; first < kCount; first += kWords) {
      Real square[kWords];
      std::copy_n(values + first, kWords, square);
      transpose(square);
      LAZULITE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        if (i < rows) store(out + i * stride + first, square[i]);
      }
    }
  }
};

}  // namespace

void decode(Panel& panel, int band, const Stretch& stretch) {
  dispatch_format(stretch.format, [&]<typename F>() { decode_stretch<F>(panel, band, stretch); });
}

void expand(const Matrix& out, const Quantized& w, int64_t first_row, int64_t first_column) {
  constexpr int64_t kDepth = 4 * Panel::kTerms;
  const quant::Format format = *w.format;
  Stretch stretch(w);
  Panel panel;
  for (int64_t row = 0; row < out.rows; row += kWords) {
    for (int64_t column = 0; column < out.columns; column += kDepth) {
      const int64_t count = std::min(kDepth, out.columns - column);
      const int64_t first = (first_column + column) / format.values, blocks = count / format.values;
      Lookahead lookahead = stretch.look_ahead(first_row + row + kWords, kWords, first, blocks);
      stretch.fill(first_row + row, first, blocks, lookahead);
      decode(panel, 0, stretch);
      float* const target = out.as<float>() + row * out.row_stride + column;
      for (int64_t at = 0; at < count; at += Columns::kCount)
        Columns(panel, at, format).store_as_rows(target + at, out.row_stride, out.rows - row);
    }
  }
}

}  // namespace lazulite::cpu::LAZULITE_ISA
