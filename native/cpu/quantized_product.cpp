#include <cstring>

#include "base/errors.h"
#include "cpu/gemm.h"
#include "cpu/quantized.h"
#include "cpu/strided.h"
#include "runtime/read_ahead.h"
#include "runtime/thread_pool.h"

namespace lazulite::cpu {
namespace {

// Up to this many rows, multiplying the codes as they lie beats packing them into panels.
constexpr int64_t kFewRows = 3;
// The most rows that are narrowed at a time.
constexpr int64_t kMaxRows = 4 * QuantizedTileLoops::kMaxRows;

std::atomic<int> activation_bits{16};

// Rows of activations as integers, in the order of the kernel whose `prepare` made them.
class NarrowedRows {
 public:
  NarrowedRows(const Matrix& x, const Quantized& w, decltype(QuantizedLoops::prepare) prepare)
      : value_bytes_(Activations::padded(w.columns) * sizeof(int16_t)),
        groups_(round_up(w.columns / w.group_size + 16, 16)),
        row_bytes_(value_bytes_ + 2 * groups_ * sizeof(float)),
        memory_(x.rows * (row_bytes_ + sizeof(Activations))) {
    const bool as_bytes = w.bits == 4 && activation_bits == 8;
    const Tensor source = row_major(tensor_of(x));
    const Loop widen = loops().elementwise.cast(x.dtype, Dtype::Float32);
    rows_ = reinterpret_cast<Activations*>(&memory_[x.rows * row_bytes_]);
    parallel_ranges(x.rows, 4 * x.columns, [&](int64_t begin, int64_t end) {
      const Scratch<float> wide(x.columns);
      for (int64_t i = begin; i < end; ++i) {
        float* scales = reinterpret_cast<float*>(&memory_[i * row_bytes_ + value_bytes_]);
        rows_[i] = {reinterpret_cast<int16_t*>(&memory_[i * row_bytes_]), scales, scales + groups_,
                    as_bytes};
        widen(wide.data(), x.columns, source.at(i * x.columns));
        prepare(rows_[i], wide.data(), w);
      }
    });
  }

  const Activations* data() const { return rows_; }

 private:
  int64_t value_bytes_, groups_, row_bytes_;
  Scratch<std::byte> memory_;
  Activations* rows_;
};

// The kernel reads past the end of a row, so a matrix's last rows are given to it in a copy that
// has room behind it.
class PaddedTail {
 public:
  static int64_t first_row_of(const Quantized& w) {
    return w.rows - ceil_div(QuantizedLoops::kOverrun, std::min(w.code_bytes(), w.scale_bytes()));
  }

  PaddedTail(const Quantized& w, int64_t first_row)
      : rows_(w),
        storage_((w.rows - first_row) * (w.code_bytes() + 2 * w.scale_bytes()) +
                 QuantizedLoops::kOverrun) {
    rows_.rows -= first_row;
    std::byte* next = storage_.data();
    const auto keep = [&](const void* all, int64_t row_bytes) {
      std::memcpy(next, static_cast<const std::byte*>(all) + first_row * row_bytes,
                  rows_.rows * row_bytes);
      return std::exchange(next, next + rows_.rows * row_bytes);
    };
    rows_.scales = keep(w.scales, w.scale_bytes());
    rows_.biases = keep(w.biases, w.scale_bytes());
    rows_.codes = reinterpret_cast<const uint8_t*>(keep(w.codes, w.code_bytes()));
  }

  const Quantized& rows() const { return rows_; }

 private:
  Quantized rows_;
  Scratch<std::byte> storage_;
};

void note_read(const Quantized& w, int64_t first_row, int64_t rows) {
  ReadAhead& ahead = ReadAhead::of_this_thread();
  ahead.note_read(w.scales + first_row * w.scale_bytes(), rows * w.scale_bytes());
  ahead.note_read(w.biases + first_row * w.scale_bytes(), rows * w.scale_bytes());
  ahead.note_read(w.codes + first_row * w.code_bytes(), rows * w.code_bytes());
}

// `c` holds float32.
void multiply_few_rows(const Matrix& c, const Matrix& x, const Quantized& w) {
  const QuantizedLoops& kernels = loops().quantized;
  const NarrowedRows rows(x, w, kernels.prepare);
  const int64_t pieces = stream_count(w.rows, x.rows * w.columns * w.bits / 8);
  parallel_for(pieces, [&](int64_t piece) {
    const int64_t begin = w.rows * piece / pieces, end = w.rows * (piece + 1) / pieces;
    note_read(w, begin, end - begin);
    const int64_t safe = std::clamp(PaddedTail::first_row_of(w), begin, end);
    kernels.dot_rows(c.column_block(begin, safe - begin), rows.data(), w, begin);
    if (safe == end) return;
    const PaddedTail tail(w, safe);
    kernels.dot_rows(c.column_block(safe, end - safe), rows.data(), tail.rows(), 0);
  });
}

void multiply_many_rows(const Matrix& c, const Matrix& x, const Quantized& w) {
  const QuantizedTileLoops& kernels = loops().quantized_tiles;
  const NarrowedRows rows(x, w, kernels.prepare);
  // A block of rows passes every panel, and so should fit the second-level cache. Each block packs
  // the panels again.
  const int64_t in_cache = 2 * kPackedBytes / (x.columns * (rows.data()->as_bytes ? 1 : 2));
  const int64_t height =
      even_block(x.rows, std::clamp<int64_t>(in_cache, 96, QuantizedTileLoops::kMaxRows),
                 QuantizedTileLoops::kTileRows);
  const int64_t width = kernels.panel_width, panels = ceil_div(w.rows, width);
  const int64_t across = stream_count(panels, width * w.columns * ceil_div(height, 16));

  parallel_for(ceil_div(x.rows, height) * across, [&](int64_t task) {
    const int64_t row = task / across * height, part = task % across;
    const int64_t first = panels * part / across * width,
                  end = panels * (part + 1) / across * width;
    kernels.multiply(c.row_block(row, height).column_block(first, end - first), rows.data() + row,
                     w, first);
  });
}

}  // namespace

int set_quantized_activation_bits(int bits) {
  if (bits != 8 && bits != 16)
    fail("set_quantized_activation_bits", "Expected 8 or 16, not ", bits, ".");
  return activation_bits.exchange(bits);
}

void multiply_transposed(const Matrix& c, const Matrix& x, const Quantized& w) {
  if (x.rows <= kFewRows) {
    return compute_wide<float>(c, [&](const Matrix& sums) { multiply_few_rows(sums, x, w); });
  }
  const int64_t height = even_block(x.rows, kMaxRows, 1);
  for (int64_t row = 0; row < x.rows; row += height)
    multiply_many_rows(c.row_block(row, height), x.row_block(row, height), w);
}

}  // namespace lazulite::cpu
