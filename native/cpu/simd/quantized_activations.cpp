#include "cpu/simd/quantized_dots.h"
#include "cpu/simd/rounding.h"

namespace lazulite::cpu::LAZULITE_ISA {
namespace {

// Writes the words of a row, which lie `step` apart.
struct Writer {
  int32_t* next;
  int64_t step;

  void put(int32_t word) { *std::exchange(next, next + step) = word; }
  void put(float number) { put(std::bit_cast<int32_t>(number)); }
  template <int Count>
  void put(const int32_t (&words)[Count]) {
    if (step > 1) {
      for (int32_t word : words) put(word);
    } else {
      std::memcpy(std::exchange(next, next + Count), words, sizeof words);
    }
  }
};

// The terms of 16 activations, in the order of the format's codes.
template <typename Dot, int Planes>
[[gnu::always_inline]] inline void put_terms(Writer& out, const int16_t* values) {
  int16_t natural[16];
  int32_t words[4 * Dot::kParts];
  std::memcpy(natural, values, sizeof natural);
  LAZULITE_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    const auto at = [&](int place) { return natural[quant::position(Planes, quad, place)]; };
    Dot::pack(words + quad * Dot::kParts, {at(0), at(1), at(2), at(3)});
  }
  out.put(words);
}

// Blocks are rounded to integers from minus `largest` to that.
template <typename Dot, int Values, int Group, int Planes>
void put_blocks(Writer out, const float* x, int64_t blocks, const quant::Format& format,
                float largest) {
  const int32_t offset = format.offset;
  const bool has_bias = format.has_bias;
  for (; blocks > 0; --blocks) {
    const Rounding rounding = Rounding::of<Values>(x, largest);
    for (int group = 0; group < Values / Group; ++group, x += Group) {
      int16_t values[Group];
      const int32_t sum = rounding.apply<Group>(values, x);
      int32_t lowered = 0;
      for (int16_t value : values) lowered += value & Dot::kMeetsLowered;
      out.put(128 * lowered - offset * sum);
      for (int i = 0; i < Group; i += 16) put_terms<Dot, Planes>(out, values + i);
      if (has_bias) out.put(static_cast<float>(sum));
    }
    out.put(rounding.scale);
  }
}

void put_floats(Writer out, const float* x, int64_t blocks, const quant::Format& format, float) {
  for (; blocks > 0; --blocks) {
    out.put(0.0f);
    for (int i = 0; i < format.values; ++i) out.put(*x++);
    out.put(1.0f);
  }
}

struct Preparation {
  decltype(&put_floats) put;
  Records records;
};

Preparation preparation_for(const quant::Format& format, int64_t bits) {
  decltype(&put_floats) put = put_floats;
  int parts = 0;
  dispatch_format(format, [&]<typename F>() {
    dispatch_dot<F>(bits, [&]<typename Dot>() {
      if constexpr (!F::kIsMinifloat) put = put_blocks<Dot, F::kValues, F::kGroup, F::kPlanes>;
      parts = Dot::kParts;
    });
  });
  return {put, Records(format, parts)};
}

// Neighbouring rows go as pairs of words, since compilers interleave two or three vectors, not six.
template <int Height>
void interleave_strip(int32_t* __restrict out, const int32_t* const* rows, int64_t first,
                      int64_t count) {
  const uint32_t* from[Height];
  for (int i = 0; i < Height; ++i) from[i] = reinterpret_cast<const uint32_t*>(rows[i] + first);
  LAZULITE_INDEPENDENT
  for (int64_t word = 0; word < count; ++word) {
    LAZULITE_UNROLL
    for (int i = 0; i < Height; i += 2) {
      const uint64_t pair = from[i][word] | uint64_t{from[i + 1][word]} << 32;
      std::memcpy(out + word * Height + i, &pair, sizeof pair);
    }
  }
}

}  // namespace

int64_t prepared_words(const Quantized& w, int64_t bits) {
  return w.block_count() * preparation_for(*w.format, bits).records.block_words;
}

// Tiles take a panel's depth of every strip before the next depth, and so read straight through.
void prepare(const Activations& target, int64_t row, const float* x, const Quantized& w) {
  const auto [put, records] = preparation_for(*w.format, target.bits);
  const int64_t blocks = w.block_count(), height = target.height;
  const int64_t depth = height == 1 ? blocks : records.blocks_in_panel;
  for (int64_t first = 0; first < blocks; first += depth) {
    const int64_t count = std::min(depth, blocks - first);
    const int64_t before = first * target.rows + count * (row - row % height);
    put({target.words + before * records.block_words + row % height, height},
        x + first * w.format->values, count, *w.format,
        takes_bytes(*w.format, target.bits) ? 127 : 32767);
  }
}

void interleave(const Activations& target, const int32_t* const* rows, const Quantized& w) {
  const Records records = preparation_for(*w.format, target.bits).records;
  const int64_t words = w.block_count() * records.block_words, height = target.height;
  const int64_t depth = records.blocks_in_panel * records.block_words;
  const auto put = height == Activations::kLowTile ? interleave_strip<Activations::kLowTile>
                                                   : interleave_strip<Activations::kHighTile>;
  for (int64_t row = 0; row < target.rows; row += height) {
    for (int64_t first = 0; first < words; first += depth) {
      const int64_t count = std::min(depth, words - first);
      put(target.words + first * target.rows + count * row, rows + row, first, count);
    }
  }
}

}  // namespace lazulite::cpu::LAZULITE_ISA
