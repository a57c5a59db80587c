#include "cpu/gemm.h"
#include "cpu/quantized.h"
#include "cpu/strided.h"
#include "runtime/thread_pool.h"

namespace lazulite::cpu {
namespace {

constexpr int64_t kMaxRows = 1020;
constexpr int64_t kMaxDepth = QuantizedLoops::kMaxRun;
constexpr int64_t kMaxPanelWidth = 16;

// Rows of activations as 16-bit integers, seen two to a float, with each group's scale and sum.
class NarrowedRows {
 public:
  NarrowedRows(const Matrix& x, int64_t group_size)
      : groups_(x.columns / group_size), memory_(x.rows * (x.columns / 2 + 2 * groups_)) {
    pairs = Matrix::dense(memory_.data(), x.rows, x.columns / 2);
    scales = Matrix::dense(memory_.data() + x.rows * pairs.columns, x.rows, groups_);
    sums = Matrix::dense(scales.as<float>() + x.rows * groups_, x.rows, groups_);
    const Tensor rows = row_major(tensor_of(x));
    const Loop widen = loops().elementwise.cast(x.dtype, Dtype::Float32);
    parallel_ranges(x.rows, 2 * x.columns, [&](int64_t begin, int64_t end) {
      const Scratch<float> wide(x.columns);
      for (int64_t i = begin; i < end; ++i) {
        const Activations target{pairs.row_block(i, 1).as<int16_t>(),
                                 scales.row_block(i, 1).as<float>(),
                                 sums.row_block(i, 1).as<float>()};
        widen(wide.data(), x.columns, rows.at(i * x.columns));
        loops().quantized_tiles.narrow(target, wide.data(), groups_, group_size);
      }
    });
  }

  Matrix pairs, scales, sums;

 private:
  int64_t groups_;
  Scratch<float> memory_;
};

// Some rows of `w`, from column `first`, as panels of 16-bit pairs. Packing moves each pair as if
// it were a float.
void pack_codes(float* panels, const Quantized& w, int64_t first_row, int64_t rows, int64_t first,
                int64_t depth) {
  const Loop widen = loops().elementwise.cast(Dtype::UInt8, Dtype::Int16);
  alignas(64) uint8_t codes[kMaxDepth];
  alignas(64) float pairs[kMaxPanelWidth * kMaxDepth / 2];
  for (int64_t j = 0; j < rows; j += kMaxPanelWidth) {
    const int64_t width = std::min(kMaxPanelWidth, rows - j);
    for (int64_t n = 0; n < width; ++n) {
      const int64_t start = (first_row + j + n) * w.columns + first;
      loops().quantized.unpack(codes, w.codes + start / 8 * w.bits, depth, w.bits);
      widen(pairs + n * depth / 2, depth, codes);
    }
    loops().matrices.single.pack(panels + j * depth / 2,
                                 Matrix::dense(pairs, width, depth / 2).transposed());
  }
}

// The columns of `c`, in float32, belong to the rows of `w` from `first_row`.
void multiply_block(const Matrix& c, const NarrowedRows& x, const Quantized& w, int64_t first_row,
                    int64_t depth) {
  const MatrixLoops<float>& dense = loops().matrices.single;
  const int64_t groups = w.columns / w.group_size, step = depth / w.group_size;
  const auto by_group = [&](const std::byte* values) {
    const Matrix whole{const_cast<std::byte*>(values), w.scale_dtype, groups, w.rows, 1, groups};
    return whole.column_block(first_row, c.columns);
  };
  float* panels = reinterpret_cast<float*>(packing_buffer());
  const Scratch<float> factors(round_up(c.columns, kMaxPanelWidth) * step);

  for (int64_t group = 0; group < groups; group += step) {
    const int64_t first = group * w.group_size, count = std::min(depth, w.columns - first);
    // A group's bias multiplies the sum of its activations, which is a small dense product.
    dense.pack(factors.data(), by_group(w.biases).row_block(group, step));
    dense.multiply_packed(c, x.sums.column_block(group, step), factors.data(), group > 0);

    dense.pack(factors.data(), by_group(w.scales).row_block(group, step));
    pack_codes(panels, w, first_row, c.columns, first, count);
    loops().quantized_tiles.add_tiles(c, x.pairs.column_block(first / 2, count / 2),
                                      x.scales.column_block(group, step), panels, factors.data());
  }
}

}  // namespace

void multiply_many_rows(const Matrix& c, const Matrix& x, const Quantized& w) {
  const int64_t depth = even_block(w.columns, kMaxDepth, w.group_size);
  const int64_t panels = ceil_div(w.rows, kMaxPanelWidth);
  const int64_t panels_in_cache = kPackedBytes / (depth * sizeof(int16_t) * kMaxPanelWidth);
  const int64_t parts =
      std::min(round_up(ceil_div(panels, panels_in_cache), thread_count()), panels);
  const int64_t height = even_block(x.rows, kMaxRows, MatrixLoops<float>::kTileRows);

  for (int64_t row = 0; row < x.rows; row += height) {
    const NarrowedRows narrowed(x.row_block(row, height), w.group_size);
    parallel_for(parts, [&](int64_t part) {
      const int64_t first = panels * part / parts * kMaxPanelWidth;
      const int64_t width = panels * (part + 1) / parts * kMaxPanelWidth - first;
      compute_wide<float>(
          c.row_block(row, height).column_block(first, width),
          [&](const Matrix& sums) { multiply_block(sums, narrowed, w, first, depth); });
    });
  }
}

}  // namespace lazulite::cpu
