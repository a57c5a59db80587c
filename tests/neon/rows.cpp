#include <cmath>

#include "check.h"

namespace lazulite::cpu::check {
namespace {

template <typename T>
Values values_of(std::initializer_list<T> numbers) {
  Values values(dtype_of<T>, numbers.size());
  std::copy(numbers.begin(), numbers.end(), values.as<T>());
  return values;
}

template <typename T>
void check_exp_sum(int64_t count) {
  constexpr Dtype dtype = dtype_of<T>;
  // Far enough down for some results to be flushed to zero.
  Values x = uniform(dtype, count, -100, 3);
  if (count > 4) x.set(count / 2, -INFINITY);
  const auto run = [&](const InstructionSet& set) {
    Values out(dtype, count + 1);
    out.as<T>()[count] = set.rows.of<T>().exp_sum(out.as<T>(), x.as<T>(), 3, count);
    return out;
  };
  // The terms differ as the elementwise exp does, and being positive, so does their sum, but for
  // the roundings of its additions, which add up like a random walk.
  const Tolerance tolerance = [&](int64_t index, double expected) {
    return (index < count ? 4 : 4 + std::sqrt(count)) * ulp(dtype, expected);
  };
  compare(label("exp_sum of ", count, " ", dtype), run,
          dtype == Dtype::Float32 ? tolerance : nullptr);
}

template <typename T>
void check_exact_loops(const Values& row) {
  constexpr Dtype dtype = dtype_of<T>;
  const int64_t count = row.count();
  const Values weights = uniform(dtype, count, -2, 2), biases = uniform(dtype, count, -2, 2);
  const T *x = row.as<T>(), *weight = weights.as<T>(), *bias = biases.as<T>();
  const std::string of_row = label(" of ", count, " ", dtype);

  compare("max and dot" + of_row, [&](const InstructionSet& set) {
    return values_of({set.rows.of<T>().max(x, count), set.rows.of<T>().dot(x, weight, count)});
  });
  compare("scale" + of_row, [&](const InstructionSet& set) {
    Values out(dtype, count);
    set.rows.of<T>().scale(out.as<T>(), x, T(0.3), count);
    return out;
  });
  for (const bool centered : {false, true}) {
    compare("moments" + of_row, [&](const InstructionSet& set) {
      const auto [mean, scale] = set.rows.of<T>().moments(x, count, centered, T(1e-5));
      return values_of({mean, scale});
    });
  }
  for (const int present : {0, 1, 2, 3}) {
    compare("normalize" + of_row, [&](const InstructionSet& set) {
      Values out(dtype, count);
      set.rows.of<T>().normalize(out.as<T>(), x, {T(0.7), T(1.3)}, present & 1 ? weight : nullptr,
                                 present & 2 ? bias : nullptr, count);
      return out;
    });
  }
}

template <typename T>
void check_precision() {
  for (const int64_t count : kLengths) {
    check_exp_sum<T>(count);
    check_exact_loops<T>(uniform(dtype_of<T>, count, -3, 5));
    check_exact_loops<T>(awkward(dtype_of<T>, count));
  }
}

}  // namespace

void rows() {
  check_precision<float>();
  check_precision<double>();
}

}  // namespace lazulite::cpu::check
