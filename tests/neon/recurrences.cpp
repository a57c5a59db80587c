#include <utility>

#include "check.h"
#include "cpu/recurrence_loops.h"

namespace lazulite::cpu::check {
namespace {

// Room for all of a head's arrays, one after another.
struct Sizes {
  int64_t steps, features, width;
  bool decays_by_feature, has_rate;

  int64_t count() const { return steps * (3 * features + 2 * width + 1) + 2 * features * width; }

  template <typename T>
  Head<T> head_in(T* next) const {
    const auto take = [&](int64_t rows, int64_t length) {
      return Steps<T>{std::exchange(next, next + rows * length), length};
    };
    return {steps,
            features,
            width,
            decays_by_feature,
            take(steps, features),
            take(steps, features),
            take(steps, width),
            take(steps, features),
            has_rate ? take(steps, 1) : Steps<T>{},
            take(steps, width),
            take(features, width).data,
            take(features, width).data};
  }
};

Values copy_of(const Values& values) {
  Values copy(values.dtype(), values.count());
  std::copy_n(values.data(), values.count() * size_of(values.dtype()), copy.data());
  return copy;
}

// Every factor is below 1/2, so the rounding errors of a sum's terms do not grow from step to step.
Tolerance for_sums(Dtype dtype, int64_t terms) {
  return [=](int64_t, double) { return 2 * terms * roundoff(dtype); };
}

template <typename T>
void check_head(const Sizes& sizes) {
  constexpr Dtype dtype = dtype_of<T>;
  constexpr int64_t kChunk = 2;
  const Values given = uniform(dtype, sizes.count(), -0.5, 0.5);
  const Values seeds = uniform(dtype, sizes.count(), -0.5, 0.5);
  const Values scratch(dtype, (sizes.steps + kChunk) * sizes.features * sizes.width);
  const std::string of_head =
      label(" for ", sizes.steps, " steps of ", sizes.features, " by ", sizes.width, " ", dtype);
  const Tolerance tolerance = for_sums(dtype, sizes.features + sizes.width);

  const auto advance = [&](const InstructionSet& set) {
    Values all = copy_of(given);
    set.recurrences.of<T>().advance(sizes.head_in(all.as<T>()), scratch.as<T>(), sizes.has_rate);
    return all;
  };
  const auto pull_back = [&](const InstructionSet& set) {
    Values cotangents = copy_of(seeds);
    set.recurrences.of<T>().pull_back(sizes.head_in(given.as<T>()),
                                      sizes.head_in(cotangents.as<T>()), scratch.as<T>(), kChunk);
    return cotangents;
  };
  compare("advance" + of_head, advance, tolerance);
  compare("pull_back" + of_head, pull_back, tolerance);
}

template <typename T>
void check_taps(int64_t count) {
  constexpr Dtype dtype = dtype_of<T>;
  const Values values = uniform(dtype, count + 2, -0.5, 0.5);
  const T* x = values.as<T>();
  const T *rows[] = {x, x + 1, x + 2}, *weights[] = {x + 1, x + 2, x};
  const auto run = [&](const InstructionSet& set) {
    Values out(dtype, count);
    set.recurrences.of<T>().weigh_taps(out.as<T>(), rows, weights, 3, count);
    return out;
  };
  compare(label("weigh_taps of ", count, " ", dtype), run, for_sums(dtype, 3));
}

template <typename T>
void check_precision() {
  for (const int64_t count : kLengths) check_taps<T>(count);
  for (const int64_t width : {1, 4, 23}) {
    for (const int kind : {0, 1, 2, 3}) {
      check_head<T>({1, 8, width, kind % 2 == 1, kind >= 2});
      check_head<T>({5, 7, width, kind % 2 == 1, kind >= 2});
    }
  }
}

}  // namespace

void recurrences() {
  check_precision<float>();
  check_precision<double>();
}

}  // namespace lazulite::cpu::check
