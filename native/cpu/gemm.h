#pragma once

#include "base/tensor.h"
#include "cpu/instruction_set.h"

namespace lazulite::cpu {

// The last two axes of a tensor, `offset` elements in.
inline Matrix matrix_at(const Tensor& tensor, int64_t offset) {
  return {tensor.at(offset), tensor.dtype,      tensor.size(-2),
          tensor.size(-1),   tensor.stride(-2), tensor.stride(-1)};
}

// c = a b, or c += a b, on the calling thread. `a` and `c` hold T, which is float or double, and
// `b` may hold a half type instead of float. The rows of `c` are contiguous.
template <typename T>
void multiply_here(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate);

// c = a b on the pool, for matrices of one real floating dtype. `c` is row-major.
void multiply(const Matrix& c, const Matrix& a, const Matrix& b);

}  // namespace lazulite::cpu
