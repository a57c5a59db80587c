#pragma once

#include "cpu/rows.h"
#include "runtime/refusals.h"

// What attention's kernels share. They work on blocks of rows, where the rows of a key head are its
// queries, step by step, with the heads of its group side by side. So each key and value is read
// once for the whole group.
namespace lazulite::cpu::attending {

struct Block {
  int64_t sequence, key_head, first_row, rows;
};

// A range of positions.
struct Keys {
  int64_t begin, end;

  int64_t count() const { return end - begin; }
  Keys within(Keys other) const {
    return {std::clamp(begin, other.begin, other.end), std::clamp(end, other.begin, other.end)};
  }
};

// Where the block's head starts in `k` or `v`, or in a tensor of their shape.
inline int64_t head_offset(const Tensor& tensor, const Block& block) {
  return block.sequence * tensor.stride(0) + block.key_head * tensor.stride(1);
}

// In one row's scores of `keys`, hides those that the row does not see.
template <typename T>
void hide_unseen(T* scores, Keys keys, Keys seen) {
  seen = seen.within(keys);
  std::fill(scores, scores + (seen.begin - keys.begin), -INFINITY);
  std::fill(scores + (seen.end - keys.begin), scores + keys.count(), -INFINITY);
}

// The keys that at least one row of the block sees.
template <typename Problem>
Keys seen_by_any(const Problem& problem, const Block& block) {
  return {problem.seen_by(block, 0).begin, problem.seen_by(block, block.rows - 1).end};
}

// Tensors of the shape (sequences, heads, steps, features), and how to reach their rows.
template <typename T>
class Operands {
 public:
  Operands(Tensor q, Tensor k, Tensor v, const Tensor* sinks, double scale, double softcap)
      : q(std::move(q)),
        k(std::move(k)),
        v(std::move(v)),
        scale(scale),
        softcap(softcap),
        group(this->q.size(1) / this->k.size(1)) {
    if (sinks) sinks_ = row_major(*sinks, dtype_of<T>);
  }

  // For one row and one key, in elements of a cheap op.
  int64_t work_per_score() const { return (q.size(3) + v.size(3) + 16) / 4; }

  // Where a row lies in a tensor whose first three axes are those of `q`.
  std::byte* row_in(const Tensor& tensor, const Block& block, int64_t row) const {
    return tensor.at(block.sequence * tensor.stride(0) + head_of(block, row) * tensor.stride(1) +
                     step_of(block, row) * tensor.stride(2));
  }

  void load_rows(T* target, const Tensor& source, const Block& block, T factor) const {
    const int64_t width = source.size(3);
    for (int64_t row = 0; row < block.rows; ++row) {
      widen(target + row * width, row_in(source, block, row), source, width);
    }
    loops().rows.of<T>().scale(target, target, factor, block.rows * width);
  }

  // Scales the row in place, too.
  void store_row(const Tensor& target, const Block& block, int64_t row, T* values, T factor) const {
    const int64_t width = target.size(3);
    loops().rows.of<T>().scale(values, values, factor, width);
    loops().elementwise.cast(dtype_of<T>, target.dtype)(row_in(target, block, row), width, values);
  }

  // The softmax of a row before any key: empty, or holding its sink.
  Exponentials<T> initial_total(const Block& block, int64_t row) const {
    if (!sinks_.data) return {-INFINITY, 0};
    const T sink = sinks_.as<T>()[head_of(block, row)];
    return {sink, sink == -INFINITY ? T(0) : T(1)};
  }

  // A row that sees nothing gives zeros.
  static T reciprocal(T sum) { return sum == 0 ? 0 : 1 / sum; }

  const Tensor q, k, v;
  // A cap of 0 is none.
  const T scale, softcap;
  const int64_t group;

 protected:
  int64_t step_of(const Block& block, int64_t row) const { return (block.first_row + row) / group; }
  int64_t head_of(const Block& block, int64_t row) const {
    return block.key_head * group + (block.first_row + row) % group;
  }

  // Reads `count` elements along the last axis of `source`, starting at `first`.
  static void widen(T* target, const std::byte* first, const Tensor& source, int64_t count) {
    const Loop cast = loops().elementwise.cast(source.dtype, dtype_of<T>);
    const int64_t stride = source.stride(3);
    if (stride == 1) return cast(target, count, first);
    for (int64_t i = 0; i < count; ++i)
      cast(target + i, 1, first + i * stride * size_of(source.dtype));
  }

 private:
  Tensor sinks_;
};

// Sequences of equally many queries, each with its keys in order.
template <typename T>
class DenseProblem : public Operands<T> {
 public:
  using Operands<T>::q, Operands<T>::k;

  DenseProblem(const Call& call, Tensor keys, Tensor values)
      : Operands<T>(call.input(0), std::move(keys), std::move(values), optionals_of(call).sinks,
                    call.arguments<args::Attention>().scale,
                    call.arguments<args::Attention>().softcap),
        settings_(call.arguments<args::Attention>()) {
    const auto [mask, sinks, lengths] = optionals_of(call);
    if (mask) mask_ = mask->broadcast_to({q.size(0), q.size(1), q.size(2), k.size(2)});
    if (lengths) lengths_ = as_indices(*lengths);
    for (int64_t sequence = 0; sequence < q.size(0); ++sequence) {
      if (length_of(sequence) < 0 || length_of(sequence) > k.size(2)) {
        refuse_length(length_of(sequence), k.size(2));
      }
    }
  }

  int64_t head_count() const { return k.size(0) * k.size(1); }
  // All the rows of one of those heads.
  Block head(int64_t index) const {
    return {index / k.size(1), index % k.size(1), 0, q.size(2) * this->group};
  }

  Keys seen_by(const Block& block, int64_t row) const {
    const int64_t length = length_of(block.sequence), window = settings_.window;
    const int64_t own = length - q.size(2) + this->step_of(block, row);
    const int64_t everything = length + q.size(2);
    const int64_t reach = window > 0 ? std::min(window, everything) : everything;
    return Keys{own - reach + 1, own + (settings_.causal ? 1 : reach)}.within({0, length});
  }

  // Calls `visit(first slot, count)` on each span of consecutive slots that the keys lie in.
  template <typename Visit>
  void for_each_span(const Block&, Keys keys, Visit visit) const {
    visit(keys.begin, keys.count());
  }

  void apply_mask(T* scores, const Block& block, int64_t row, Keys keys) const {
    if (!settings_.has_mask) return;
    constexpr int64_t kPiece = 256;
    const std::byte* first = this->row_in(mask_, block, row);
    T values[kPiece];
    for (int64_t key = keys.begin; key < keys.end; key += kPiece, scores += kPiece) {
      const int64_t count = std::min(kPiece, keys.end - key);
      this->widen(values, first + key * mask_.stride(3) * size_of(mask_.dtype), mask_, count);
      if (mask_.dtype == Dtype::Bool) {
        for (int64_t i = 0; i < count; ++i) scores[i] = values[i] != 0 ? scores[i] : -INFINITY;
      } else {
        for (int64_t i = 0; i < count; ++i) scores[i] += values[i];
      }
    }
  }

 private:
  static args::Attention::Optionals<Tensor> optionals_of(const Call& call) {
    return call.arguments<args::Attention>().optionals<Tensor>(call.inputs);
  }
  int64_t length_of(int64_t sequence) const {
    if (!settings_.has_length) return k.size(2);
    return lengths_.as<int64_t>()[lengths_.size() == 1 ? 0 : sequence];
  }

  const args::Attention& settings_;
  Tensor mask_, lengths_;
};

// Calls `visit` on each piece of at most `most_rows` rows.
template <typename Visit>
void for_each_piece(const Block& whole, int64_t most_rows, Visit visit) {
  for (int64_t row = 0; row < whole.rows; row += most_rows) {
    visit(Block{whole.sequence, whole.key_head, whole.first_row + row,
                std::min(most_rows, whole.rows - row)});
  }
}

}  // namespace lazulite::cpu::attending
