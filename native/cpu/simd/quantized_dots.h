#pragma once

#include "cpu/simd/quantized_bands.h"

// The arithmetic that the kernels for few and for many rows share.
//
// A group's codes times its activations add up to an exact integer, in any order. The groups of a
// block are then added by `add_group`, and the blocks by `add_block`, from the first to the last.
// Nothing else rounds, so a row's result has the same bits whatever other rows, and however many
// threads, the product has.
namespace lazulite::cpu::LAZULITE_ISA {

using Integers = Vector<int32_t>;

[[gnu::always_inline]] inline Real splat_float(int32_t bits) {
  return splat(std::bit_cast<float>(bits));
}

// The first group of a block has nothing to be added to.
template <bool HasBias>
[[gnu::always_inline]] inline Real add_group(Real block, bool is_first, Real dot, Real scale,
                                             Real bias, Real x_sum) {
  if (HasBias)
    return multiply_add(dot, scale, is_first ? bias * x_sum : multiply_add(bias, x_sum, block));
  return is_first ? dot * scale : multiply_add(dot, scale, block);
}

[[gnu::always_inline]] inline Real add_block(Real total, Real block, Real x_scale) {
  return multiply_add(block, x_scale, total);
}

// A Dot adds up one group. Each quad of codes makes kParts terms: `part` gives a term's weights,
// and `pack` its word of activations. It starts from the activations' sum times minus the offset.
// `add` is told each term's place in a run, and `end_run` is called after at most kLongestRun.
struct DotDefaults {
  static constexpr int kParts = 1, kLongestRun = 8;
  // Of each activation, the bits that meet codes with 128 taken off.
  static constexpr int32_t kMeetsLowered = 0;

  Integers sums;

  void end_run() {}
  Real total() const { return __builtin_convertvector(sums, Real); }
};

template <int Shift = 0>
[[gnu::always_inline]] inline void pack_bytes(int32_t* word, const int16_t (&x)[4]) {
  LAZULITE_UNROLL
  for (int i = 0; i < 4; ++i) reinterpret_cast<int8_t*>(word)[i] = int8_t(x[i] >> Shift);
}

// Activations of 16 bits meet the even codes of a quad, and then the odd ones.
struct PairDot : DotDefaults {
  static constexpr int kParts = 2;

  static Word part(Word codes, int part) { return codes >> 8 * part & 0x00ff00ff; }
  static void pack(int32_t* words, const int16_t (&x)[4]) {
    LAZULITE_UNROLL
    for (int i = 0; i < 4; ++i) reinterpret_cast<int16_t*>(words)[i] = x[i / 2 + i % 2 * 2];
  }
  [[gnu::always_inline]] void add(int, Word w, Integers x) {
    sums = in_order(add_dot_pairs(sums, as_lanes<int16_t>(w), as_lanes<int16_t>(x)));
  }
};

// For mxfp8, whose activations are not rounded. Its terms are added in order.
struct FloatDot : DotDefaults {
  static constexpr int kParts = 4;

  [[gnu::always_inline]] static Word part(Word codes, int part) {
    return as_lanes<uint32_t>(quant::e4m3(Block{nullptr}, codes >> 8 * part));
  }
  [[gnu::always_inline]] void add(int, Word w, Integers x) {
    sums = as_lanes<int32_t>(multiply_add(as_lanes<float>(w), as_lanes<float>(x), total()));
  }
  Real total() const { return as_lanes<float>(sums); }
};

#if defined(LAZULITE_SIGNED_QUADS)

struct QuadDot : DotDefaults {
  static constexpr int32_t kMeetsLowered = ~0;

  static Word part(Word codes, int) { return codes ^ 0x80808080; }
  static void pack(int32_t* word, const int16_t (&x)[4]) { pack_bytes(word, x); }
  [[gnu::always_inline]] void add(int, Word w, Integers x) {
    sums = add_dot_quads(sums, as_lanes<int8_t>(w), as_lanes<int8_t>(x));
  }
};

// Codes that are signed bytes as they are.
struct SmallQuadDot : QuadDot {
  static constexpr int32_t kMeetsLowered = 0;

  static Word part(Word codes, int) { return codes; }
};

// An activation is 256 times its signed high byte plus its unsigned low byte.
struct SplitDot : DotDefaults {
  static constexpr int kParts = 2;
  static constexpr int32_t kMeetsLowered = ~255;

  Integers high{};

  static Word part(Word codes, int part) { return part ? codes : codes ^ 0x80808080; }
  static void pack(int32_t* words, const int16_t (&x)[4]) {
    pack_bytes<8>(words, x);
    pack_bytes(words + 1, x);
  }
  [[gnu::always_inline]] void add(int term, Word w, Integers x) {
    if (term % 2 == 0) high = add_dot_quads(high, as_lanes<int8_t>(w), as_lanes<int8_t>(x));
    if (term % 2 == 1) sums = add_dot_quads(sums, as_lanes<uint8_t>(w), as_lanes<uint8_t>(x));
  }
  Real total() const { return __builtin_convertvector(sums + (high << 8), Real); }
};

using ShortDot = SplitDot;
template <int Largest>
using ByteDot = std::conditional_t<(Largest > 127), QuadDot, SmallQuadDot>;

#elif defined(LAZULITE_DOT_QUADS)

struct QuadDot : DotDefaults {
  static Word part(Word codes, int) { return codes; }
  static void pack(int32_t* word, const int16_t (&x)[4]) { pack_bytes(word, x); }
  [[gnu::always_inline]] void add(int, Word w, Integers x) {
    sums = add_dot_quads(sums, as_lanes<uint8_t>(w), as_lanes<int8_t>(x));
  }
};

using ShortDot = PairDot;
template <int Largest>
using ByteDot = QuadDot;

#else

// A run is added up in 16 bits, which must hold twice its length of the largest product.
template <int LongestRun>
struct RunDot : DotDefaults {
  static constexpr int kLongestRun = LongestRun;

  Vector<int16_t> run{};

  static Word part(Word codes, int) { return codes; }
  static void pack(int32_t* word, const int16_t (&x)[4]) { pack_bytes(word, x); }
  [[gnu::always_inline]] void add(int term, Word w, Integers x) {
    const Vector<int16_t> pairs = dot_byte_pairs(as_lanes<uint8_t>(w), as_lanes<int8_t>(x));
    run = in_order(term == 0 ? pairs : run + pairs);
  }
  [[gnu::always_inline]] void end_run() { sums = add_dot_pairs(sums, run, splat<int16_t>(1)); }
};

using ShortDot = PairDot;
template <int Largest>
using ByteDot = std::conditional_t<(Largest > 127), PairDot,
                                   RunDot<std::min(std::bit_floor(127u / Largest), 8u)>>;

#endif

constexpr bool takes_bytes(const quant::Format& format, int64_t bits) {
  return bits == 8 && !format.has_byte_codes();
}

// Calls `function.operator()<Dot>()`.
template <typename F, typename Function>
void dispatch_dot(int64_t bits, Function function) {
  constexpr auto kFormat = quant::Format::of<F>("", "");
  if constexpr (kFormat.is_minifloat) {
    function.template operator()<FloatDot>();
  } else {
    if constexpr (takes_bytes(kFormat, 8)) {
      if (bits == 8) return function.template operator()<ByteDot<F::kLargest>>();
    }
    function.template operator()<ShortDot>();
  }
}

// Where the words of a row of activations lie. Each group has the start of its Dot, its terms, and
// for a format with biases its sum as a float. After a block's groups comes its scale.
struct Records {
  int64_t terms, groups, block_words, blocks_in_panel;

  constexpr Records(const quant::Format& format, int parts)
      : terms(format.group / 4 * parts),
        groups(format.values / format.group),
        block_words(groups * (1 + terms + format.has_bias) + 1),
        blocks_in_panel(Panel::kTerms / (groups * terms)) {}
};

}  // namespace lazulite::cpu::LAZULITE_ISA
