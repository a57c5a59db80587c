#include <algorithm>

#include "cpu/simd/math.h"

// Many rows times quantized weights. A pair of 16-bit products takes one instruction, so the tiles
// are those of the dense kernel with two codes in the place of each float.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

constexpr int kPanelWidth = 2 * kLanes<float>;
constexpr int kTileRows = MatrixLoops<float>::kTileRows;

// Compares magnitudes as integers, under which NaN is the largest.
float largest_magnitude(const float* x, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, std::bit_cast<int32_t>(x[i]) & 0x7fffffff);
  }
  return std::bit_cast<float>(largest);
}

template <int GroupSize>
void narrow_groups(const Activations& target, const float* x, int64_t groups) {
  const float largest = target.as_bytes ? 127 : 32767;
  int16_t* values = target.values;
  for (int64_t group = 0; group < groups; ++group, x += GroupSize, values += GroupSize) {
    const float peak = largest_magnitude(x, GroupSize);
    const float factor = peak > 0x1p-100f ? largest / peak : 0;
    int32_t total = 0;
    _Pragma("GCC unroll 2") for (int i = 0; i < GroupSize; ++i) {
      const int32_t rounded = math::nearest_integer(x[i], factor).integer;
      values[i] = static_cast<int16_t>(rounded);
      total += rounded;
    }
    target.scales[group] = peak / largest;
    target.sums[group] = peak / largest * total;
  }
}

void narrow(const Activations& target, const float* x, int64_t groups, int64_t group_size) {
  if (group_size == 16) return narrow_groups<16>(target, x, groups);
  if (group_size == 32) return narrow_groups<32>(target, x, groups);
  if (group_size == 64) return narrow_groups<64>(target, x, groups);
  narrow_groups<128>(target, x, groups);
}

template <int Rows>
[[gnu::noinline]] void add_tile(float (&totals)[kTileRows][kPanelWidth], const Matrix& pairs,
                                const Matrix& x_scales, const int16_t* panel, const float* scales) {
  const int64_t groups = x_scales.columns, pairs_per_group = pairs.columns / groups;
  const int64_t stride = pairs.row_stride, scale_stride = x_scales.row_stride;
  const int32_t* x = pairs.as<int32_t>();
  for (int64_t group = 0; group < groups; ++group, scales += kPanelWidth) {
    Vector<int32_t> left[Rows] = {}, right[Rows] = {};
    const int32_t* const end = x + pairs_per_group;
    _Pragma("GCC unroll 1") for (; x != end; ++x, panel += 2 * kPanelWidth) {
      const Vector<int16_t> w_left = load(panel), w_right = load(panel + kPanelWidth);
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const auto pair = reinterpret_cast<Vector<int16_t>>(splat(x[i * stride]));
        left[i] += dot_pairs(pair, w_left);
        right[i] += dot_pairs(pair, w_right);
      }
    }
    const auto add = [&](Vector<int32_t> sums, int row, int lane) __attribute__((always_inline)) {
      const Vector<float> scaled =
          __builtin_convertvector(sums, Vector<float>) * load(scales + lane);
      const Vector<float> factor = splat(x_scales.as<float>()[row * scale_stride + group]);
      store(totals[row] + lane, multiply_add(scaled, factor, load(totals[row] + lane)));
    };
    LAZULITE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      add(left[i], i, 0);
      add(right[i], i, kLanes<float>);
    }
  }
}

void add_tiles(const Matrix& c, const Matrix& pairs, const Matrix& x_scales, const float* panels,
               const float* scales) {
  using Tile = decltype(&add_tile<1>);
  constexpr Tile kTiles[kTileRows] = {add_tile<1>, add_tile<2>, add_tile<3>,
                                      add_tile<4>, add_tile<5>, add_tile<6>};
  for (int64_t i = 0; i < c.rows; i += kTileRows) {
    const Matrix strip = pairs.row_block(i, kTileRows), factors = x_scales.row_block(i, kTileRows);
    for (int64_t j = 0; j < c.columns; j += kPanelWidth) {
      alignas(64) float totals[kTileRows][kPanelWidth] = {};
      kTiles[strip.rows - 1](totals, strip, factors,
                             reinterpret_cast<const int16_t*>(panels + j * pairs.columns),
                             scales + j * x_scales.columns);
      const int64_t width = std::min<int64_t>(kPanelWidth, c.columns - j);
      for (int64_t row = 0; row < strip.rows; ++row) {
        float* target = c.as<float>() + (i + row) * c.row_stride + j;
        for (int64_t n = 0; n < width; ++n) target[n] += totals[row][n];
      }
    }
  }
}

}  // namespace

constinit const QuantizedTileLoops kQuantizedTileLoops{narrow, add_tiles};

}  // namespace lazulite::cpu::LAZULITE_ISA
