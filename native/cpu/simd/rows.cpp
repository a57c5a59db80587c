#include "cpu/simd/math.h"

namespace lazulite::cpu::LAZULITE_ISA {
namespace {

template <typename T, typename Term>
[[gnu::always_inline]] inline T sum_terms(int64_t count, Term term) {
  return count == 0 ? 0 : fold_terms<T>(count, term, [](T a, T b) { return a + b; });
}

template <typename T>
T row_max(const T* x, int64_t count) {
  constexpr T kLowest = -math::kInfinity;
  const auto larger = [](T a, T b) { return b > a ? b : a; };
  if (count == 0) return kLowest;
  return fold_terms<T>(count, [&](int64_t i) { return larger(kLowest, x[i]); }, larger);
}

template <typename T>
T exp_sum(T* out, const T* x, T shift, int64_t count) {
  // Block by block, so that the sum reads what is still in the cache, and stays accurate.
  constexpr int64_t kBlock = 2048;
  double total = 0;
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t end = start + kBlock < count ? start + kBlock : count;
    LAZULITE_INDEPENDENT
    for (int64_t i = start; i < end; ++i) out[i] = math::exp_nonpositive(x[i] - shift);
    total += sum_terms<T>(end - start, [&](int64_t i) { return out[start + i]; });
  }
  return static_cast<T>(total);
}

template <typename T>
void scale(T* out, const T* x, T factor, int64_t count) {
  LAZULITE_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) out[i] = x[i] * factor;
}

template <typename T>
T dot(const T* a, const T* b, int64_t count) {
  return sum_terms<T>(count, [&](int64_t i) { return a[i] * b[i]; });
}

template <typename T>
typename RowLoops<T>::Moments moments(const T* x, int64_t count, bool centered, T eps) {
  T mean = 0;
  // The second pass mends the rounding of the first, which matters beside a large common offset.
  for (int pass = 0; pass < 2 && centered; ++pass) {
    mean += sum_terms<T>(count, [&](int64_t i) { return x[i] - mean; }) / count;
  }
  const T squares = sum_terms<T>(count, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
  return {mean, 1 / std::sqrt(squares / count + eps)};
}

template <typename T>
void normalize(T* out, const T* x, typename RowLoops<T>::Moments moments, const T* weight,
               const T* bias, int64_t count) {
  LAZULITE_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    T value = (x[i] - moments.mean) * moments.scale;
    if (weight) value *= weight[i];
    if (bias) value += bias[i];
    out[i] = value;
  }
}

template <typename T>
constexpr RowLoops<T> kLoops{row_max<T>, exp_sum<T>, scale<T>, dot<T>, moments<T>, normalize<T>};

}  // namespace

constinit const ByPrecision<RowLoops> kRowLoops{kLoops<float>, kLoops<double>};

}  // namespace lazulite::cpu::LAZULITE_ISA
