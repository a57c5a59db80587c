#include <algorithm>
#include <cstring>

#include "base/shape.h"
#include "check.h"
#include "cpu/attention_loops.h"

namespace lazulite::cpu::check {
namespace {

// Codes end in a scale and a bias.
Values pool_of(Dtype stored, int64_t slots, int64_t width, int64_t bytes) {
  if (stored != Dtype::UInt8) return whole_numbers(stored, slots * width, -4, 4);
  Values pool = whole_numbers(stored, slots * bytes, 0, 255);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const Values terms = whole_numbers(Dtype::BFloat16, 2, -4, 4);
    std::memcpy(pool.as<uint8_t>() + slot * bytes + width, terms.data(), bytes - width);
  }
  return pool;
}

// Small whole numbers make both products exact, fused or not.
template <typename T>
void check_products(Dtype stored, int64_t rows, int64_t width) {
  constexpr Dtype dtype = dtype_of<T>;
  constexpr int64_t kKeys = 76, kSlots = 90;
  const int64_t bytes = width * size_of(stored) + (stored == Dtype::UInt8 ? 4 : 0);
  const Values pool = pool_of(stored, kSlots, width, bytes);
  const Values left = whole_numbers(dtype, rows * std::max(width, kKeys), -4, 4);
  Starts starts{{}, kKeys};
  for (const std::byte*& start : starts.of) {
    start = pool.data() + random_integer(0, kSlots - 1) * bytes;
  }
  const Scattered keys{starts, starts, width, stored};
  const std::string what = label(" of ", rows, " rows by ", width, " ", stored);

  compare("score" + what, [&](const InstructionSet& set) {
    Values scores(dtype, rows * kKeys);
    set.attention.of<T>().score(scores.as<T>(), left.as<T>(), rows, keys);
    return scores;
  });
  compare("weigh" + what, [&](const InstructionSet& set) {
    const int64_t pitch = round_up(width, set.attention.of<T>().lanes);
    Values sums(dtype, rows * pitch);
    set.attention.of<T>().weigh({sums.as<T>(), nullptr, nullptr, rows, pitch}, left.as<T>(), kKeys,
                                keys);
    return sums;
  });
}

// All is positive, so the error is that of two exponentials and of the additions.
template <typename T>
void check_softmax(int64_t rows) {
  constexpr Dtype dtype = dtype_of<T>;
  constexpr int64_t kKeys = 36, kPitch = 8;
  const int64_t size = rows * (kPitch + 2);
  const Values scores = uniform(dtype, rows * kKeys, -9, 3), start = uniform(dtype, size, 1, 4);
  const auto part_in = [&](const Values& room) {
    T* const shifts = room.as<T>() + rows * kPitch;
    return PartialSoftmax<T>{room.as<T>(), shifts, shifts + rows, rows, kPitch};
  };
  const auto run = [&](const InstructionSet& set) {
    const Values weights = scores, whole = start, part = start;
    set.attention.of<T>().exponentiate(part_in(part), weights.as<T>(), kKeys);
    set.attention.of<T>().merge(part_in(whole), part_in(part));
    return whole;
  };
  compare(label("softmax of ", rows, " rows of ", dtype), run,
          [](int64_t, double expected) { return 16 * ulp(dtype_of<T>, expected); });
}

}  // namespace

void attention() {
  for (const int64_t rows : {1, 3, 6, 7, 17}) {
    for (const int64_t width : {3, 8, 28, 77, 96}) {
      for (const Dtype stored : {Dtype::Float32, Dtype::Float16, Dtype::BFloat16, Dtype::UInt8}) {
        check_products<float>(stored, rows, width);
      }
      check_products<double>(Dtype::Float64, rows, width);
    }
    check_softmax<float>(rows);
    check_softmax<double>(rows);
  }
}

}  // namespace lazulite::cpu::check
