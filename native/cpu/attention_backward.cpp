#include "cpu/attention.h"
#include "cpu/attention_loops.h"
#include "cpu/gemm.h"

namespace lazulite::cpu {
namespace {

using namespace attending;

constexpr int64_t kBlockRows = 96;

// Computes each block's probabilities again, so that the forward pass need keep none of them.
template <typename T>
class Backward : public DenseProblem<T> {
  using Problem = DenseProblem<T>;

 public:
  explicit Backward(const Call& call)
      : Problem(call, call.input(1), call.input(2)),
        call_(call),
        key_sums_(wide_target(call.output(1))),
        value_sums_(wide_target(call.output(2))) {}

  // One thread takes a whole key head, since all of its rows add to the same keys and values.
  void run() const {
    std::fill_n(key_sums_.as<T>(), key_sums_.size(), T(0));
    std::fill_n(value_sums_.as<T>(), value_sums_.size(), T(0));
    const int64_t scores = this->q.size(2) * this->group * this->k.size(2);
    const auto run_heads = [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        for_each_piece(this->head(index), kBlockRows,
                       [&](const Block& block) { run_block(block); });
      }
    };
    parallel_ranges(this->head_count(), 3 * scores * this->work_per_score(), run_heads);
    cast_into(call_.output(1), key_sums_);
    cast_into(call_.output(2), value_sums_);
  }

 private:
  void run_block(const Block& block) const {
    const Keys keys = seen_by_any(*this, block);
    const int64_t rows = block.rows, count = keys.count();
    const int64_t key_width = this->k.size(3), value_width = this->v.size(3);
    const Scratch<T> queries(rows * key_width), cotangents(rows * value_width);
    const Scratch<T> probabilities(rows * count), gradients(rows * count);
    const int64_t capped = this->softcap ? rows * count : 0;
    const Scratch<T> slopes(capped);
    const Matrix query_rows = Matrix::dense(queries.data(), rows, key_width);
    const Matrix cotangent_rows = Matrix::dense(cotangents.data(), rows, value_width);
    const Matrix score_gradients = Matrix::dense(gradients.data(), rows, count);
    this->load_rows(queries.data(), this->q, block, this->scale);
    this->load_rows(cotangents.data(), call_.input(3), block, 1);

    const Matrix weights = score(probabilities.data(), slopes.data(), queries.data(), block, keys);
    multiply_here<T>(score_gradients, cotangent_rows, rows_of(this->v, block, keys).transposed(),
                     false);
    for (int64_t row = 0; row < rows; ++row) {
      through_softmax(&probabilities[row * count], &gradients[row * count], count,
                      this->initial_total(block, row));
    }
    for (int64_t i = 0; i < capped; ++i) gradients[i] *= slopes[i];
    multiply_here<T>(rows_of(value_sums_, block, keys), weights.transposed(), cotangent_rows, true);
    multiply_here<T>(rows_of(key_sums_, block, keys), score_gradients.transposed(), query_rows,
                     true);

    // The queries are no longer needed, and their cotangents take their place.
    multiply_here<T>(query_rows, score_gradients, rows_of(this->k, block, keys), false);
    for (int64_t row = 0; row < rows; ++row) {
      this->store_row(call_.output(0), block, row, &queries[row * key_width], this->scale);
    }
  }

  // Some rows of `k` or `v`, or of a tensor of their shape.
  static Matrix rows_of(const Tensor& tensor, const Block& block, Keys keys) {
    return matrix_at(tensor, head_offset(tensor, block)).row_block(keys.begin, keys.count());
  }

  // The masked scores of the block's scaled queries, as a dense matrix.
  Matrix score(T* scores, T* slopes, const T* queries, const Block& block, Keys keys) const {
    const Matrix result = Matrix::dense(scores, block.rows, keys.count());
    multiply_here<T>(result, Matrix::dense(queries, block.rows, this->q.size(3)),
                     rows_of(this->k, block, keys).transposed(), false);
    if (this->softcap) cap(scores, slopes, block.rows * keys.count());
    for (int64_t row = 0; row < block.rows; ++row, scores += keys.count()) {
      this->apply_mask(scores, block, row, keys);
      hide_unseen(scores, keys, this->seen_by(block, row));
    }
    return result;
  }

  // Caps the scores, and gives the derivative of each.
  void cap(T* scores, T* slopes, int64_t count) const {
    loops().attention.of<T>().cap(scores, count, this->softcap);
    const T reciprocal = 1 / this->softcap;
    for (int64_t i = 0; i < count; ++i) {
      const T tanh = scores[i] * reciprocal;
      slopes[i] = 1 - tanh * tanh;
    }
  }

  // Turns a row of scores into probabilities, and their cotangents into those of the scores.
  static void through_softmax(T* scores, T* gradients, int64_t count, Exponentials<T> sink) {
    const RowLoops<T>& kernels = loops().rows.of<T>();
    const auto [shift, sum] = Exponentials<T>::of(scores, scores, count, sink.shift);
    const T total = sum + sink.sum * (sink.shift == shift ? 1 : std::exp(sink.shift - shift));
    kernels.scale(scores, scores, Problem::reciprocal(total), count);
    const T expected = kernels.dot(scores, gradients, count);
    kernels.normalize(gradients, gradients, {expected, 1}, scores, nullptr, count);
  }

  const Call& call_;
  const Tensor key_sums_, value_sums_;
};

}  // namespace

void attention_backward(const Call& call) {
  for (Tensor* output : call.outputs) output->allocate();
  dispatch_real(call.output().dtype, [&]<typename T>() { Backward<T>(call).run(); });
}

}  // namespace lazulite::cpu
