#include <limits>

#include "cpu/simd/attention_tiles.h"

// Attention in which every query sees every key. Each lane is a query, so that keys and values are
// read where they lie, and the softmax needs no sum across lanes.
namespace lazulite::cpu::LAZULITE_ISA::attending {
namespace {

constexpr int kVector = kLanes<float>;
constexpr int kRows = kVectorBytes == 64 ? 8 : 6;

// `Rows` rows of `a` times `Width` vectors of the rows of `b`.
template <int Rows, int Width>
[[gnu::noinline]] void multiply_rows(float* c, int64_t c_stride, const Matrix& a, const float* b,
                                     int64_t b_stride) {
  const int64_t row_stride = a.row_stride, column_stride = a.column_stride;
  const float* column = a.as<float>();
  Vector<float> sums[Rows][Width] = {};
  _Pragma("GCC unroll 2") for (int64_t k = a.columns; k > 0;
                               --k, b += b_stride, column += column_stride) {
    LAZULITE_UNROLL
    for (int n = 0; n < Rows * Width; ++n) {
      Vector<float>& sum = sums[n / Width][n % Width];
      sum = multiply_add(splat(column[n / Width * row_stride]), load(b + n % Width * kVector), sum);
    }
  }
  LAZULITE_UNROLL
  for (int n = 0; n < Rows * Width; ++n)
    store(c + n / Width * c_stride + n % Width * kVector, sums[n / Width][n % Width]);
}

// c = a b. The rows of `b` and `c` are contiguous, and fill whole vectors.
void multiply_in_place(const Matrix& c, const Matrix& a, const Matrix& b) {
  for (int64_t j = 0; j < c.columns; j += 2 * kVector) {
    for (int64_t i = 0; i < a.rows; i += kRows) {
      dispatch_count<kRows>(a.rows - i, [&]<int Rows>() {
        const auto tile = c.columns - j > kVector ? multiply_rows<Rows, 2> : multiply_rows<Rows, 1>;
        tile(c.as<float>() + i * c.row_stride + j, c.row_stride, a.row_block(i, Rows),
             b.as<float>() + j, b.row_stride);
      });
    }
  }
}

// Lanes past the last query repeat it.
void transpose_queries(const Matrix& to, const Matrix& queries, float scale) {
  for (int64_t first = 0; first < to.columns; first += kVector) {
    for (int64_t feature = 0; feature < to.rows; feature += kVector) {
      Vector<float> square[kVector];
      LAZULITE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        const int64_t row = std::min(first + i, queries.rows - 1);
        square[i] = load(queries.as<float>() + row * queries.row_stride + feature) * scale;
      }
      transpose(square);
      LAZULITE_UNROLL
      for (int i = 0; i < kVector; ++i)
        store(to.as<float>() + (feature + i) * to.row_stride + first, square[i]);
    }
  }
}

// Down each column of a dense matrix. A column of -inf alone gives zeros.
template <int Columns>
void softmax_columns(float* scores, int64_t rows) {
  float shifts[Columns], totals[Columns] = {};
  std::fill_n(shifts, Columns, std::numeric_limits<float>::lowest());
  const auto for_each_score = [&](auto visit) __attribute__((always_inline)) {
    for (float* row = scores; row < scores + rows * Columns; row += Columns) {
      LAZULITE_INDEPENDENT
      _Pragma("GCC unroll 2") for (int j = 0; j < Columns; ++j) visit(row[j], j);
    }
  };
  for_each_score([&](float& score, int j) { shifts[j] = kLarger(shifts[j], score); });
  for_each_score([&](float& score, int j) {
    score = math::exp_nonpositive(score - shifts[j]);
    totals[j] += score;
  });
  for (float& total : totals) total = total == 0 ? 0 : 1 / total;
  for_each_score([&](float& score, int j) { score *= totals[j]; });
}

}  // namespace

void attend_to_all(const WholeHead& head, float* room) {
  for (int64_t first = 0; first < head.queries.rows; first += 2 * kVector) {
    const Matrix queries = head.queries.row_block(first, 2 * kVector);
    const int64_t columns = round_up(queries.rows, kVector);
    const Matrix across = Matrix::dense(room, queries.columns, columns);
    const Matrix scores = Matrix::dense(room + queries.columns * columns, head.keys.rows, columns);
    transpose_queries(across, queries, head.scale);
    multiply_in_place(scores, head.keys, across);
    const auto softmax =
        columns > kVector ? softmax_columns<2 * kVector> : softmax_columns<kVector>;
    softmax(scores.as<float>(), scores.rows);
    multiply_in_place(head.result.row_block(first, queries.rows),
                      scores.transposed().row_block(0, queries.rows), head.values);
  }
}

}  // namespace lazulite::cpu::LAZULITE_ISA::attending
