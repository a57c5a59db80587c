#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/strided.h"

namespace lazulite::cpu {
namespace {

Dims batch_strides(const Tensor& operand, const Dims& batch) {
  return operand.view(without_last(operand.shape, 2), without_last(operand.strides, 2))
      .strides_as(batch);
}

void multiply_batches(const Tensor& result, const Tensor& a, const Tensor& b) {
  const int64_t rows = result.size(-2), columns = result.size(-1), depth = a.size(-1);
  if (result.rank() == 2) return multiply(matrix_at(result, 0), matrix_at(a, 0), matrix_at(b, 0));
  const Dims batch = without_last(result.shape, 2);
  const int64_t count = product(batch);

  if (product(b.shape, 0, b.rank() - 2) == 1) {
    // With one matrix on the right, the batch is just more rows.
    const Tensor stacked = count == 1 ? a : row_major(a);
    Matrix left = matrix_at(stacked, 0), product = matrix_at(result, 0);
    left.rows = product.rows = count * rows;
    return multiply(product, left, matrix_at(b, 0));
  }

  const Layout<2> layout(batch, {batch_strides(a, batch), batch_strides(b, batch)});
  const auto multiply_range = [&](int64_t begin, int64_t end) {
    layout.for_each_run(begin, end, [&](int64_t position, auto offsets, int64_t length) {
      for (int64_t i = 0; i < length; ++i) {
        multiply(matrix_at(result, (position + i) * rows * columns),
                 matrix_at(a, offsets[0] + i * layout.inner_stride(0)),
                 matrix_at(b, offsets[1] + i * layout.inner_stride(1)));
      }
    });
  };
  if (count < 2 * thread_count()) return multiply_range(0, count);
  parallel_ranges(count, rows * columns * depth / 4 + 256, multiply_range);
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
