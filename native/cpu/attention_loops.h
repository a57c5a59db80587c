#pragma once

#include "cpu/instruction_set.h"

namespace lazulite::cpu {

// Keys or values, wherever they lie: vector i has `width` contiguous elements, and starts
// `slots[i] * stride` elements after `data`.
struct Slots {
  const std::byte* data;
  Dtype dtype;
  int64_t stride, width;
  const int64_t* slots;
  int64_t count;

  template <typename Stored>
  const Stored* at(int64_t index) const {
    return reinterpret_cast<const Stored*>(data) + slots[index] * stride;
  }
};

// What some rows have gathered from some keys. For each row, `totals` has the sum of
// exp(score - shift), and `values` the sum of the values under those weights.
template <typename T>
struct PartialSoftmax {
  T *values, *shifts, *totals;
  int64_t rows, pitch;
};

// The loops of attention's forward pass. In each, a row's result has the same bits whatever the
// other rows are, and keys of weight zero before or after its own change nothing.
template <typename T>
struct AttentionLoops {
  static constexpr int64_t kMaxRows = 96;
  // Rows of scores and of values are padded to a multiple of this.
  int64_t lanes;

  // The dense matrix of each query's product with each key.
  void (*score)(T* scores, const T* queries, int64_t rows, const Slots& keys);
  // Turns rows of `count` scores into weights, and sets the part's shifts and totals.
  void (*exponentiate)(const PartialSoftmax<T>& part, T* scores, int64_t count);
  // Sets the part's values, from rows of weights that lie `stride` apart.
  void (*weigh)(const PartialSoftmax<T>& part, const T* weights, int64_t stride,
                const Slots& values);
  void (*merge)(const PartialSoftmax<T>& whole, const PartialSoftmax<T>& part);
};

}  // namespace lazulite::cpu
