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

// Into how many pieces to cut `count` items that are streamed from memory. Each piece starts with
// cold streams, so there are no more of them than the threads need to finish together.
int64_t stream_count(int64_t count, int64_t item_bytes);

// c = a b, or c += a b, on the calling thread. `a` and `c` hold T, which is float or double, and
// `b` may hold a half type instead of float. The rows of `c` are contiguous.
template <typename T>
void multiply_here(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate);

// c = a b on the pool. `c` is row-major, and `a` and `b` have its real dtype or a narrower one.
void multiply(const Matrix& c, const Matrix& a, const Matrix& b);
// The same for b = w or its transpose, which is expanded one block at a time.
void multiply(const Matrix& c, const Matrix& a, const Quantized& w, bool transpose);

}  // namespace lazulite::cpu
