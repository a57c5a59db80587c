#pragma once

#include "base/tensor.h"
#include "cpu/instruction_set.h"

namespace lazulite::cpu {

// The last two axes of a tensor, `offset` elements in.
inline Matrix matrix_at(const Tensor& tensor, int64_t offset) {
  return {tensor.at(offset), tensor.dtype,      tensor.size(-2),
          tensor.size(-1),   tensor.stride(-2), tensor.stride(-1)};
}

// A view that does not own the memory.
inline Tensor tensor_of(const Matrix& matrix) {
  Tensor tensor({matrix.dtype, {matrix.rows, matrix.columns}});
  tensor.data = matrix.data;
  tensor.strides = {matrix.row_stride, matrix.column_stride};
  return tensor;
}

// A packed block fills half of a small second-level cache.
inline constexpr int64_t kPackedBytes = 256 << 10;
// Room for one. Each thread keeps its own, so that it stays in that thread's cache.
std::byte* packing_buffer();

// Has `compute` fill a matrix of T, which is `c` itself or is rounded into it afterwards.
template <typename T, typename Compute>
void compute_wide(const Matrix& c, Compute compute) {
  if (c.dtype == dtype_of<T>) return compute(c);
  const Scratch<T> sums(c.rows * c.columns);
  compute(Matrix::dense(sums.data(), c.rows, c.columns));
  const Loop narrow = loops().elementwise.cast(dtype_of<T>, c.dtype);
  for (int64_t i = 0; i < c.rows; ++i) narrow(c.at(i, 0), c.columns, &sums[i * c.columns]);
}

// Into how many pieces to cut `count` items that are streamed from memory. Each piece starts with
// cold streams, so there are no more of them than the threads need to finish together.
int64_t stream_count(int64_t count, int64_t item_bytes);

// c = a b, or c += a b, on the calling thread. `a` and `c` hold T, which is float or double, and
// `b` may hold a half type instead of float. The rows of `c` are contiguous.
template <typename T>
void multiply_here(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate);

// c = a b on the pool. `c` is row-major, and `a` and `b` have its real dtype or a narrower one.
void multiply(const Matrix& c, const Matrix& a, const Matrix& b);

}  // namespace lazulite::cpu
