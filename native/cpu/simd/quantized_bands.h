#pragma once

#include <algorithm>
#include <numeric>

#include "base/shape.h"
#include "cpu/simd/quantized.h"

// Weights are read as they lie in their file. A stretch of a band of rows is transposed, as 32-bit
// words, into the first-level cache. A format's decoder then works on all those rows at once.
namespace lazulite::cpu::LAZULITE_ISA {

// One block of each row of a band, as quant/fields.h describes it.
struct Block {
  using Real = LAZULITE_ISA::Real;

  const Word* words;
  int first_bit = 0;
  const Real *scale = nullptr, *bias = nullptr;

  [[gnu::always_inline]] Word bits(int first, int count) const {
    const int index = (first_bit + first) / 32, shift = (first_bit + first) % 32;
    Word word = words[index] >> shift;
    if (shift + count > 32) word |= words[index + 1] << (32 - shift);
    return count == 32 ? word : word & ((1u << count) - 1);
  }
  [[gnu::always_inline]] static Real real(Word word) {
    return __builtin_convertvector(as_lanes<int32_t>(word), Real);
  }
  [[gnu::always_inline]] static Real from_half(Word word) {
    typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
    const Halves halves = __builtin_convertvector(word, Halves);
    return load(reinterpret_cast<const Float16*>(&halves));
  }
  [[gnu::always_inline]] static Real with_bits(Word word) { return as_lanes<float>(word); }
  [[gnu::always_inline]] static Word look_up(const uint8_t (&table)[16], Word places) {
    return as_lanes<uint32_t>(LAZULITE_ISA::look_up(table, as_lanes<uint8_t>(places)));
  }
  template <int Count>
  [[gnu::always_inline]] static Word look_up_two(const uint16_t (&grid)[Count], Word places) {
    return as_lanes<uint32_t>(look_up_shorts<Count - 1>(grid, as_lanes<uint16_t>(places)));
  }
  Real stored_scale() const { return *scale; }
  Real stored_bias() const { return *bias; }
};

// Prefetches rows of weights as four streams, which memory serves faster than one. Memory idles
// whenever no step is taken for long, so transposing takes half of the steps and multiplying half.
struct Lookahead {
  static constexpr int kStreams = 4, kStepBytes = kStreams * kLine;

  const uint8_t* next;
  int64_t gap;

  [[gnu::always_inline]] void step(int bytes = kStepBytes) {
    LAZULITE_UNROLL
    for (int i = 0; i < kStreams; ++i) __builtin_prefetch(next + i * gap);
    next += bytes / kStreams;
  }
};

// One of the arrays of a matrix.
struct Rows {
  const uint8_t* data;
  int64_t count, stride;

  // Word i of `bytes` bytes in each row of a band goes to `out[i]`. More of `out` may be written.
  void transpose(Word* out, int64_t first_row, int64_t start, int64_t bytes,
                 Lookahead* ahead) const;
};

// Some blocks of a band, transposed. Rows past the end of the matrix are zeros.
class Stretch {
 public:
  static constexpr int kMostBytes = 576, kMostStoredScales = 32;

  // How many blocks of a format it holds.
  static constexpr int capacity(const quant::Format& format) {
    return (format.bytes <= format.values * 9 / 16 ? 1024 : 512) /
           std::max(format.values, format.is_gguf() ? 0 : 32);
  }
  // Each word of a large block is at a fixed place if the block starts a word. Small blocks are not
  // worth that: they are taken several at a time, which together fill whole words.
  static constexpr bool aligns_blocks(int values, int bytes) { return values == 256 && bytes % 4; }

  explicit Stretch(const Quantized& w)
      : format(*w.format),
        stored_blocks_{w.blocks, w.rows, w.block_bytes()},
        stored_scales_{w.scales, w.rows, w.scale_bytes()},
        stored_biases_{w.biases, w.rows, stored_scales_.stride},
        scale_dtype_(w.scale_dtype) {}

  void fill(int64_t first_row, int64_t first_block, int64_t blocks, Lookahead& lookahead);
  // What to prefetch of `rows` rows, while these blocks of as many earlier rows are multiplied.
  // Their scales and biases are few, and are fetched at once.
  Lookahead look_ahead(int64_t first_row, int64_t rows, int64_t first_block, int64_t blocks) const;

  const quant::Format& format;

  // Calls `use(block)` for each of them.
  template <typename F, typename Use>
  [[gnu::always_inline]] void for_each_block(Use use) const {
    constexpr int kTogether =
        aligns_blocks(F::kValues, F::kBytes) ? 1 : 4 / std::gcd(+F::kBytes, 4);
    const Word* words = words_;
    const int64_t blocks = blocks_;
    for (int64_t block = 0; block < blocks; block += kTogether) {
      LAZULITE_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        if (i > 0 && block + i == blocks) return;
        use(Block{words, 8 * F::kBytes * i, scales_ + block, biases_ + block});
      }
      words += (kTogether * F::kBytes + 3) / 4;
    }
  }

 private:
  void read_factors(Real* out, const Rows& stored, int64_t first_row, int64_t first_block) const;

  const Rows stored_blocks_, stored_scales_, stored_biases_;
  const Dtype scale_dtype_;
  // A transposition may write a square more than it was asked for.
  Word words_[kMostBytes / 4 + kWords];
  Real scales_[kMostStoredScales + 4], biases_[kMostStoredScales + 4];
  int64_t blocks_;
};

// Writes the stretch, which has at most 512 weights of each row, to one band of a panel.
void decode(Panel& panel, int band, const Stretch& stretch);

// Calls `function.operator()<F>()` with the format's decoder.
template <typename Function>
void dispatch_format(const quant::Format& format, Function function) {
  using namespace quant;
  static constexpr void (*kCalls[])(Function&) = {
#define FORMAT(name, ...) [](Function& call) { call.template operator()<__VA_ARGS__>(); },
#include "quant/formats.def"
#undef FORMAT
  };
  kCalls[&format - kFormats](function);
}

}  // namespace lazulite::cpu::LAZULITE_ISA
