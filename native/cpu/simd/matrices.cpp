#include <algorithm>
#include <bit>

#include "cpu/simd/chains.h"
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

// `Rows` rows of `a` times `Vectors` of a panel. The depth is `Chains` equal stretches, which are
// summed apart. Meanwhile, `Ahead` contiguous rows of `a` from `upcoming` on are prefetched.
template <typename T, int Rows, Step<T> step = multiply_add, int Chains = 1, int Vectors = 2,
          int Ahead = 0>
[[gnu::noinline]] void multiply_tile(T* c, int64_t c_stride, const Matrix& a, const T* panel,
                                     int64_t panel_stride, bool accumulate,
                                     const T* upcoming = nullptr) {
  constexpr int kPerLine = 64 / sizeof(T);
  const T* column = a.as<T>();
  const int64_t row_stride = a.row_stride, column_stride = a.column_stride;
  const int64_t length = a.columns / Chains;
  LAZULITE_UNROLL
  for (int i = 0; i < Rows; ++i) __builtin_prefetch(c + i * c_stride, 1);

  _Pragma("GCC unroll 1") for (int chain = 0; chain < Chains; ++chain, accumulate = true) {
    Vector<T> sums[Rows][Vectors] = {};
    const auto add_terms = [&](int64_t count) __attribute__((always_inline)) {
      _Pragma("GCC unroll 4") for (int64_t k = count; k > 0;
                                   --k, panel += panel_stride, column += column_stride) {
        Vector<T> b[Vectors];
        LAZULITE_UNROLL
        for (int v = 0; v < Vectors; ++v) b[v] = load(panel + v * kLanes<T>);
        LAZULITE_UNROLL
        for (int i = 0; i < Rows; ++i) {
          const Vector<T> factor = splat(column[i * row_stride]);
          LAZULITE_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[i][v] = step(factor, b[v], sums[i][v]);
        }
      }
    };
    int64_t left = length;
    for (; Ahead > 0 && left >= kPerLine; left -= kPerLine, upcoming += kPerLine) {
      LAZULITE_UNROLL
      for (int i = 0; i < Ahead; ++i) __builtin_prefetch(upcoming + i * row_stride, 0, 2);
      add_terms(kPerLine);
    }
    add_terms(left);
    LAZULITE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      LAZULITE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        T* target = c + i * c_stride + v * kLanes<T>;
        store(target, accumulate ? sums[i][v] + load(target) : sums[i][v]);
      }
    }
  }
}

// Fewer than `Limit` elements, in pieces whose sizes the compiler knows. A call would take longer.
template <int Limit, typename T>
[[gnu::always_inline]] inline void copy_few(T* to, const T* from, int64_t count) {
  LAZULITE_UNROLL
  for (int piece = Limit / 2; piece > 0; piece /= 2) {
    if ((count & piece) == 0) continue;
    std::memcpy(to, from, piece * sizeof(T));
    to += piece;
    from += piece;
  }
}

// Has `compute` work on a copy of the columns of `c` from `j`, padded to `Width`.
template <typename T, int Rows, int Width, typename Compute>
void compute_edge(const Matrix& c, int64_t j, bool accumulate, Compute compute) {
  T edge[Rows][Width];
  T* const first = c.as<T>() + j;
  for (int i = 0; i < Rows && accumulate; ++i) {
    std::fill_n(edge[i], Width, T(0));
    copy_few<Width>(edge[i], first + i * c.row_stride, c.columns - j);
  }
  compute(edge[0]);
  for (int i = 0; i < Rows; ++i) copy_few<Width>(first + i * c.row_stride, edge[i], c.columns - j);
}

// The first tiles prefetch the `next` strip, which would otherwise hold up the first of its own.
template <typename T, int Rows, Step<T> step, int Chains, int Vectors>
void multiply_strip(const Matrix& c, const Matrix& a, const Matrix& next, const T* panels,
                    bool accumulate) {
  constexpr int kWidth = Vectors * kLanes<T>, kEdgeWidth = std::bit_ceil(unsigned{kWidth});
  constexpr auto tile = multiply_tile<T, Rows, step, Chains, Vectors>;
  constexpr auto narrow_tile = multiply_tile<T, Rows, step, Chains, 2>;
  int64_t j = 0;
  if constexpr (Rows == kTileRows && Chains == 1) {
    constexpr int kAhead = 3;
    const int64_t rows = a.column_stride == 1 ? next.rows : 0;
    for (int64_t row = 0; row < rows && j + kWidth <= c.columns; row += kAhead, j += kWidth) {
      multiply_tile<T, Rows, step, Chains, Vectors, kAhead>(
          c.as<T>() + j, c.row_stride, a, panels + j * a.columns, kWidth, accumulate,
          next.as<T>() + row * next.row_stride);
    }
  }
  for (; j + kWidth <= c.columns; j += kWidth)
    tile(c.as<T>() + j, c.row_stride, a, panels + j * a.columns, kWidth, accumulate, nullptr);
  if (j == c.columns) return;
  compute_edge<T, Rows, kEdgeWidth>(c, j, accumulate, [&](T* edge) {
    const auto edge_tile = c.columns - j > 2 * kLanes<T> ? tile : narrow_tile;
    edge_tile(edge, kEdgeWidth, a, panels + j * a.columns, kWidth, accumulate, nullptr);
  });
}

// A strip of `a` stays in the first-level cache while the panels stream past it from the second.
template <typename T, Step<T> step = multiply_add, int Chains = 1, int Vectors = 2>
void multiply_packed(const Matrix& c, const Matrix& a, const T* panels, bool accumulate) {
  for (int64_t i = 0; i < a.rows; i += kTileRows) {
    dispatch_count<kTileRows>(a.rows - i, [&]<int Rows>() {
      multiply_strip<T, Rows, step, Chains, Vectors>(c.row_block(i, Rows), a.row_block(i, Rows),
                                                     a.row_block(i + Rows, kTileRows), panels,
                                                     accumulate);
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

// How many rows of `b` go with one factor of `a`, and how. `read(n)` gives the nth of them.
template <typename T>
struct SingleRows {
  static constexpr int kRows = 1;
  static constexpr Step<T> step = multiply_add;

  template <typename Read>
  [[gnu::always_inline]] static Vector<T> terms(Read read) {
    return read(0);
  }
};

// Few enough rows of `b` at a time for each to be read as a sequential stream.
constexpr int64_t kCombinedDepth = 16;

// Carries on the sums in `Width` vectors of `c`, with the rows of `b` weighted by `Rows` rows of
// `a`. Each sum takes its terms in order, as in a tile.
template <typename T, typename Taken, int Rows, int Width, typename Stored>
[[gnu::always_inline]] inline void combine_tile(T* c, int64_t c_stride, const Matrix& a,
                                                const Stored* b, int64_t b_stride) {
  const int64_t depth = a.columns, a_stride = a.row_stride;
  const auto target = [&](int n) { return c + n / Width * c_stride + n % Width * kLanes<T>; };
  Vector<T> sums[Rows * Width];
  LAZULITE_UNROLL
  for (int n = 0; n < Rows * Width; ++n) sums[n] = load(target(n));
  const T* factors = a.as<T>();
  for (int64_t k = 0; k < depth; ++k, b += Taken::kRows * b_stride) {
    LAZULITE_UNROLL
    for (int v = 0; v < Width; ++v) {
      const Vector<T> values = Taken::terms([&](int n) __attribute__((always_inline)) {
        const Stored* source = b + n * b_stride + v * kLanes<T>;
        if (v * kLanes<T> * sizeof(Stored) % 64 == 0)
          __builtin_prefetch(source + 2 * kCombinedDepth * b_stride);
        return load(source);
      });
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) {
        Vector<T>& sum = sums[i * Width + v];
        sum = Taken::step(splat(factors[i * a_stride + k]), values, sum);
      }
    }
  }
  LAZULITE_UNROLL
  for (int n = 0; n < Rows * Width; ++n) store(target(n), sums[n]);
}

template <typename T, typename Stored, typename Taken, int Rows>
void combine_strip(const Matrix c, const Matrix a, const Matrix b) {
  T* const sums = c.as<T>();
  const Stored* const rows = b.as<Stored>();
  int64_t j = 0;
  for (; j + kStreams * kLanes<T> <= b.columns; j += kStreams * kLanes<T>)
    combine_tile<T, Taken, Rows, kStreams>(sums + j, c.row_stride, a, rows + j, b.row_stride);
  for (; j + kLanes<T> <= b.columns; j += kLanes<T>)
    combine_tile<T, Taken, Rows, 1>(sums + j, c.row_stride, a, rows + j, b.row_stride);
  if (j == b.columns) return;
  Stored padded[kCombinedDepth][kLanes<T>];
  for (int64_t k = 0; k < b.rows; ++k) {
    std::fill_n(padded[k], kLanes<T>, Stored{});
    copy_few<kLanes<T>>(padded[k], rows + k * b.row_stride + j, b.columns - j);
  }
  compute_edge<T, Rows, kLanes<T>>(c, j, true, [&](T* edge) {
    combine_tile<T, Taken, Rows, 1>(edge, kLanes<T>, a, padded[0], kLanes<T>);
  });
}

template <typename T, typename Stored, typename Taken>
void combine_stored_rows(const Matrix& c, const Matrix& a, const Matrix& b) {
  for (int64_t i = 0; i < c.rows; ++i) std::fill_n(c.as<T>() + i * c.row_stride, c.columns, T(0));
  for (int64_t k = 0; k < b.rows; k += kCombinedDepth) {
    const Matrix factors = a.column_block(k / Taken::kRows, kCombinedDepth / Taken::kRows);
    for (int64_t i = 0; i < a.rows; i += kFewRows) {
      dispatch_count<kFewRows>(a.rows - i, [&]<int Rows>() {
        combine_strip<T, Stored, Taken, Rows>(c.row_block(i, Rows), factors.row_block(i, Rows),
                                              b.row_block(k, kCombinedDepth));
      });
    }
  }
}

template <typename T>
void combine_rows(const Matrix& c, const Matrix& a, const Matrix& b) {
  dispatch_stored<T>(
      b.dtype, [&]<typename Stored>() { combine_stored_rows<T, Stored, SingleRows<T>>(c, a, b); });
}

// A wider tile needs fewer loads for each product, which pays for adding up the chains.
constexpr int kChainVectors = kVectorBytes == 64 ? 3 : 2;

template <typename Words>
constexpr ChainLoops kChainLoops{
    2 / Words::kFloats,
    kChainVectors * kLanes<float>,
    chains::arrange_for_tiles<Words>,
    chains::pack<Words, kChainVectors * kLanes<float>>,
    multiply_packed<float, Words::step, ChainLoops::kChains, kChainVectors>,
    chains::arrange_for_columns<Words>,
    chains::dot_columns<Words>};

template <typename T>
constexpr MatrixLoops<T> kLoops{kTileRows,          kPanelWidth<T>,       pack<T>,
                                multiply_packed<T>, multiply_unpacked<T>, dot_columns<T>,
                                combine_rows<T>,    transpose_square<T>};

#ifdef __AVX512BF16__

struct PairedRows {
  static constexpr int kRows = 2;
  static constexpr Step<float> step = multiply_add_pairs;

  template <typename Read>
  [[gnu::always_inline]] static Vector<float> terms(Read read) {
    return as_lanes<float>(as_lanes<uint32_t>(read(0)) >> 16 | as_lanes<uint32_t>(read(1)));
  }
};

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
      const auto read = [&](int n) { return load(row + n * down + j); };
      store(place(j), as_lanes<uint32_t>(PairedRows::terms(read)));
    }
    for (; j < columns; ++j)
      *place(j) = row[j * across].bits | uint32_t{row[down + j * across].bits} << 16;
    for (; j % kWidth != 0; ++j) *place(j) = 0;
  }
}

#endif

constexpr MatrixLoops<float> with_bfloat16(MatrixLoops<float> loops) {
  loops.chains = &kChainLoops<chains::WidenedWords>;
#ifdef __AVX512BF16__
  loops.pack_pairs = pack_pairs;
  loops.multiply_pairs = multiply_packed<float, multiply_add_pairs>;
  loops.combine_pairs = combine_stored_rows<float, BFloat16, PairedRows>;
  loops.chains_of_pairs = &kChainLoops<chains::WholeWords>;
#endif
  return loops;
}

}  // namespace

constinit const ByPrecision<MatrixLoops> kMatrixLoops{with_bfloat16(kLoops<float>), kLoops<double>};

}  // namespace lazulite::cpu::LAZULITE_ISA
