#include "cpu/rows.h"

namespace lazulite::cpu {
namespace {

// Input `index` in its compute type, or a tensor with null data.
Tensor parameter(const Call& call, bool present, size_t index) {
  return present ? row_major(call.input(index), compute_type(call.input(index).dtype)) : Tensor();
}

template <typename T>
void normalize_rows(const Call& call) {
  const auto& norm = call.arguments<args::Norm>();
  const RowLoops<T>& kernels = loops().rows.of<T>();
  const Tensor x = row_major(call.input(0));
  const Tensor weight = parameter(call, norm.has_weight, 1);
  const Tensor bias = parameter(call, norm.has_bias, 1 + norm.has_weight);
  const int64_t width = x.size(-1);
  parallel_ranges(row_count(x), 2 * width, [&](int64_t begin, int64_t end) {
    const RowAccess<T> inputs(x), outputs(call.output());
    for (int64_t row = begin; row < end; ++row) {
      const T* values = inputs.read(row);
      kernels.normalize(outputs.target(row), values,
                        kernels.moments(values, width, norm.centered, norm.eps), weight.as<T>(),
                        bias.as<T>(), width);
      outputs.write(row);
    }
  });
}

// With n the normalized row and g the cotangent times the weight, the row's cotangent is
// scale * (g - mean(g) - n * mean(g * n)), without mean(g) if the norm does not centre.
template <typename T>
void backward_row(T* out, T* weight_sums, T* normalized, const T* x, const T* cotangent,
                  const T* weight, int64_t width, const args::Norm& norm) {
  const RowLoops<T>& kernels = loops().rows.of<T>();
  const auto moments = kernels.moments(x, width, norm.centered, norm.eps);
  kernels.normalize(normalized, x, moments, nullptr, nullptr, width);
  kernels.normalize(out, cotangent, {0, 1}, weight, nullptr, width);
  const T mean = norm.centered ? kernels.moments(out, width, true, 1).mean : 0;
  const T projection = kernels.dot(out, normalized, width) / width;
  for (int64_t i = 0; i < width; ++i) {
    weight_sums[i] += cotangent[i] * normalized[i];
    out[i] = moments.scale * (out[i] - mean - normalized[i] * projection);
  }
}

template <typename T>
void backward_rows(const Call& call) {
  const auto& norm = call.arguments<args::Norm>();
  const Tensor x = row_major(call.input(0)), cotangent = row_major(call.input(1));
  const Tensor weight = parameter(call, norm.has_weight, 2);
  const int64_t rows = row_count(x), width = x.size(-1), pieces = piece_count(rows, 6 * width);
  const Scratch<T> sums(pieces * width);
  std::fill_n(sums.data(), pieces * width, T(0));

  parallel_for(pieces, [&](int64_t piece) {
    const RowAccess<T> inputs(x), cotangents(cotangent), outputs(call.output(0));
    const Scratch<T> normalized(width);
    for (int64_t row = rows * piece / pieces; row < rows * (piece + 1) / pieces; ++row) {
      backward_row(outputs.target(row), &sums[piece * width], normalized.data(), inputs.read(row),
                   cotangents.read(row), weight.as<T>(), width, norm);
      outputs.write(row);
    }
  });
  for (int64_t piece = 1; piece < pieces; ++piece) {
    for (int64_t i = 0; i < width; ++i) sums[i] += sums[piece * width + i];
  }
  loops().elementwise.cast(dtype_of<T>, x.dtype)(call.output(1).data, width, sums.data());
}

}  // namespace

void norm(const Call& call) {
  call.output().allocate();
  dispatch_real(call.output().dtype, [&]<typename T>() { normalize_rows<T>(call); });
}

void norm_backward(const Call& call) {
  for (Tensor* output : call.outputs) output->allocate();
  dispatch_real(call.output().dtype, [&]<typename T>() { backward_rows<T>(call); });
}

}  // namespace lazulite::cpu
