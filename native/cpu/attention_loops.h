#pragma once

#include "cpu/instruction_set.h"

namespace lazulite::cpu {

// The loops take at most this many keys at a time.
inline constexpr int64_t kChunkKeys = 128;
inline constexpr int kCacheLine = 64;
// The scale and the bias that follow a run of codes.
inline constexpr int64_t kTrailerBytes = 4;

// Where each of a chunk's keys or values starts. The entries past `count` repeat the last one.
struct Starts {
  const std::byte* of[kChunkKeys];
  int64_t count;
};

// Decoding waits for memory, which a core reads faster in several sequential streams than in one.
inline constexpr int kStreams = 4;

// Prefetches a chunk's keys or values in that order. As a local, it stays in registers.
class Prefetcher {
 public:
  explicit Prefetcher(const Starts& starts)
      : starts_(starts.of), spacing_(uint64_t(starts.count + kStreams - 1) / kStreams) {}

  [[gnu::always_inline]] void prefetch(uint64_t turn, int64_t offset) const {
    __builtin_prefetch(starts_[turn % kStreams * spacing_ + turn / kStreams] + offset);
  }
  // One from each stream.
  [[gnu::always_inline]] void prefetch_round(uint64_t round, int64_t offset) const {
    for (int stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(starts_[stream * spacing_ + round] + offset);
    }
  }

 private:
  const std::byte* const* starts_;
  uint64_t spacing_;
};

// Keys or values, wherever they lie. Each is a run of `width` elements. Those of uint8 are
// codes, and a scale and a bias in bfloat16 follow them.
struct Scattered {
  const Starts& starts;
  // What the caller will read next, which is prefetched as these are read.
  Prefetcher upcoming;
  int64_t width;
  Dtype dtype;
};

// What some rows have gathered from some keys. For each row, `totals` has the sum of
// exp(score - shift), and `values` the sum of the values under those weights.
template <typename T>
struct PartialSoftmax {
  T *values, *shifts, *totals;
  int64_t rows, pitch;
};

// The room for one query of `CodedLoops`, with any instruction set.
constexpr int64_t rounded_query_words(int64_t width) { return width / 2 + 36; }

// In the place of `score` and `weigh`, for keys and values of uint8. Both are padded as scores are.
struct CodedLoops {
  void (*round_queries)(int32_t* rounded, const float* queries, int64_t rows, int64_t width);
  void (*score)(float* scores, const int32_t* queries, int64_t rows, const Scattered& keys);
  void (*weigh)(const PartialSoftmax<float>& part, const float* weights, const Scattered& values);
};

// One head of one sequence, in float32. Its rows are contiguous, and fill whole vectors.
struct WholeHead {
  Matrix result, queries, keys, values;
  float scale;
};

// The loops of attention's forward pass. In each, a row's result has the same bits whatever the
// other rows are, and keys of weight zero before or after its own change nothing.
template <typename T>
struct AttentionLoops {
  static constexpr int64_t kMaxRows = 96;
  // Rows of scores and of values are padded to a multiple of this.
  int64_t lanes;

  // The dense matrix of each query's product with each key.
  void (*score)(T* scores, const T* queries, int64_t rows, const Scattered& keys);
  // Replaces each score by `limit * tanh(score / limit)`.
  void (*cap)(T* scores, int64_t count, T limit);
  // Turns rows of `count` scores into weights, and sets the part's shifts and totals.
  void (*exponentiate)(const PartialSoftmax<T>& part, T* scores, int64_t count);
  // Sets the part's values, from rows of weights that lie `stride` apart.
  void (*weigh)(const PartialSoftmax<T>& part, const T* weights, int64_t stride,
                const Scattered& values);
  void (*merge)(const PartialSoftmax<T>& whole, const PartialSoftmax<T>& part);
  // Both are null for double.
  const CodedLoops* coded;
  // All of the above, with no key hidden. `room` has two vectors for each feature and each key.
  void (*attend_to_all)(const WholeHead& head, float* room) = nullptr;
};

}  // namespace lazulite::cpu
