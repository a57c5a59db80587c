#include "cpu/attention.h"

namespace lazulite::cpu {
namespace {

// The scores of a block of rows against one chunk of keys fit the second-level cache.
constexpr int64_t kBlockRows = 96;
constexpr int64_t kChunkKeys = 384;

// Takes the keys a chunk at a time, keeping each row's softmax as a running shift and sum, so that
// memory does not grow with the product of the lengths.
template <typename T>
class Forward : AttentionProblem<T> {
  using Problem = AttentionProblem<T>;
  using Block = typename Problem::Block;
  using Keys = typename Problem::Keys;
  using Total = Exponentials<T>;

 public:
  explicit Forward(const Call& call)
      : Problem(call),
        result_(call.output()),
        width_(result_.size(3)),
        block_rows_(std::min(kBlockRows, this->rows_per_head())),
        blocks_per_head_(ceil_div(this->rows_per_head(), block_rows_)) {}

  void run() const {
    const int64_t blocks = this->head_count() * blocks_per_head_;
    const int64_t block_work = std::max<int64_t>(block_rows_, 8) * this->work_per_row();
    const int64_t threads = thread_count();
    // Decoding has too few blocks to share out evenly, so their keys are split as well.
    const bool is_uneven = blocks < 4 * threads && blocks % threads != 0;
    if (is_uneven && piece_count(blocks * threads, block_work / threads) > 1) {
      return run_split(blocks, threads);
    }
    const auto run_block = [&](int64_t index) {
      const Block block = block_at(index);
      const Scratch<T> sums(block.rows * width_);
      const Scratch<Total> totals(block.rows);
      attend(sums.data(), totals.data(), block, this->visible(block));
      finish(sums.data(), totals.data(), block, 1);
    };
    if (piece_count(blocks, block_work) > 1) return parallel_for(blocks, run_block);
    for (int64_t index = 0; index < blocks; ++index) run_block(index);
  }

 private:
  // Late rows first: under a causal mask they take longest.
  Block block_at(int64_t index) const {
    const int64_t place = blocks_per_head_ - 1 - index / this->head_count();
    return this->block(index % this->head_count(), place * block_rows_, block_rows_);
  }

  void run_split(int64_t blocks, int64_t parts) const {
    const Scratch<T> sums(blocks * parts * block_rows_ * width_);
    const Scratch<Total> totals(blocks * parts * block_rows_);
    parallel_for(blocks * parts, [&](int64_t task) {
      const Block block = block_at(task / parts);
      const Keys all = this->visible(block);
      const auto boundary = [&](int64_t part) { return all.begin + all.count() * part / parts; };
      attend(&sums[task * block_rows_ * width_], &totals[task * block_rows_], block,
             {boundary(task % parts), boundary(task % parts + 1)});
    });
    for (int64_t index = 0; index < blocks; ++index) {
      const int64_t first = index * parts * block_rows_;
      finish(&sums[first * width_], &totals[first], block_at(index), parts);
    }
  }

  // Each row's values, weighted by the exponentials of its scores, and the total of those.
  void attend(T* sums, Total* totals, const Block& block, Keys keys) const {
    const Scratch<T> queries(block.rows * this->q.size(3));
    const Scratch<T> weights(block.rows * std::min(kChunkKeys, keys.count()));
    this->load_rows(queries.data(), this->q, block, this->settings.scale);
    std::fill_n(sums, block.rows * width_, T(0));
    std::fill_n(totals, block.rows, Total{-INFINITY, 0});

    for (int64_t begin = keys.begin; begin < keys.end; begin += kChunkKeys) {
      const Keys chunk{begin, std::min(begin + kChunkKeys, keys.end)};
      const Matrix scores = this->score(weights.data(), queries.data(), block, chunk);
      for (int64_t row = 0; row < block.rows; ++row) {
        T* own = &weights[row * chunk.count()];
        const Total more = Total::of(own, own, chunk.count(), totals[row].shift);
        if (begin != keys.begin) {
          const T kept = Problem::rescaling(totals[row].shift, more.shift);
          loops().rows.of<T>().scale(sums + row * width_, sums + row * width_, kept, width_);
          totals[row].sum *= kept;
        }
        totals[row] = {more.shift, totals[row].sum + more.sum};
      }
      multiply_here<T>(Matrix::dense(sums, block.rows, width_), scores,
                       Problem::rows_of(this->v, block, chunk), true);
    }
  }

  // Merges the parts of each row, and divides by the total.
  void finish(T* sums, const Total* totals, const Block& block, int64_t parts) const {
    for (int64_t row = 0; row < block.rows; ++row) {
      const auto place = [&](int64_t part) { return part * block_rows_ + row; };
      const Total initial = this->initial_total(block, row);
      T shift = initial.shift;
      for (int64_t part = 0; part < parts; ++part)
        shift = std::max(shift, totals[place(part)].shift);
      T total = initial.sum == 0 ? 0 : Problem::rescaling(initial.shift, shift);
      T* merged = sums + row * width_;
      for (int64_t part = 0; part < parts; ++part) {
        const T factor = Problem::rescaling(totals[place(part)].shift, shift);
        const T* values = sums + place(part) * width_;
        total += factor * totals[place(part)].sum;
        for (int64_t i = 0; i < width_; ++i)
          merged[i] = (part > 0 ? merged[i] : 0) + factor * values[i];
      }
      this->store_row(result_, block, row, merged, Problem::reciprocal(total));
    }
  }

  const Tensor& result_;
  const int64_t width_, block_rows_, blocks_per_head_;
};

}  // namespace

void attention(const Call& call) {
  call.output().allocate();
  if (call.output().size() == 0) return;
  dispatch_real(call.output().dtype, [&]<typename T>() { Forward<T>(call).run(); });
}

}  // namespace lazulite::cpu
