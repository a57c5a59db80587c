#include "cpu/batches.h"
#include "cpu/kernels.h"

namespace lazulite::cpu {
namespace {

void multiply_batches(const Tensor& result, const Tensor& a, const Tensor& b) {
  for_each_product(result, a, b, [&b](const Matrix& c, const Matrix& left, int64_t offset) {
    multiply(c, left, matrix_at(b, offset));
  });
}

// The real or the imaginary parts of a complex tensor.
Tensor component(const Tensor& complex, int which) {
  Tensor part = complex;
  part.dtype = Dtype::Float32;
  part.data = part.at(which);
  for (int64_t& stride : part.strides) stride *= 2;
  return part;
}

void multiply_complex(const Tensor& result, const Tensor& a, const Tensor& b) {
  const Tensor term = Tensor::allocated(Dtype::Float32, result.shape);
  float* sums = result.as<float>();
  std::fill_n(sums, 2 * result.size(), 0.0f);
  for (int left = 0; left < 2; ++left) {
    for (int right = 0; right < 2; ++right) {
      multiply_batches(term, component(a, left), component(b, right));
      const float sign = left && right ? -1 : 1;
      for (int64_t i = 0, count = term.size(); i < count; ++i) {
        sums[2 * i + (left ^ right)] += sign * term.as<float>()[i];
      }
    }
  }
}

}  // namespace

void matmul(const Call& call) {
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 0) return;
  if (is_complex(result.dtype)) return multiply_complex(result, call.input(0), call.input(1));
  multiply_batches(result, call.input(0), call.input(1));
}

}  // namespace lazulite::cpu
