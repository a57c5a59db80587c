#include "cpu/gemm.h"

#include <memory>

#include "cpu/strided.h"
#include "runtime/interrupt.h"
#include "runtime/read_ahead.h"
#include "runtime/thread_pool.h"

namespace lazulite::cpu {
namespace {

// Up to this many rows, reading `b` where it lies beats packing it.
constexpr int64_t kFewRows = 8;
constexpr int64_t kMaxDepthBytes = ChainLoops::kMostDepth * sizeof(float);
// How much of `a` is converted at a time.
constexpr int64_t kConvertedBytes = 8 << 20;
// Ctrl-C is seen only between passes over the rows of a block.
constexpr int64_t kMaxBlockRows = 4096;
// Multiply-adds that cost as much as one element of a cheap elementwise op.
constexpr int64_t kProductsPerElement = 4;

// Looking for Ctrl-C would slow such a product. A loop over many of them looks instead.
bool is_tiny(const Matrix& a, int64_t columns) {
  return static_cast<double>(a.rows) * a.columns * columns < 4096;
}

// The order of additions in a dense product. The depth is cut into blocks by its size alone. A
// block is one chain of multiply-adds, from zero through its terms in order, and the chains' sums
// are added in order. With `Weights`, a block is four chains, which take two terms each by turns.
// The kernels keep to that, so a row's result has the same bits whatever other rows, and however
// many threads, the product has. The exception is MatrixLoops::dot_columns, for a few rows times
// other transposed matrices: no order is known that would leave both it and the tiles as fast.
template <typename T>
int64_t block_depth(int64_t total_depth) {
  return std::min(total_depth,
                  even_block(total_depth, kMaxDepthBytes / sizeof(T), ChainLoops::kDepthUnit));
}

template <typename T>
struct Blocking {
  int64_t depth, width;

  Blocking(int64_t total_depth, int64_t panel_width)
      : depth(block_depth<T>(total_depth)),
        width(kPackedBytes / sizeof(T) / depth / panel_width * panel_width) {}
};

// A bfloat16 right operand, whose rows count in pairs.
struct Pairs {
  Matrix halves;
  int64_t columns = halves.columns;

  Pairs row_block(int64_t first, int64_t count) const {
    return {halves.row_block(2 * first, 2 * count)};
  }
  Pairs column_block(int64_t first, int64_t count) const {
    return {halves.column_block(first, count)};
  }
};

// The bfloat16 weights of x @ w.T. Their rows count as the floats of the left operand do,
// which was arranged for tiles or else for a few rows.
struct Weights {
  Matrix halves;
  const ChainLoops& kernels;
  bool in_tiles;
  int64_t columns = halves.columns;

  Weights row_block(int64_t first, int64_t count) const {
    const int64_t terms = kernels.terms_per_float;
    return {halves.row_block(terms * first, terms * count), kernels, in_tiles};
  }
  Weights column_block(int64_t first, int64_t count) const {
    return {halves.column_block(first, count), kernels, in_tiles};
  }
};

template <typename T, typename Right>
int64_t panel_width(const Right& b) {
  if constexpr (std::is_same_v<Right, Weights>) {
    if (b.in_tiles) return b.kernels.panel_width;
  }
  return loops().matrices.of<T>().panel_width;
}

template <typename T>
void pack(T* panels, const Matrix& b) {
  loops().matrices.of<T>().pack(panels, b);
}

void pack(float* panels, const Pairs& b) { loops().matrices.single.pack_pairs(panels, b.halves); }

void pack(float* panels, const Weights& b) { b.kernels.pack(panels, b.halves); }

template <typename T, typename Right>
void multiply_packing(const Matrix& c, const Matrix& a, const Right& b, bool accumulate) {
  const MatrixLoops<T>& kernels = loops().matrices.of<T>();
  auto multiply_panels =
      std::is_same_v<Right, Pairs> ? kernels.multiply_pairs : kernels.multiply_packed;
  if constexpr (std::is_same_v<Right, Weights>) multiply_panels = b.kernels.multiply_packed;
  T* panels = reinterpret_cast<T*>(packing_buffer());
  const Blocking<T> block(a.columns, panel_width<T>(b));
  const int64_t width = even_block(b.columns, block.width, panel_width<T>(b));
  for (int64_t j = 0; j < b.columns; j += width) {
    for (int64_t k = 0; k < a.columns; k += block.depth) {
      if (!is_tiny(a, b.columns)) stop_if_interrupted();
      pack(panels, b.column_block(j, width).row_block(k, block.depth));
      multiply_panels(c.column_block(j, width), a.column_block(k, block.depth), panels,
                      accumulate || k > 0);
    }
  }
}

template <typename T>
void combine_rows(const Matrix& c, const Matrix& a, const Matrix& b) {
  loops().matrices.of<T>().combine_rows(c, a, b);
}

template <typename T>
void combine_rows(const Matrix& c, const Matrix& a, const Pairs& b) {
  loops().matrices.single.combine_pairs(c, a, b.halves);
}

// A few rows times contiguous rows of `b`.
template <typename T, typename Right>
void combine_in_blocks(const Matrix& c, const Matrix& a, const Right& b, bool accumulate) {
  const int64_t depth = block_depth<T>(a.columns);
  if (!accumulate) combine_rows<T>(c, a.column_block(0, depth), b.row_block(0, depth));
  for (int64_t k = accumulate ? 0 : depth; k < a.columns; k += depth) {
    const Scratch<T> sums(c.rows * c.columns);
    combine_rows<T>(Matrix::dense(sums.data(), c.rows, c.columns), a.column_block(k, depth),
                    b.row_block(k, depth));
    const Loop add = loops().elementwise.op(Op::Add, dtype_of<T>);
    for (int64_t i = 0; i < c.rows; ++i)
      add(c.at(i, 0), c.columns, &sums[i * c.columns], c.at(i, 0));
  }
}

// Packing pays unless few rows share it and a panel fits the first-level cache where it lies. Rows
// a large power of two apart would all fall into the same few of that cache's sets.
template <typename T>
bool is_worth_packing(const Matrix& a, const Matrix& b) {
  const bool is_readable = b.dtype == dtype_of<T> && b.column_stride == 1;
  const bool collides = b.rows > 32 && b.row_stride * sizeof(T) % 256 == 0;
  return !is_readable || collides || a.rows > 48 || b.rows > 256;
}

// One thread's part of the product.
template <typename T, typename Right>
void multiply_block(const Matrix& c, const Matrix& a, const Right& b) {
  compute_wide<T>(c, [&](const Matrix& sums) {
    if constexpr (std::is_same_v<Right, Matrix>) return multiply_here<T>(sums, a, b, false);
    if (!is_tiny(a, b.columns)) stop_if_interrupted();
    if constexpr (std::is_same_v<Right, Weights>) {
      if (!b.in_tiles) return b.kernels.dot_columns(sums, a, b.halves, block_depth<T>(a.columns));
    } else if constexpr (std::is_same_v<Right, Pairs>) {
      if (a.rows <= kFewRows && b.halves.column_stride == 1)
        return combine_in_blocks<T>(sums, a, b, false);
    }
    multiply_packing<T>(sums, a, b, false);
  });
}

void note_columns_read(const Matrix& b) {
  if (b.column_stride == b.rows) note_read(b.data, b.rows * b.columns * size_of(b.dtype));
}

// Threads share out the columns first, so that each part of `b` is read and packed once.
template <typename T, typename Right>
void multiply_in_blocks(const Matrix& c, const Matrix& a, const Right& b) {
  const int64_t panel = panel_width<T>(b);
  const int64_t column_work = a.columns * std::max<int64_t>(a.rows / kProductsPerElement, 1);
  const int64_t wanted = piece_count(a.rows * b.columns, ceil_div(column_work, a.rows));
  if (wanted == 1) return multiply_block<T>(c, a, b);

  const int64_t threads = thread_count(), panels = ceil_div(b.columns, panel);
  int64_t across = stream_count(b.columns, a.rows * a.columns * sizeof(T) / 2), down = 1;
  if (a.rows > kFewRows) {
    across = ceil_div(b.columns, Blocking<T>(a.columns, panel).width);
    if (a.rows < 2 * b.columns) {
      // Narrow blocks let the threads finish together, and cost little while `a` stays cached.
      const bool stays_cached = a.rows * a.columns * int64_t{sizeof(T)} <= 4 * kPackedBytes;
      across = round_up(stays_cached ? std::max(across, wanted) : across, threads);
    }
    across = std::min(across, panels);
    // Every block of rows packs `b` again, which a tall block makes up for.
    const int64_t tall_blocks = std::min(ceil_div(wanted, across), a.rows / 256);
    down = std::max(tall_blocks, ceil_div(a.rows, kMaxBlockRows));
    if (across % threads != 0) down = round_up(down, threads);
  }
  across = std::min(across, panels);
  const int64_t height = round_up(ceil_div(a.rows, down), loops().matrices.of<T>().tile_rows);

  parallel_for(across * ceil_div(a.rows, height), [&](int64_t task) {
    const int64_t row = task / across * height, part = task % across;
    const int64_t column = panels * part / across * panel;
    const int64_t width = panels * (part + 1) / across * panel - column;
    const Right columns = b.column_block(column, width);
    if (a.rows <= kFewRows) {
      if constexpr (std::is_same_v<Right, Matrix>) note_columns_read(columns);
      if constexpr (std::is_same_v<Right, Weights>) note_columns_read(columns.halves);
    }
    multiply_block<T>(c.row_block(row, height).column_block(column, width),
                      a.row_block(row, height), columns);
  });
}

template <typename T>
int64_t converted_height(const Matrix& a) {
  const int64_t most = std::max<int64_t>(kConvertedBytes / sizeof(T) / a.columns, 96);
  return even_block(a.rows, most, loops().matrices.of<T>().tile_rows);
}

template <typename T, typename Right>
void multiply_as(const Matrix& c, const Matrix& a, const Right& b) {
  if (a.columns == 0) {
    std::fill_n(c.data, c.rows * c.columns * size_of(c.dtype), std::byte{0});
    return;
  }
  if (a.dtype == dtype_of<T> && a.column_stride == 1) return multiply_in_blocks<T>(c, a, b);
  const int64_t height = converted_height<T>(a);
  for (int64_t row = 0; row < a.rows; row += height) {
    const Tensor converted = row_major(tensor_of(a.row_block(row, height)), dtype_of<T>);
    multiply_in_blocks<T>(c.row_block(row, height), matrix_at(converted, 0), b);
  }
}

// Contiguous rows of `a`, in the order that the kernel for `b` takes them.
void arrange(const Matrix& to, const Matrix& a, const Weights& b) {
  const auto kernel = b.in_tiles ? b.kernels.arrange_for_tiles : b.kernels.arrange_for_columns;
  const int64_t depth = block_depth<float>(to.columns), terms = b.kernels.terms_per_float;
  parallel_ranges(a.rows, a.columns, [&](int64_t begin, int64_t end) {
    for (int64_t k = 0; k < to.columns; k += depth) {
      kernel(to.row_block(begin, end - begin).column_block(k, depth),
             a.row_block(begin, end - begin).column_block(terms * k, terms * depth));
    }
  });
}

bool can_multiply_in_chains(const Matrix& a, const Matrix& b) {
  return (a.dtype == Dtype::BFloat16 || a.dtype == Dtype::Float32) && b.dtype == Dtype::BFloat16 &&
         b.row_stride == 1 && b.rows > 0 && b.rows % ChainLoops::kDepthUnit == 0;
}

void multiply_in_chains(const Matrix& c, const Matrix& a, const Matrix& b) {
  const MatrixLoops<float>& all = loops().matrices.single;
  const bool in_pairs = all.chains_of_pairs && a.dtype == Dtype::BFloat16;
  const Weights weights{b, in_pairs ? *all.chains_of_pairs : *all.chains, a.rows > kFewRows};
  const int64_t height = converted_height<float>(a);
  const int64_t depth = a.columns / weights.kernels.terms_per_float;
  const Scratch<float> memory(std::min(height, a.rows) * depth);
  for (int64_t row = 0; row < a.rows; row += height) {
    const Tensor block = tensor_of(a.row_block(row, height));
    const Tensor rows = a.column_stride == 1 ? block : row_major(block);
    const Matrix arranged = Matrix::dense(memory.data(), rows.size(0), depth);
    arrange(arranged, matrix_at(rows, 0), weights);
    multiply_in_blocks<float>(c.row_block(row, height), arranged, weights);
  }
}

bool can_multiply_pairs(const Matrix& a, const Matrix& b) {
  return loops().matrices.single.multiply_pairs && a.dtype == Dtype::BFloat16 &&
         b.dtype == Dtype::BFloat16 && (a.rows > kFewRows || b.column_stride == 1) &&
         a.columns % 2 == 0;
}

}  // namespace

template <typename T>
void multiply_here(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  const MatrixLoops<T>& kernels = loops().matrices.of<T>();
  if (c.rows == 0 || c.columns == 0) return;
  if (!is_tiny(a, b.columns)) stop_if_interrupted();
  if (a.columns == 0) return accumulate ? void() : kernels.combine_rows(c, a, b);
  if (a.rows <= kFewRows && a.column_stride == 1) {
    if (b.row_stride == 1) return kernels.dot_columns(c, a, b, accumulate);
    if (b.column_stride == 1) return combine_in_blocks<T>(c, a, b, accumulate);
  }
  if (!is_worth_packing<T>(a, b)) {
    const int64_t whole = b.columns / kernels.panel_width * kernels.panel_width;
    kernels.multiply_unpacked(c.column_block(0, whole), a, b.column_block(0, whole), accumulate);
    if (whole == b.columns) return;
    return multiply_packing<T>(c.column_block(whole, c.columns), a,
                               b.column_block(whole, b.columns), accumulate);
  }
  multiply_packing<T>(c, a, b, accumulate);
}

template void multiply_here<float>(const Matrix&, const Matrix&, const Matrix&, bool);
template void multiply_here<double>(const Matrix&, const Matrix&, const Matrix&, bool);

void multiply(const Matrix& c, const Matrix& a, const Matrix& b) {
  const bool has_few_columns = b.columns <= 3 && a.rows > kFewRows;
  if (has_few_columns && a.column_stride == 0 && a.columns > 1) {
    // One chain of equal terms drifts, as they all round one way. Contiguous rows get many chains.
    const int64_t height = converted_height<float>(a);
    for (int64_t row = 0; row < a.rows; row += height) {
      const Tensor rows = row_major(tensor_of(a.row_block(row, height)));
      multiply(c.row_block(row, height), matrix_at(rows, 0), b);
    }
  } else if (has_few_columns) {
    // A few columns are the few rows of the transposed product.
    const Tensor flipped = Tensor::allocated(c.dtype, {c.columns, c.rows});
    multiply(matrix_at(flipped, 0), b.transposed(), a.transposed());
    copy_into(tensor_of(c), tensor_of(matrix_at(flipped, 0).transposed()));
  } else if (can_multiply_in_chains(a, b)) {
    multiply_in_chains(c, a, b);
  } else if (can_multiply_pairs(a, b)) {
    const Tensor left = a.has_pairs_in_rows() ? tensor_of(a) : row_major(tensor_of(a));
    multiply_as<float>(c, matrix_at(left, 0).as_pairs(), Pairs{b});
  } else {
    dispatch_real(c.dtype, [&]<typename T>() { multiply_as<T>(c, a, b); });
  }
}

std::byte* packing_buffer() {
  struct alignas(64) Buffer {
    std::byte bytes[kPackedBytes];
  };
  thread_local const std::unique_ptr<Buffer> buffer(new Buffer);
  return buffer->bytes;
}

int64_t stream_count(int64_t count, int64_t item_bytes) {
  constexpr int64_t kLeastBytes = 16 << 10, kPieceBytes = 1 << 20;
  const int64_t bytes = count * item_bytes, threads = thread_count();
  const int64_t rounds = std::clamp<int64_t>(bytes / kPieceBytes / threads, 1, 8);
  return std::clamp<int64_t>(bytes / kLeastBytes, 1, std::min(count, rounds * threads));
}

}  // namespace lazulite::cpu
