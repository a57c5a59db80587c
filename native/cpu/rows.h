#pragma once

#include <cmath>

#include "cpu/kernels.h"
#include "cpu/strided.h"

namespace lazulite::cpu {

inline int64_t row_count(const Type& type) { return product(type.shape, 0, type.rank() - 1); }

// One thread's access to the rows of a row-major tensor as T, through a buffer if it is narrower.
template <typename T>
class RowAccess {
 public:
  explicit RowAccess(const Tensor& tensor)
      : tensor_(tensor), width_(tensor.size(-1)), buffer_(is_direct() ? 0 : width_) {}

  const T* read(int64_t row) const {
    if (!is_direct()) {
      loops().elementwise.cast(tensor_.dtype, dtype_of<T>)(buffer_.data(), width_, start_of(row));
    }
    return target(row);
  }

  // Where to compute a row, which `write` then puts in place.
  T* target(int64_t row) const {
    return is_direct() ? reinterpret_cast<T*>(start_of(row)) : buffer_.data();
  }
  void write(int64_t row) const {
    if (!is_direct()) {
      loops().elementwise.cast(dtype_of<T>, tensor_.dtype)(start_of(row), width_, buffer_.data());
    }
  }

 private:
  bool is_direct() const { return tensor_.dtype == dtype_of<T>; }
  std::byte* start_of(int64_t row) const { return tensor_.at(row * width_); }

  const Tensor& tensor_;
  int64_t width_;
  Scratch<T> buffer_;
};

// A row's exponentials, each divided by exp(shift) so that none overflows.
template <typename T>
struct Exponentials {
  T shift, sum;

  // Stores them in `out`, which may be `x`. The shift is at least `floor`.
  static Exponentials of(T* out, const T* x, int64_t count, T floor = -INFINITY) {
    const RowLoops<T>& kernels = loops().rows.of<T>();
    const T shift = std::max(floor, kernels.max(x, count));
    // A row of -inf alone must give zeros, not the NaN of -inf - -inf.
    return {shift, kernels.exp_sum(out, x, shift == -INFINITY ? 0 : shift, count)};
  }
};

}  // namespace lazulite::cpu
