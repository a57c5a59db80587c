#include <cstring>
#include <optional>

#include "cpu/gemm.h"
#include "cpu/quantized.h"
#include "cpu/strided.h"
#include "runtime/interrupt.h"
#include "runtime/read_ahead.h"
#include "runtime/thread_pool.h"

namespace lazulite::cpu {
namespace {

// Null unless the product of so many rows goes through them.
const StreamLoops* streams_for(const Quantized& w, int64_t rows) {
  const bool suits = rows <= QuantizedLoops::kFewRows && StreamLoops::takes(*w.format);
  return suits ? loops().quantized.streams : nullptr;
}

// A low tile may be an eighth slower, but may save more than that in padding.
int64_t strip_height(int64_t rows) {
  const int64_t low = Activations::kLowTile, best = loops().quantized.tile_rows;
  if (rows <= QuantizedLoops::kFewRows) return 1;
  return round_up(rows, low) * 9 < round_up(rows, best) * 8 + low ? low : best;
}

// How rows are laid out: in blocks, made of strips. A kernel is given at most `together` of them.
struct Arrangement {
  int64_t block_rows, height, together;
};

// Rows of activations as one product's kernel takes them, in blocks that each pass all the weights.
class PreparedRows {
 public:
  PreparedRows(const Matrix& x, const QuantizedProduct& product, const Arrangement& arrangement)
      : streams_(streams_for(product.w, arrangement.together)),
        height_(arrangement.height),
        rows_(round_up(x.rows, height_)),
        block_rows_(arrangement.block_rows),
        bits_(product.activation_bits),
        row_words_((streams_ ? streams_->prepared_words : loops().quantized.prepared_words)(
            product.w, bits_)),
        words_(rows_ * row_words_) {
    const Tensor source = row_major(tensor_of(x));
    const Loop widen = loops().elementwise.cast(x.dtype, Dtype::Float32);
    const auto prepare = streams_ ? streams_->prepare : loops().quantized.prepare;
    // The rows of a strip share cache lines, and so a thread.
    parallel_ranges(rows_ / height_, 4 * height_ * x.columns, [&](int64_t begin, int64_t end) {
      const Scratch<float> wide(x.columns);
      for (int64_t row = begin * height_; row < end * height_; ++row) {
        const float* values = wide.data();
        if (row >= x.rows) {
          std::fill_n(wide.data(), x.columns, 0.0f);
        } else if (x.dtype == Dtype::Float32) {
          values = source.as<float>() + row * x.columns;
        } else {
          widen(wide.data(), x.columns, source.at(row * x.columns));
        }
        prepare(block(row / block_rows_), row % block_rows_, values, product.w);
      }
    });
  }

  const StreamLoops* streams() const { return streams_; }
  int64_t row_words() const { return row_words_; }

  Activations block(int64_t index) const {
    const int64_t first = index * block_rows_;
    return {&words_[first * row_words_], std::min(block_rows_, rows_ - first), height_, bits_};
  }

 private:
  const StreamLoops* streams_;
  int64_t height_, rows_, block_rows_, bits_, row_words_;
  Scratch<int32_t> words_;
};

// The activations of each product. Those whose weights have one format share them.
class SharedRows {
 public:
  SharedRows(std::span<const QuantizedProduct> products, const Matrix& x,
             const Arrangement& arrangement) {
    const auto kind = [&](size_t i) {
      return std::pair(products[i].w.format, products[i].activation_bits);
    };
    for (size_t i = 0; i < products.size(); ++i) {
      size_t first = 0;
      while (kind(first) != kind(i)) ++first;
      if (first == i) owned_[i].emplace(x, products[i], arrangement);
      rows_[i] = &*owned_[first];
    }
  }

  const PreparedRows& operator[](size_t product) const { return *rows_[product]; }

 private:
  std::optional<PreparedRows> owned_[Backend::kMostTogether];
  const PreparedRows* rows_[Backend::kMostTogether];
};

void note_rows_read(const Quantized& w, int64_t first_row, int64_t rows) {
  if (w.scales) note_read(w.scales + first_row * w.scale_bytes(), rows * w.scale_bytes());
  if (w.biases) note_read(w.biases + first_row * w.scale_bytes(), rows * w.scale_bytes());
  note_read(w.blocks + first_row * w.block_bytes(), rows * w.block_bytes());
}

// The streams read past the end of a row, so a matrix's last rows are given to them in a copy that
// has room behind it.
class PaddedTail {
 public:
  static int64_t first_row_of(const Quantized& w) {
    // There are four streams, which waste work on rows that are left over.
    return (w.rows - ceil_div(StreamLoops::kOverrun, w.block_count())) / 4 * 4;
  }

  PaddedTail(const Quantized& w, int64_t first_row)
      : rows_(w),
        storage_((w.rows - first_row) * w.row_bytes() + StreamLoops::kOverrun * w.format->values) {
    rows_.rows -= first_row;
    uint8_t* next = storage_.data();
    const auto keep = [&](const uint8_t* all, int64_t row_bytes) {
      std::memcpy(next, all + first_row * row_bytes, rows_.rows * row_bytes);
      return std::exchange(next, next + rows_.rows * row_bytes);
    };
    rows_.scales = keep(w.scales, w.scale_bytes());
    rows_.biases = keep(w.biases, w.scale_bytes());
    rows_.blocks = keep(w.blocks, w.block_bytes());
  }

  const Quantized& rows() const { return rows_; }

 private:
  Quantized rows_;
  Scratch<uint8_t> storage_;
};

void dot_in_streams(const StreamLoops& streams, const Matrix& c, const Activations& x,
                    const Quantized& w, int64_t first_row) {
  const int64_t safe = std::clamp<int64_t>(PaddedTail::first_row_of(w) - first_row, 0, c.columns);
  // The thread's own buffer is in its cache, and costs no allocation.
  const int64_t room = StreamLoops::scratch_size(w.block_count()),
                needed = room + c.rows * c.columns;
  std::optional<Scratch<int32_t>> large;
  int32_t* const scratch = needed * int64_t{sizeof(int32_t)} <= kPackedBytes
                               ? reinterpret_cast<int32_t*>(packing_buffer())
                               : large.emplace(needed).data();
  const Matrix sums = Matrix::dense(reinterpret_cast<float*>(scratch + room), c.rows, c.columns);
  streams.dot_rows(sums.column_block(0, safe), x, w, first_row, scratch);
  if (safe < c.columns) {
    const PaddedTail tail(w, first_row + safe);
    streams.dot_rows(sums.column_block(safe, c.columns), x, tail.rows(), 0, scratch);
  }
  const Loop deliver = loops().elementwise.cast(Dtype::Float32, c.dtype);
  for (int64_t i = 0; i < c.rows; ++i) deliver(c.at(i, 0), c.columns, sums.at(i, 0));
}

void dot_few_rows(const StreamLoops* streams, const Matrix& c, const Activations& x,
                  const Quantized& w, int64_t first_row) {
  if (streams) return dot_in_streams(*streams, c, x, w, first_row);
  loops().quantized.dot_rows(c, x, w, first_row);
}

// The threads share out the bytes of all the matrices as if these were one.
void multiply_few_rows(std::span<const QuantizedProduct> products, const Matrix& x) {
  const SharedRows rows(products, x, {x.rows, 1, x.rows});
  int64_t bytes = 0;
  for (const QuantizedProduct& product : products) bytes += product.w.rows * product.w.row_bytes();

  const int64_t pieces = stream_count(bytes, x.rows);
  parallel_for(pieces, [&](int64_t piece) {
    int64_t start = 0;
    for (size_t i = 0; i < products.size(); ++i) {
      const Quantized& w = products[i].w;
      const int64_t row_bytes = w.row_bytes();
      const auto row_at = [&](int64_t piece) {
        const int64_t row = std::max<int64_t>(bytes * piece / pieces - start, 0) / row_bytes;
        return std::min(round_up(row, QuantizedLoops::kBand), w.rows);
      };
      const int64_t begin = row_at(piece), end = row_at(piece + 1);
      start += w.rows * row_bytes;
      if (begin == end) continue;
      stop_if_interrupted();
      note_rows_read(w, begin, end - begin);
      const Matrix c = products[i].c.column_block(begin, end - begin);
      dot_few_rows(rows[i].streams(), c, rows[i].block(0), w, begin);
    }
  });
}

void multiply_many_rows(std::span<const QuantizedProduct> products, const Matrix& x,
                        int64_t first_row) {
  const QuantizedLoops& kernels = loops().quantized;
  // Each block of rows decodes the weights again.
  const int64_t height = even_block(x.rows, Activations::kMostInTiles, strip_height(x.rows));
  const SharedRows rows(products, x, {height, strip_height(x.rows), x.rows});
  for (size_t i = 0; i < products.size(); ++i) {
    const Quantized& w = products[i].w;
    const Matrix c = products[i].c.row_block(first_row, x.rows);
    const int64_t width = kernels.panel_width, panels = ceil_div(w.rows, width);
    const int64_t across = stream_count(panels, width * w.columns * ceil_div(height, 16));
    stop_if_interrupted();
    parallel_for(ceil_div(x.rows, height) * across, [&](int64_t task) {
      const int64_t block = task / across, part = task % across;
      const int64_t first = panels * part / across * width;
      const int64_t end = panels * (part + 1) / across * width;
      kernels.multiply_tiles(c.row_block(block * height, height).column_block(first, end - first),
                             rows[i].block(block), w, first);
    });
  }
}

// The rows of one group times some rows of its matrix.
struct Share {
  const Routes::Group* group;
  size_t product;
  int64_t first, count;
};

// A matrix is cut only if there would be too few shares for the threads to finish together.
std::vector<Share> shares_of(std::span<const QuantizedProduct> products, const Routes& routes) {
  const auto work_of = [](const Routes::Group& group, const Quantized& w) {
    return ceil_div(group.size(), Activations::kLowTile) * w.rows * w.row_bytes();
  };
  int64_t work = 0;
  for (const Routes::Group& group : routes.groups()) {
    for (const QuantizedProduct& product : products) work += work_of(group, product.w);
  }
  const int64_t most = ceil_div(work, std::min<int64_t>(piece_count(work, 1), 4 * thread_count()));
  const int64_t width = std::max(loops().quantized.panel_width, QuantizedLoops::kBand);
  std::vector<Share> shares;
  shares.reserve(routes.groups().size() * products.size());
  for (const Routes::Group& group : routes.groups()) {
    for (size_t i = 0; i < products.size(); ++i) {
      const Quantized& w = products[i].w;
      const int64_t step = round_up(ceil_div(w.rows, ceil_div(work_of(group, w), most)), width);
      for (int64_t first = 0; first < w.rows; first += step)
        shares.push_back({&group, i, first, std::min(step, w.rows - first)});
    }
  }
  return shares;
}

// `all` has every row of the left operand, in strips of one.
void multiply_share(const Share& share, const QuantizedProduct& product, const PreparedRows& all) {
  const Routes::Group& group = *share.group;
  const Quantized w = product.w.in_stack(group.matrix);
  const Matrix result = product.c.column_block(share.first, share.count);
  const int64_t bits = product.activation_bits, words = all.row_words();
  const auto source = [&](int64_t i) { return all.block(0).words + group.rows[i].source * words; };
  if (group.size() == 1) {
    const Matrix c = result.row_block(group.rows[0].target, 1);
    return dot_few_rows(all.streams(), c, {source(0), 1, 1, bits}, w, share.first);
  }

  const int64_t height = strip_height(group.size()), rows = round_up(group.size(), height);
  const Scratch<int32_t> memory(rows * words);
  const Activations x{memory.data(), rows, height, bits};
  const Tensor c = Tensor::allocated(result.dtype, {group.size(), share.count});
  if (height == 1) {
    for (int64_t i = 0; i < rows; ++i) std::copy_n(source(i), words, x.words + i * words);
    dot_few_rows(all.streams(), as_rows(c), x, w, share.first);
  } else {
    const int32_t* sources[Activations::kMostInTiles];
    for (int64_t i = 0; i < rows; ++i) sources[i] = source(std::min(i, group.size() - 1));
    loops().quantized.interleave(x, sources, w);
    loops().quantized.multiply_tiles(as_rows(c), x, w, share.first);
  }
  group.deliver(result, as_rows(c));
}

}  // namespace

void multiply_gathered(std::span<const QuantizedProduct> products, const Matrix& x,
                       const Routes& routes) {
  // A token is rounded once, however many matrices it goes to.
  const SharedRows rows(products, x, {x.rows, 1, routes.groups()[0].size()});
  const std::vector<Share> shares = shares_of(products, routes);
  parallel_for(shares.size(), [&](int64_t i) {
    stop_if_interrupted();
    multiply_share(shares[i], products[shares[i].product], rows[shares[i].product]);
  });
}

void multiply_transposed(std::span<const QuantizedProduct> products, const Matrix& x) {
  if (x.rows <= QuantizedLoops::kFewRows) return multiply_few_rows(products, x);
  const int64_t height = even_block(x.rows, 2 * Activations::kMostInTiles, 1);
  for (int64_t row = 0; row < x.rows; row += height)
    multiply_many_rows(products, x.row_block(row, height), row);
}

void multiply_expanding(const Matrix& c, const Matrix& x, const Quantized& w) {
  // The depth of a piece depends on the sizes of `w` alone, and so do the bits of a row's result.
  const int64_t depth = even_block(w.rows, 256, QuantizedLoops::kBand);
  const int64_t unit = std::max<int64_t>(w.format->values, 32), units = ceil_div(w.columns, unit);
  const int64_t least = ceil_div(w.columns, 256);
  const int64_t across = std::min(units, round_up(least, thread_count()));
  // Floats of `x` are made for about this many bytes at a time.
  constexpr int64_t kConvertedBytes = 8 << 20;
  const int64_t height =
      even_block(x.rows, std::max<int64_t>(kConvertedBytes / 4 / w.rows, 128), 1);

  for (int64_t row = 0; row < x.rows; row += height) {
    const Tensor wide = row_major(tensor_of(x.row_block(row, height)), Dtype::Float32);
    const Matrix left = matrix_at(wide, 0);
    const int64_t down = std::min(ceil_div(thread_count(), across), ceil_div(left.rows, 64));
    parallel_for(across * down, [&](int64_t task) {
      const int64_t part = task % across, first = units * part / across * unit;
      const int64_t top = left.rows * (task / across) / down;
      const Matrix a = left.row_block(top, left.rows * (task / across + 1) / down - top);
      const Matrix target = c.row_block(row + top, a.rows)
                                .column_block(first, units * (part + 1) / across * unit - first);
      const Scratch<float> values(depth * target.columns);
      compute_wide<float>(target, [&](const Matrix& sums) {
        for (int64_t k = 0; k < w.rows; k += depth) {
          const Matrix b = Matrix::dense(values.data(), std::min(depth, w.rows - k), sums.columns);
          loops().quantized.expand(b, w, k, first);
          multiply_here<float>(sums, a.column_block(k, depth), b, k > 0);
        }
      });
    });
  }
}

}  // namespace lazulite::cpu
