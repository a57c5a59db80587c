#pragma once

#include <vector>

#include "cpu/attention.h"
#include "cpu/attention_loops.h"
#include "runtime/interrupt.h"

namespace lazulite::cpu::attending {

// The loops read each key and each value as one run of memory.
inline Tensor with_contiguous_features(const Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : row_major(tensor);
}

// Takes the keys a chunk at a time, so that memory does not grow with the product of the lengths.
//
// A row's result has the same bits in any block and on any number of threads: chunks start at fixed
// positions, each gives a partial softmax of its own, and those are merged first to last.
//
// A `Problem` is `Operands` that also say which keys each row sees, and in which slots they lie.
template <typename T, typename Problem>
class Forward {
  using Part = PartialSoftmax<T>;
  using Start = const std::byte*;
  static constexpr int64_t kMaxRows = AttentionLoops<T>::kMaxRows;
  // The parts of a block with no more rows than this take less memory than its keys and values.
  static constexpr int64_t kFewRows = kMaxRows / 2;
  static constexpr bool kTakesCodes = std::is_same_v<T, float>;

  // Some of a block's keys.
  struct Task {
    Block block;
    Keys keys;
    // Where it leaves the part of each chunk, if other tasks take the block's other keys.
    T* parts = nullptr;

    int64_t first_chunk() const { return keys.begin / kChunkKeys; }
    int64_t chunk_count() const {
      return keys.count() > 0 ? ceil_div(keys.end, kChunkKeys) - first_chunk() : 0;
    }
    // The keys in its own chunks from `begin` to `end`.
    Keys chunks(int64_t begin, int64_t end) const {
      const int64_t first = first_chunk();
      return Keys{(first + begin) * kChunkKeys, (first + end) * kChunkKeys}.within(keys);
    }
    // Reading a key costs as much as several rows' products with it.
    int64_t cost() const { return (block.rows + 5) * keys.count(); }
  };

  struct Chunk {
    Keys own;
    // Widened to whole vectors. The added keys repeat the nearest one, and are hidden.
    Keys padded;
    // Of the padded keys, and of the own values, or the padded ones if they are codes.
    Starts keys, values;
  };

 public:
  Forward(const Problem& problem, const Tensor& result)
      : problem_(problem),
        result_(result),
        kernels_(loops().attention.of<T>()),
        pitch_(round_up(result.size(3), kernels_.lanes)),
        is_coded_(problem.k.dtype == Dtype::UInt8),
        lead_(problem.k.size(3) > problem.q.size(3) + kTrailerBytes
                  ? problem.q.size(3) - result.size(3)
                  : 0) {}

  void run() const {
    std::vector<Task> tasks = whole_blocks();
    int64_t cost = 0;
    for (const Task& task : tasks) cost += task.cost();
    if (thread_count() > 1 && cost >= kParallelWork / problem_.work_per_score()) {
      return run_on_threads(std::move(tasks), cost);
    }
    for (const Task& task : tasks) attend(task);
  }

 private:
  std::vector<Task> whole_blocks() const {
    const int64_t all_rows = product(result_.shape, 0, 3);
    const int64_t most_rows = all_rows >= kMaxRows * thread_count() ? kMaxRows : kFewRows;
    std::vector<Task> tasks;
    tasks.reserve(problem_.head_count());
    for (int64_t index = 0; index < problem_.head_count(); ++index) {
      for_each_piece(problem_.head(index), most_rows, [&](const Block& block) {
        tasks.push_back({block, seen_by_any(problem_, block)});
      });
    }
    return tasks;
  }

  // Decoding has few blocks, and one may be far longer than the rest. All threads share those.
  void run_on_threads(std::vector<Task> tasks, int64_t cost) const {
    const int64_t threads = thread_count();
    const int64_t count = std::ssize(tasks),
                  longest = std::ranges::max(tasks, {}, &Task::cost).cost();
    const bool is_even = count % threads == 0 && longest * count <= cost + cost / 8;
    const auto is_for_one_thread = [&](const Task& task) {
      return is_even || task.block.rows > kFewRows || task.chunk_count() < 2 ||
             task.cost() < cost / (4 * threads);
    };
    const auto first_shared = std::partition(tasks.begin(), tasks.end(), is_for_one_thread);
    std::vector<Task> shared(first_shared, tasks.end());
    tasks.erase(first_shared, tasks.end());

    int64_t room = 0;
    for (const Task& task : shared) room += task.chunk_count() * part_size(task.block);
    const Scratch<T> parts(room);
    T* next = parts.data();
    for (Task& task : shared) {
      task.parts = next;
      const int64_t chunks = task.chunk_count(), shares = std::min(chunks, threads);
      for (int64_t i = 0; i < shares; ++i) {
        const Keys keys = task.chunks(chunks * i / shares, chunks * (i + 1) / shares);
        tasks.push_back({task.block, keys, next});
        next += tasks.back().chunk_count() * part_size(task.block);
      }
    }

    // The longest go first, so that the threads finish together.
    std::ranges::sort(tasks, std::greater(), &Task::cost);
    parallel_for(std::ssize(tasks), [&](int64_t index) { attend(tasks[index]); });
    for (const Task& task : shared) {
      const Scratch<T> whole(part_size(task.block));
      finish(task, whole.data(), [&](int64_t chunk) { return stored_part(task, chunk); });
    }
  }

  void attend(const Task& task) const {
    const Block& block = task.block;
    const int64_t count = task.chunk_count();
    // The one at hand and the next, in turns.
    Chunk chunks[2];
    if (count > 0) {
      locate(chunks[0], block, task.chunks(0, 1));
      prefetch_keys(chunks[0]);
    }
    const int64_t size = part_size(block), score_count = block.rows * kChunkKeys;
    const int64_t width = problem_.q.size(3);
    const int64_t query_size = width + (is_coded_ ? rounded_query_size() : 0);
    const Scratch<T> room(2 * size + score_count + block.rows * query_size);
    T* const scores = &room[2 * size];
    const T* const queries = load_queries(scores + score_count, block);
    Keys seen[kMaxRows];
    for (int64_t row = 0; row < block.rows; ++row) seen[row] = problem_.seen_by(block, row);

    InterruptPacer pacer;
    const auto compute = [&](int64_t index) {
      pacer.advance(score_count * problem_.work_per_score());
      Chunk &chunk = chunks[index % 2], &next = chunks[(index + 1) % 2];
      const bool is_last = index + 1 == count;
      if (!is_last) locate(next, block, task.chunks(index + 1, index + 2));
      const Part part = task.parts ? stored_part(task, index) : part_at(&room[size], block);
      score(scores, queries, seen, block, chunk);
      kernels_.exponentiate(part, scores, chunk.padded.count());
      weigh(part, scores, chunk, is_last ? chunk.values : next.keys);
      return part;
    };
    if (!task.parts) return finish(task, room.data(), compute);
    for (int64_t index = 0; index < count; ++index) compute(index);
  }

  // Returns where they lie in `room`, in the form that `score` takes.
  const T* load_queries(T* room, const Block& block) const {
    problem_.load_rows(room, problem_.q, block, problem_.scale);
    if constexpr (kTakesCodes) {
      if (is_coded_) {
        T* const rounded = room + block.rows * problem_.q.size(3);
        round_queries(reinterpret_cast<int32_t*>(rounded), room, block.rows);
        return rounded;
      }
    }
    return room;
  }

  int64_t rounded_query_size() const {
    return rounded_query_words(problem_.q.size(3) - lead_) +
           (lead_ ? rounded_query_words(lead_) : 0);
  }

  // With two runs of codes, all the rows' features for the first come before those for the second.
  void round_queries(int32_t* rounded, const float* queries, int64_t rows) const {
    const int64_t width = problem_.q.size(3), rest = width - lead_;
    const auto round = kernels_.coded->round_queries;
    if (!lead_) return round(rounded, queries, rows, width);
    int32_t* const second = rounded + rows * rounded_query_words(lead_);
    for (int64_t row = 0; row < rows; ++row, queries += width) {
      round(rounded + row * rounded_query_words(lead_), queries, 1, lead_);
      round(second + row * rounded_query_words(rest), queries + lead_, 1, rest);
    }
  }

  void score_codes(float* scores, const int32_t* queries, int64_t rows,
                   const Scattered& keys) const {
    const auto score = kernels_.coded->score;
    if (!lead_) return score(scores, queries, rows, keys);
    score(scores, queries, rows, {keys.starts, keys.upcoming, lead_, keys.dtype});
    Starts second = keys.starts;
    for (Start& start : second.of) start += lead_ + kTrailerBytes;
    const Scratch<float> more(rows * second.count);
    score(more.data(), queries + rows * rounded_query_words(lead_), rows,
          {second, keys.upcoming, keys.width - lead_, keys.dtype});
    for (int64_t i = 0; i < rows * second.count; ++i) scores[i] += more[i];
  }

  void locate(Chunk& chunk, const Block& block, Keys keys) const {
    const int64_t before = keys.begin % kernels_.lanes;
    chunk.own = keys;
    chunk.padded = {keys.begin - before, round_up(keys.end, kernels_.lanes)};
    chunk.keys.count = chunk.padded.count();
    chunk.values.count = is_coded_ ? chunk.keys.count : keys.count();
    const int64_t values_before = is_coded_ ? before : 0;
    Start *next_key = chunk.keys.of + before, *next_value = chunk.values.of + values_before;
    problem_.for_each_span(block, keys, [&](int64_t slot, int64_t count) {
      next_key = list_starts(next_key, problem_.k, block, slot, count);
      next_value = list_starts(next_value, problem_.v, block, slot, count);
    });
    std::fill_n(chunk.keys.of, before, chunk.keys.of[before]);
    std::fill_n(chunk.values.of, values_before, chunk.values.of[values_before]);
    std::fill(next_key, std::end(chunk.keys.of), next_key[-1]);
    std::fill(next_value, std::end(chunk.values.of), next_value[-1]);
  }

  [[gnu::always_inline]] void prefetch_keys(const Chunk& chunk) const {
    const int64_t bytes = problem_.k.size(3) * size_of(problem_.k.dtype);
    const Prefetcher keys(chunk.keys);
    for (int64_t turn = 0; turn < chunk.keys.count; ++turn) {
      for (int64_t offset = 0; offset < bytes; offset += kCacheLine) keys.prefetch(turn, offset);
    }
  }

  void score(T* scores, const T* queries, const Keys* seen, const Block& block,
             const Chunk& chunk) const {
    const Scattered keys{chunk.keys, Prefetcher(chunk.values), problem_.q.size(3),
                         problem_.k.dtype};
    if (!is_coded_) {
      kernels_.score(scores, queries, block.rows, keys);
    } else if constexpr (kTakesCodes) {
      score_codes(scores, reinterpret_cast<const int32_t*>(queries), block.rows, keys);
    }
    if (problem_.softcap) kernels_.cap(scores, block.rows * chunk.padded.count(), problem_.softcap);
    for (int64_t row = 0; row < block.rows; ++row, scores += chunk.padded.count()) {
      problem_.apply_mask(scores + (chunk.own.begin - chunk.padded.begin), block, row, chunk.own);
      hide_unseen(scores, chunk.padded, seen[row]);
    }
  }

  void weigh(const Part& part, const T* weights, const Chunk& chunk, const Starts& upcoming) const {
    const Scattered values{chunk.values, Prefetcher(upcoming), result_.size(3), problem_.v.dtype};
    if (!is_coded_) {
      kernels_.weigh(part, weights + (chunk.own.begin - chunk.padded.begin), chunk.padded.count(),
                     values);
    } else if constexpr (kTakesCodes) {
      kernels_.coded->weigh(part, weights, values);
    }
  }

  // Merges the parts of all the block's chunks in `room`, and divides by the totals.
  template <typename PartOf>
  void finish(const Task& task, T* room, PartOf part_of) const {
    const Block& block = task.block;
    const Part whole = part_at(room, block);
    std::fill_n(whole.values, block.rows * pitch_, T(0));
    for (int64_t row = 0; row < block.rows; ++row) {
      const Exponentials<T> initial = problem_.initial_total(block, row);
      whole.shifts[row] = initial.shift;
      whole.totals[row] = initial.sum;
    }
    for (int64_t chunk = 0; chunk < task.chunk_count(); ++chunk) {
      kernels_.merge(whole, part_of(chunk));
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      problem_.store_row(result_, block, row, whole.values + row * pitch_,
                         Problem::reciprocal(whole.totals[row]));
    }
  }

  // Lists where consecutive slots of `k` or `v` start, and returns the end of the list.
  static Start* list_starts(Start* list, const Tensor& tensor, const Block& block, int64_t slot,
                            int64_t count) {
    const int64_t step = tensor.stride(2) * size_of(tensor.dtype);
    Start next = tensor.at(head_offset(tensor, block)) + slot * step;
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; ++i, next += step) list[i] = next;
    return list + count;
  }

  int64_t part_size(const Block& block) const {
    return round_up(block.rows * (pitch_ + 2), kernels_.lanes);
  }
  Part part_at(T* room, const Block& block) const {
    T* const shifts = room + block.rows * pitch_;
    return {room, shifts, shifts + block.rows, block.rows, pitch_};
  }
  Part stored_part(const Task& task, int64_t chunk) const {
    return part_at(task.parts + chunk * part_size(task.block), task.block);
  }

  const Problem& problem_;
  const Tensor& result_;
  const AttentionLoops<T>& kernels_;
  const int64_t pitch_;
  const bool is_coded_;
  // How many features the first of a key's two runs of codes has, or 0 if it has one run.
  const int64_t lead_;
};

}  // namespace lazulite::cpu::attending
