#include "cpu/kernels.h"
#include "cpu/strided.h"

namespace lazulite::cpu {
namespace {

// Word i of the first half and word i of the second come from one block of the cipher, whose
// counters are their positions. If the count is odd, the missing last position counts as 0.
void fill_words(uint32_t* words, int64_t count, const uint32_t* key) {
  const auto threefry = loops().elementwise.threefry;
  const int64_t pairs = count / 2, second_half = count - pairs;
  parallel_ranges(pairs, 8, [&](int64_t begin, int64_t end) {
    threefry(words + begin, words + second_half + begin, end - begin, key, begin,
             second_half + begin);
  });
  uint32_t unused;
  if (count % 2 == 1) threefry(words + pairs, &unused, 1, key, pairs, 0);
}

}  // namespace

void arange(const Call& call) {
  const auto& range = call.arguments<args::Arange>();
  Tensor& result = call.output();
  result.allocate();
  dispatch(range.dtype, [&]<typename T>() {
    // Integers are exact also beyond 2^53.
    using Counter = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
    const Counter first = convert<Counter>(range.start), stride = convert<Counter>(range.step);
    parallel_ranges(range.count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) result.as<T>()[i] = convert<T>(first + i * stride);
    });
  });
}

void random_bits(const Call& call) {
  const Tensor keys = row_major(call.input(0));
  const auto& [shape, width] = call.arguments<args::RandomBits>();
  Tensor& result = call.output();
  result.allocate();
  const int64_t bytes = product(shape) * width, count = ceil_div(bytes, 4);
  parallel_ranges(keys.size() / 2, 4 * count, [&](int64_t begin, int64_t end) {
    const bool is_whole = bytes % 4 == 0;
    const Scratch<uint32_t> padded(is_whole ? 0 : count);
    for (int64_t i = begin; i < end; ++i) {
      std::byte* target = result.data + i * bytes;
      uint32_t* words = is_whole ? reinterpret_cast<uint32_t*>(target) : padded.data();
      fill_words(words, count, keys.as<uint32_t>() + 2 * i);
      if (!is_whole) std::copy_n(reinterpret_cast<std::byte*>(words), bytes, target);
    }
  });
}

}  // namespace lazulite::cpu
