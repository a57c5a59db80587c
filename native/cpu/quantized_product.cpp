#include <cstring>
#include <optional>
#include <tuple>

#include "base/errors.h"
#include "cpu/gemm.h"
#include "cpu/quantized.h"
#include "cpu/strided.h"
#include "runtime/interrupt.h"
#include "runtime/read_ahead.h"
#include "runtime/thread_pool.h"

namespace lazulite::cpu {
namespace {

// Up to this many rows, multiplying the codes as they lie beats packing them into panels.
constexpr int64_t kFewRows = 3;
// That kernel reads the weights in four streams, and wastes work on rows that are left over.
constexpr int64_t kRowsTogether = 4;
// The most rows that are narrowed at a time.
constexpr int64_t kMaxRows = 4 * QuantizedTileLoops::kMaxRows;

std::atomic<int> activation_bits{16};

using Prepare = decltype(QuantizedLoops::prepare);

// Rows of activations as integers, in the order of the kernel whose `prepare` made them.
class NarrowedRows {
 public:
  NarrowedRows(const Matrix& x, const Quantized& w, Prepare prepare)
      : value_bytes_(Activations::padded(w.columns) * sizeof(int16_t)),
        groups_(round_up(w.columns / w.group_size + 16, 16)),
        row_bytes_(value_bytes_ + 2 * groups_ * sizeof(float)),
        memory_(x.rows * (row_bytes_ + sizeof(Activations))) {
    const bool as_bytes = w.bits == 4 && !w.is_minifloat() && activation_bits == 8;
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
    const int64_t safe = w.rows - ceil_div(QuantizedLoops::kOverrun, w.columns / w.group_size);
    return safe / kRowsTogether * kRowsTogether;
  }

  PaddedTail(const Quantized& w, int64_t first_row)
      : rows_(w),
        storage_((w.rows - first_row) * (w.code_bytes() + 2 * w.scale_bytes()) +
                 QuantizedLoops::kOverrun * w.group_size) {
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

void note_rows_read(const Quantized& w, int64_t first_row, int64_t rows) {
  note_read(w.scales + first_row * w.scale_bytes(), rows * w.scale_bytes());
  note_read(w.biases + first_row * w.scale_bytes(), rows * w.scale_bytes());
  note_read(w.codes + first_row * w.code_bytes(), rows * w.code_bytes());
}

auto layout_of(const Quantized& w) { return std::tuple(w.bits, w.group_size, w.is_minifloat()); }

// The activations of each product. Those whose weights have one layout share them.
class SharedRows {
 public:
  SharedRows(std::span<const QuantizedProduct> products, const Matrix& x, Prepare prepare) {
    for (size_t i = 0; i < products.size(); ++i) {
      const Quantized& w = products[i].w;
      size_t first = 0;
      while (layout_of(products[first].w) != layout_of(w)) ++first;
      if (first == i) owned_[i].emplace(x, w, prepare);
      rows_[i] = owned_[first]->data();
    }
  }

  const Activations* operator[](size_t product) const { return rows_[product]; }

 private:
  std::optional<NarrowedRows> owned_[Backend::kMostTogether];
  const Activations* rows_[Backend::kMostTogether];
};

// The columns of `sums`, in float32, from `begin` to `end`.
void stream_weights(const Matrix& sums, const Activations* x, const Quantized& w, int64_t begin,
                    int64_t end) {
  const QuantizedLoops& kernels = loops().quantized;
  stop_if_interrupted();
  note_rows_read(w, begin, end - begin);
  const int64_t safe = std::clamp(PaddedTail::first_row_of(w), begin, end);
  const int64_t room = QuantizedLoops::scratch_size(w.columns / w.group_size);
  std::optional<Scratch<int32_t>> large;
  int32_t* const scratch = room * int64_t{sizeof(int32_t)} <= kPackedBytes
                               ? reinterpret_cast<int32_t*>(packing_buffer())
                               : large.emplace(room).data();
  kernels.dot_rows(sums.column_block(begin, safe - begin), x, w, begin, scratch);
  if (safe == end) return;
  const PaddedTail tail(w, safe);
  kernels.dot_rows(sums.column_block(safe, end - safe), x, tail.rows(), 0, scratch);
}

// The threads share out the bytes of all the matrices as if these were one.
void multiply_few_rows(std::span<const QuantizedProduct> products, const Matrix& x) {
  const SharedRows rows(products, x, loops().quantized.prepare);
  const auto row_bytes = [](const Quantized& w) { return w.code_bytes() + 2 * w.scale_bytes(); };
  std::optional<Scratch<float>> wide[Backend::kMostTogether];
  Matrix sums[Backend::kMostTogether];
  int64_t bytes = 0;
  for (size_t i = 0; i < products.size(); ++i) {
    const auto& [c, w] = products[i];
    sums[i] = c.dtype == Dtype::Float32
                  ? c
                  : Matrix::dense(wide[i].emplace(c.rows * c.columns).data(), c.rows, c.columns);
    bytes += w.rows * row_bytes(w);
  }

  const int64_t pieces = stream_count(bytes, x.rows);
  parallel_for(pieces, [&](int64_t piece) {
    int64_t start = 0;
    for (size_t i = 0; i < products.size(); ++i) {
      const auto& [c, w] = products[i];
      const auto row_at = [&, &w = w](int64_t piece) {
        const int64_t row = (bytes * piece / pieces - start) / row_bytes(w);
        return std::clamp<int64_t>(round_up(row, kRowsTogether), 0, w.rows);
      };
      const int64_t begin = row_at(piece), end = row_at(piece + 1);
      start += w.rows * row_bytes(w);
      if (begin == end) continue;
      stream_weights(sums[i], rows[i], w, begin, end);
      const Loop narrow = loops().elementwise.cast(Dtype::Float32, c.dtype);
      for (int64_t row = 0; row < c.rows && wide[i]; ++row)
        narrow(c.at(row, begin), end - begin, sums[i].at(row, begin));
    }
  });
}

void multiply_many_rows(const Matrix& c, const Activations* x, const Quantized& w) {
  const QuantizedTileLoops& kernels = loops().quantized_tiles;
  stop_if_interrupted();
  // A block of rows passes every panel, and so should fit the second-level cache. Each block packs
  // the panels again.
  const int64_t in_cache = 2 * kPackedBytes / (w.columns * (x->as_bytes ? 1 : 2));
  const int64_t height =
      even_block(c.rows, std::clamp<int64_t>(in_cache, 96, QuantizedTileLoops::kMaxRows),
                 QuantizedTileLoops::kTileRows);
  const int64_t width = kernels.panel_width, panels = ceil_div(w.rows, width);
  const int64_t across = stream_count(panels, width * w.columns * ceil_div(height, 16));

  parallel_for(ceil_div(c.rows, height) * across, [&](int64_t task) {
    const int64_t row = task / across * height, part = task % across;
    const int64_t first = panels * part / across * width,
                  end = panels * (part + 1) / across * width;
    kernels.multiply(c.row_block(row, height).column_block(first, end - first), x + row, w, first);
  });
}

}  // namespace

int set_quantized_activation_bits(int bits) {
  if (bits != 8 && bits != 16)
    fail("set_quantized_activation_bits", "Expected 8 or 16, not ", bits, ".");
  return activation_bits.exchange(bits);
}

void multiply_transposed(std::span<const QuantizedProduct> products, const Matrix& x) {
  if (x.rows <= kFewRows) return multiply_few_rows(products, x);
  const int64_t height = even_block(x.rows, kMaxRows, 1);
  for (int64_t row = 0; row < x.rows; row += height) {
    const SharedRows rows(products, x.row_block(row, height), loops().quantized_tiles.prepare);
    for (size_t i = 0; i < products.size(); ++i)
      multiply_many_rows(products[i].c.row_block(row, height), rows[i], products[i].w);
  }
}

}  // namespace lazulite::cpu
