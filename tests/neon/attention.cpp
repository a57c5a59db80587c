#include <algorithm>
#include <cstring>

#include "base/shape.h"
#include "check.h"
#include "cpu/attention_loops.h"

namespace lazulite::cpu::check {
namespace {

// Small whole numbers make both products exact, fused or not.
template <typename T>
void check_products(Dtype stored, int64_t rows, int64_t width) {
  constexpr Dtype dtype = dtype_of<T>;
  constexpr int64_t kKeys = 76, kSlots = 90;
  const Values pool = whole_numbers(stored, kSlots * width, -4, 4);
  const Values left = whole_numbers(dtype, rows * std::max(width, kKeys), -4, 4);
  Starts starts{{}, kKeys};
  for (const std::byte*& start : starts.of) {
    start = pool.data() + random_integer(0, kSlots - 1) * width * size_of(stored);
  }
  const Scattered keys{starts, Prefetcher(starts), width, stored};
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

// Each row starts with the largest 16-bit integer, so that rounding to those changes nothing.
Values integer_rows(int64_t rows, int64_t width) {
  Values all = whole_numbers(Dtype::Float32, rows * width, -99, 99);
  for (int64_t row = 0; row < rows; ++row) all.set(row * width, INT16_MAX);
  return all;
}

// With scales of at most 2, every multiplication is exact, fused or not.
void check_codes(int64_t rows, int64_t width) {
  constexpr int64_t kKeys = 76;
  const int64_t bytes = width + 2 * size_of(Dtype::BFloat16);
  const Values pool = whole_numbers(Dtype::UInt8, kKeys * bytes, 0, 255);
  const Values queries = integer_rows(rows, width), weights = integer_rows(rows, kKeys);
  Starts starts{{}, kKeys};
  for (int64_t slot = 0; slot < kChunkKeys; ++slot) {
    Values terms = whole_numbers(Dtype::BFloat16, 2, -2, 2);
    if (slot == 0) terms.set(0, 1);
    std::byte* const start = pool.data() + std::min(slot, kKeys - 1) * bytes;
    std::memcpy(start + width, terms.data(), bytes - width);
    starts.of[slot] = start;
  }
  const Scattered heads{starts, Prefetcher(starts), width, Dtype::UInt8};
  const std::string what = label(" of ", rows, " rows by ", width, " codes");

  const auto score = [&](const InstructionSet& set) {
    const Values rounded(Dtype::Int32, rows * rounded_query_words(width));
    Values scores(Dtype::Float32, rows * kKeys);
    const CodedLoops& loops = *set.attention.single.coded;
    loops.round_queries(rounded.as<int32_t>(), queries.as<float>(), rows, width);
    loops.score(scores.as<float>(), rounded.as<int32_t>(), rows, heads);
    return scores;
  };
  const auto weigh = [&](const InstructionSet& set) {
    const int64_t pitch = round_up(width, set.attention.single.lanes);
    Values sums(Dtype::Float32, rows * pitch);
    set.attention.single.coded->weigh({sums.as<float>(), nullptr, nullptr, rows, pitch},
                                      weights.as<float>(), heads);
    return sums;
  };
  compare("score" + what, score);
  compare("weigh" + what, weigh);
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
      for (const Dtype stored : {Dtype::Float32, Dtype::Float16, Dtype::BFloat16}) {
        check_products<float>(stored, rows, width);
      }
      check_products<double>(Dtype::Float64, rows, width);
      check_codes(rows, width);
    }
    check_softmax<float>(rows);
    check_softmax<double>(rows);
  }
}

}  // namespace lazulite::cpu::check
