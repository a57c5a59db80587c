#pragma once

#include "cpu/instruction_set.h"

namespace lazulite::cpu {

// What one head has at each step: a run of contiguous elements.
template <typename T>
struct Steps {
  T* data;
  int64_t stride;

  T* operator[](int64_t step) const { return data + step * stride; }
};

// One head of one sequence. Its state S is a row-major matrix of `features` by `width`, and a step
// is: S = decay S; u = rate (v - k S), or just v without a rate; S += outer(k, u); y = q S.
// The same struct holds the cotangents of all these.
template <typename T>
struct Head {
  int64_t steps, features, width;
  // Whether each row of S has a decay of its own.
  bool decays_by_feature;
  // The rate's data may be null.
  Steps<T> q, k, v, decay, rate, y;
  // The state before the first step and after the last. They may be the same memory.
  T *first, *last;
};

template <typename T>
struct RecurrenceLoops {
  // The columns of a state do not affect each other, and are taken in bands of up to this many.
  int64_t band;

  // Sets `y` and `last`, for at least one step. `scratch` has room for a band of a state. A step's
  // bits do not depend on the number of steps.
  void (*advance)(const Head<T>& head, T* scratch, bool bypasses_caches);
  // From the cotangents' `y` and `last`, sets their `v` and `first`, and adds to the others. It
  // keeps the state before each chunk of steps, and those within one chunk, so `scratch` has room
  // for `ceil(steps / chunk) + chunk` bands.
  void (*pull_back)(const Head<T>& head, const Head<T>& cotangents, T* scratch, int64_t chunk);
  // out[i] is the sum of rows[tap][i] * weights[tap][i] over the taps, in their order.
  void (*weigh_taps)(T* out, const T* const* rows, const T* const* weights, int64_t taps,
                     int64_t count);
};

}  // namespace lazulite::cpu
