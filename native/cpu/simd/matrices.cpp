#include <algorithm>

#include "cpu/simd/dispatch.h"
#include "cpu/simd/vector.h"

namespace lazulite::cpu::LAZULITE_ISA {
namespace {

template <typename T>
constexpr int kPanelWidth = 2 * kLanes<T>;
// Six rows make twelve sums, which with the operands fill sixteen registers. AVX-512 has room for
// more, and gains nothing past eight.
constexpr int kTileRows = kVectorBytes == 64 ? 8 : 6;

// Packing.

// From contiguous columns, as a weight matrix has them in x @ w.T. Returns the rows done.
template <typename T, typename Stored>
int64_t pack_transposing(T* panel, const Stored* b, int64_t depth, int64_t column_stride) {
  constexpr int kSquare = kLanes<T>;
  const int64_t done = depth / kSquare * kSquare;
  for (int half = 0; half < kPanelWidth<T>; half += kSquare) {
    for (int64_t k = 0; k < done; k += kSquare) {
      Vector<T> square[kSquare];
      LAZULITE_UNROLL
      for (int i = 0; i < kSquare; ++i) {
        const Stored* source = b + (half + i) * column_stride + k;
        __builtin_prefetch(source + kSquare * column_stride);
        square[i] = load(source);
      }
      transpose(square);
      LAZULITE_UNROLL
      for (int i = 0; i < kSquare; ++i) store(panel + (k + i) * kPanelWidth<T> + half, square[i]);
    }
  }
  return done;
}

template <typename T, typename Stored>
void pack_elements(T* panel, const Matrix& b, int64_t first_row) {
  const Stored* source = b.as<Stored>();
  for (int64_t k = first_row; k < b.rows; ++k) {
    T* row = panel + k * kPanelWidth<T>;
    std::fill_n(row, kPanelWidth<T>, T(0));
    for (int64_t j = 0; j < b.columns; ++j)
      row[j] = T(source[k * b.row_stride + j * b.column_stride]);
  }
}

// From contiguous rows, each read in one sweep across the panels. Returns the columns done.
template <typename T, typename Stored>
int64_t pack_rows(T* panels, const Matrix& b) {
  constexpr int64_t kRowsAhead = 8;
  const int64_t depth = b.rows, stride = b.row_stride;
  const int64_t done = b.columns / kPanelWidth<T> * kPanelWidth<T>;
  const Stored* row = b.as<Stored>();
  for (int64_t k = 0; k < depth; ++k, row += stride) {
    for (int64_t j = 0; j < done; j += kPanelWidth<T>) {
      T* target = panels + j * depth + k * kPanelWidth<T>;
      __builtin_prefetch(row + j + kRowsAhead * stride);
      store(target, load(row + j));
      store(target + kLanes<T>, load(row + j + kLanes<T>));
    }
  }
  return done;
}

template <typename T>
void pack(T* panels, const Matrix& b) {
  dispatch_stored<T>(b.dtype, [&]<typename Stored>() {
    int64_t j = b.column_stride == 1 ? pack_rows<T, Stored>(panels, b) : 0;
    for (; j < b.columns; j += kPanelWidth<T>) {
      const Matrix part = b.column_block(j, kPanelWidth<T>);
      T* panel = panels + j * b.rows;
      const bool transposes = b.row_stride == 1 && part.columns == kPanelWidth<T>;
      const int64_t done =
          transposes ? pack_transposing(panel, part.as<Stored>(), b.rows, b.column_stride) : 0;
      pack_elements<T, Stored>(panel, part, done);
    }
  });
}

template <typename T>
void transpose_square(T* to, int64_t to_stride, const T* from, int64_t from_stride) {
  for (int j = 0; j < MatrixLoops<T>::kSquare; j += kLanes<T>) {
    for (int k = 0; k < MatrixLoops<T>::kSquare; k += kLanes<T>) {
      Vector<T> square[kLanes<T>];
      LAZULITE_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) square[i] = load(from + (k + i) * from_stride + j);
      transpose(square);
      LAZULITE_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) store(to + (j + i) * to_stride + k, square[i]);
    }
  }
}

// Many rows.

template <typename T>
using Step = Vector<T> (*)(Vector<T>, Vector<T>, Vector<T>);

// `Rows` rows of `a` times one panel.
template <typename T, int Rows, Step<T> step = multiply_add>
[[gnu::noinline]] void multiply_tile(T* c, int64_t c_stride, const Matrix& a, const T* panel,
                                     int64_t panel_stride, bool accumulate) {
  Vector<T> left[Rows] = {}, right[Rows] = {};
  const T* column = a.as<T>();
  const int64_t row_stride = a.row_stride, column_stride = a.column_stride;
  LAZULITE_UNROLL
  for (int i = 0; i < Rows; ++i) __builtin_prefetch(c + i * c_stride, 1);

  _Pragma("GCC unroll 4") for (int64_t k = a.columns; k > 0;
                               --k, panel += panel_stride, column += column_stride) {
    const Vector<T> b_left = load(panel), b_right = load(panel + kLanes<T>);
    LAZULITE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vector<T> factor = splat(column[i * row_stride]);
      left[i] = step(factor, b_left, left[i]);
      right[i] = step(factor, b_right, right[i]);
    }
  }
  LAZULITE_UNROLL
  for (int i = 0; i < Rows; ++i, c += c_stride) {
    store(c, accumulate ? left[i] + load(c) : left[i]);
    store(c + kLanes<T>, accumulate ? right[i] + load(c + kLanes<T>) : right[i]);
  }
}

template <typename T, int Rows, Step<T> step>
void multiply_strip(const Matrix& c, const Matrix& a, const T* panels, bool accumulate) {
  constexpr int kWidth = kPanelWidth<T>;
  int64_t j = 0;
  for (; j + kWidth <= c.columns; j += kWidth) {
    multiply_tile<T, Rows, step>(c.as<T>() + j, c.row_stride, a, panels + j * a.columns, kWidth,
                                 accumulate);
  }
  if (j == c.columns) return;
  T edge[Rows][kWidth];
  multiply_tile<T, Rows, step>(edge[0], kWidth, a, panels + j * a.columns, kWidth, false);
  for (int i = 0; i < Rows; ++i) {
    T* target = c.as<T>() + i * c.row_stride + j;
    for (int64_t n = 0; n < c.columns - j; ++n)
      target[n] = edge[i][n] + (accumulate ? target[n] : 0);
  }
}

// A strip of `a` stays in the first-level cache while the panels stream past it from the second.
template <typename T, Step<T> step = multiply_add>
void multiply_packed(const Matrix& c, const Matrix& a, const T* panels, bool accumulate) {
  for (int64_t i = 0; i < a.rows; i += kTileRows) {
    dispatch_count<kTileRows>(a.rows - i, [&]<int Rows>() {
      multiply_strip<T, Rows, step>(c.row_block(i, Rows), a.row_block(i, Rows), panels, accumulate);
    });
  }
}

// Here a panel stays in the first-level cache, while the few strips of `a` pass it.
template <typename T>
void multiply_unpacked(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  for (int64_t j = 0; j < b.columns; j += kPanelWidth<T>) {
    for (int64_t i = 0; i < a.rows; i += kTileRows) {
      dispatch_count<kTileRows>(a.rows - i, [&]<int Rows>() {
        multiply_tile<T, Rows>(c.row_block(i, Rows).template as<T>() + j, c.row_stride,
                               a.row_block(i, Rows), b.as<T>() + j, b.row_stride, accumulate);
      });
    }
  }
}

// A few rows. Both kernels keep kFewRows times kStreams sums in registers.

constexpr int kFewRows = 3;
constexpr int kStreams = 4;
constexpr int kLinesAhead = 24;

// Dots `Rows` rows of `a` with `count` columns of `b` from each of `Streams` places, `spacing`
// apart. Short columns, as attention has them, leave no time for anything but the sums.
template <typename T, typename Stored, int Rows, int Streams>
[[gnu::noinline]] void dot_streams(const Matrix c, const Matrix a, const Matrix b, int64_t count,
                                   int64_t spacing, bool accumulate) {
  constexpr int kPerLine = 64 / sizeof(Stored);
  const int64_t depth = a.columns, gap = spacing * b.column_stride;
  const T* rows = a.as<T>();
  const Stored* column = b.as<Stored>();
  for (int64_t j = 0; j < count; ++j, column += b.column_stride) {
    Vector<T> sums[Rows][Streams] = {};
    const auto add_vector_at = [&](int64_t k) __attribute__((always_inline)) {
      LAZULITE_UNROLL
      for (int s = 0; s < Streams; ++s) {
        const Vector<T> weights = load(column + s * gap + k);
        LAZULITE_UNROLL
        for (int i = 0; i < Rows; ++i) {
          sums[i][s] = multiply_add(load(rows + i * a.row_stride + k), weights, sums[i][s]);
        }
      }
    };
    int64_t k = 0;
    for (; k + kPerLine <= depth; k += kPerLine) {
      LAZULITE_UNROLL
      for (int s = 0; s < Streams; ++s)
        __builtin_prefetch(column + s * gap + k + kLinesAhead * kPerLine);
      LAZULITE_UNROLL
      for (int step = 0; step < kPerLine; step += kLanes<T>) add_vector_at(k + step);
    }
    for (; k + kLanes<T> <= depth; k += kLanes<T>) add_vector_at(k);

    T totals[Rows][Streams];
    LAZULITE_UNROLL
    for (int i = 0; i < Rows; ++i) sum_lanes(sums[i], totals[i]);
    for (; k < depth; ++k) {
      for (int i = 0; i < Rows; ++i) {
        for (int s = 0; s < Streams; ++s)
          totals[i][s] += rows[i * a.row_stride + k] * T(column[s * gap + k]);
      }
    }
    LAZULITE_UNROLL
    for (int n = 0; n < Rows * Streams; ++n) {
      T& target = c.as<T>()[n / Streams * c.row_stride + n % Streams * spacing + j];
      const T total = totals[n / Streams][n % Streams];
      target = accumulate ? target + total : total;
    }
  }
}

// The columns are taken from four distant places at once, since a core reads memory faster in
// several sequential streams than in one.
template <typename T>
void dot_columns(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  dispatch_stored<T>(b.dtype, [&]<typename Stored>() {
    const auto stream = [&]<int Streams>(int64_t j, int64_t count, int64_t spacing) {
      for (int64_t i = 0; i < a.rows && count > 0; i += kFewRows) {
        dispatch_count<kFewRows>(a.rows - i, [&]<int Rows>() {
          dot_streams<T, Stored, Rows, Streams>(c.row_block(i, Rows).column_block(j, c.columns),
                                                a.row_block(i, Rows), b.column_block(j, b.columns),
                                                count, spacing, accumulate);
        });
      }
    };
    const int64_t spacing = b.columns / kStreams;
    for (int line = 0; line < kLinesAhead; ++line) {
      for (int s = 0; s < kStreams; ++s) __builtin_prefetch(b.at(0, s * spacing) + 64 * line);
    }
    // Further rows of `a` follow the first ones while a stretch of `b` is still in the cache.
    const int64_t stretch =
        a.rows <= kFewRows ? spacing : 2048 / sizeof(Stored) / (a.columns + 1) + 1;
    for (int64_t j = 0; j < spacing; j += stretch)
      stream.template operator()<kStreams>(j, std::min(stretch, spacing - j), spacing);
    stream.template operator()<1>(spacing * kStreams, b.columns % kStreams, 0);
  });
}

// Adds the rows of `b`, weighted by `Rows` rows of `a`, to `Width` vectors of `c` from column `j`.
template <typename T, typename Stored, int Rows, int Width>
void combine_tile(const Matrix& c, const Matrix& a, const Matrix& b, int64_t j) {
  Vector<T> sums[Rows][Width] = {};
  const int64_t depth = b.rows, a_stride = a.row_stride, b_stride = b.row_stride;
  const T* factors = a.as<T>();
  const Stored* row = b.as<Stored>() + j;
  for (int64_t k = 0; k < depth; ++k, row += b_stride) {
    LAZULITE_UNROLL
    for (int v = 0; v < Width; ++v) {
      if (v * kLanes<T> * sizeof(Stored) % 64 == 0)
        __builtin_prefetch(row + v * kLanes<T> + 2 * depth * b_stride);
      const Vector<T> values = load(row + v * kLanes<T>);
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) {
        sums[i][v] = multiply_add(splat(factors[i * a_stride + k]), values, sums[i][v]);
      }
    }
  }
  LAZULITE_UNROLL
  for (int i = 0; i < Rows; ++i) {
    T* target = c.as<T>() + i * c.row_stride + j;
    LAZULITE_UNROLL
    for (int v = 0; v < Width; ++v, target += kLanes<T>) store(target, load(target) + sums[i][v]);
  }
}

template <typename T, typename Stored, int Rows>
void combine_strip(const Matrix& c, const Matrix& a, const Matrix& b) {
  int64_t j = 0;
  for (; j + kStreams * kLanes<T> <= b.columns; j += kStreams * kLanes<T>) {
    combine_tile<T, Stored, Rows, kStreams>(c, a, b, j);
  }
  for (; j + kLanes<T> <= b.columns; j += kLanes<T>) combine_tile<T, Stored, Rows, 1>(c, a, b, j);
  for (; j < b.columns; ++j) {
    for (int i = 0; i < Rows; ++i) {
      T sum = 0;
      for (int64_t k = 0; k < b.rows; ++k) {
        sum += a.as<T>()[i * a.row_stride + k] * T(b.as<Stored>()[k * b.row_stride + j]);
      }
      c.as<T>()[i * c.row_stride + j] += sum;
    }
  }
}

template <typename T>
void combine_rows(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate) {
  // Few enough rows of `b` at a time for each to be read as a sequential stream.
  constexpr int64_t kDepth = 16;
  for (int64_t i = 0; i < c.rows && !accumulate; ++i) {
    std::fill_n(c.as<T>() + i * c.row_stride, c.columns, T(0));
  }
  dispatch_stored<T>(b.dtype, [&]<typename Stored>() {
    for (int64_t k = 0; k < b.rows; k += kDepth) {
      const Matrix factors = a.column_block(k, kDepth), rows = b.row_block(k, kDepth);
      for (int64_t i = 0; i < a.rows; i += kFewRows) {
        dispatch_count<kFewRows>(a.rows - i, [&]<int Rows>() {
          combine_strip<T, Stored, Rows>(c.row_block(i, Rows), factors.row_block(i, Rows), rows);
        });
      }
    }
  });
}

template <typename T>
constexpr MatrixLoops<T> kLoops{kTileRows,          kPanelWidth<T>,       pack<T>,
                                multiply_packed<T>, multiply_unpacked<T>, dot_columns<T>,
                                combine_rows<T>,    transpose_square<T>};

#ifdef __AVX512BF16__

void pack_pairs(float* panels, const Matrix& b) {
  if (b.transposed().has_pairs_in_rows())
    return pack(panels, b.transposed().as_pairs().transposed());
  constexpr int kWidth = kPanelWidth<float>;
  constexpr int64_t kRowsAhead = 8;
  const int64_t depth = b.rows / 2, columns = b.columns, down = b.row_stride,
                across = b.column_stride;
  const int64_t in_vectors = across == 1 ? columns / kLanes<float> * kLanes<float> : 0;
  const BFloat16* row = b.as<BFloat16>();
  for (int64_t k = 0; k < depth; ++k, row += 2 * down) {
    const auto place = [&](int64_t j) {
      return reinterpret_cast<uint32_t*>(panels) + (j / kWidth * depth + k) * kWidth + j % kWidth;
    };
    int64_t j = 0;
    for (; j < in_vectors; j += kLanes<float>) {
      __builtin_prefetch(row + j + kRowsAhead * down);
      __builtin_prefetch(row + j + (kRowsAhead + 1) * down);
      store(place(j),
            as_lanes<uint32_t>(load(row + j)) >> 16 | as_lanes<uint32_t>(load(row + down + j)));
    }
    for (; j < columns; ++j)
      *place(j) = row[j * across].bits | uint32_t{row[down + j * across].bits} << 16;
    for (; j % kWidth != 0; ++j) *place(j) = 0;
  }
}

#endif

constexpr MatrixLoops<float> with_pairs(MatrixLoops<float> loops) {
#ifdef __AVX512BF16__
  loops.pack_pairs = pack_pairs;
  loops.multiply_pairs = multiply_packed<float, multiply_add_pairs>;
#endif
  return loops;
}

}  // namespace

constinit const ByPrecision<MatrixLoops> kMatrixLoops{with_pairs(kLoops<float>), kLoops<double>};

}  // namespace lazulite::cpu::LAZULITE_ISA
