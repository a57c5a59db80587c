#pragma once

#include <algorithm>

#include "base/shape.h"
#include "cpu/simd/dispatch.h"
#include "cpu/simd/vector.h"

// The loops of ChainLoops. Each 32-bit word of the weights holds two terms, and the four words of a
// 16-byte part belong to the four chains. `Words` says how a word is multiplied.
namespace lazulite::cpu::LAZULITE_ISA::chains {

inline constexpr int kChains = ChainLoops::kChains;
inline constexpr int kWords = kLanes<float>;

// As two floats, the first term and then the second.
struct WidenedWords {
  static constexpr int kFloats = 2;
  static constexpr Vector<float> (*step)(Vector<float>, Vector<float>,
                                         Vector<float>) = multiply_add;

  [[gnu::always_inline]] static Vector<float> factor(Vector<float> words, int which) {
    const Vector<uint32_t> bits = as_lanes<uint32_t>(words);
    return as_lanes<float>(which == 0 ? bits << 16 : bits & 0xffff0000);
  }
  static void copy(float* to, const BFloat16* from, int64_t count) {
    for (int64_t k = 0; k < count; k += kWords) store(to + k, load(from + k));
  }
};

#ifdef __AVX512BF16__
// As it is, with a word of `a`.
struct WholeWords {
  static constexpr int kFloats = 1;
  static constexpr auto step = multiply_add_pairs;

  [[gnu::always_inline]] static Vector<float> factor(Vector<float> words, int) { return words; }
  static void copy(float* to, const BFloat16* from, int64_t count) {
    std::memcpy(to, from, count * sizeof *from);
  }
};
#endif

// Many rows. A tile takes the chains one after the other, so both operands are sorted by chain.

template <typename Term>
[[gnu::always_inline]] inline void sort_by_chain(Term* to, const Term* from, int64_t count) {
  const int64_t length = count / 2 / kChains;
  LAZULITE_INDEPENDENT
  for (int64_t i = 0; i < length; ++i) {
    LAZULITE_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      std::memcpy(to + 2 * (chain * length + i), from + 2 * (i * kChains + chain), 2 * sizeof *to);
    }
  }
}

template <typename Words>
void arrange_for_tiles(const Matrix& to, const Matrix& a) {
  alignas(64) BFloat16 sorted[2 * ChainLoops::kMostDepth];
  const int64_t count = a.columns;
  for (int64_t row = 0; row < a.rows; ++row) {
    float* const target = to.as<float>() + row * to.row_stride;
    if (a.dtype == Dtype::Float32) {
      sort_by_chain(target, a.as<float>() + row * a.row_stride, count);
    } else {
      sort_by_chain(sorted, a.as<BFloat16>() + row * a.row_stride, count);
      Words::copy(target, sorted, count);
    }
  }
}

// The last panel is filled up with copies of the last column.
template <typename Words, int PanelWidth>
void pack(float* panels, const Matrix& b) {
  constexpr int kWordRoom = Words::kFloats * PanelWidth;
  const int64_t words = b.rows / 2, chain_room = words / kChains * kWordRoom;
  const int64_t columns = b.columns, stride = b.column_stride;
  for (int64_t j = 0; j < round_up(columns, PanelWidth); j += kWords) {
    const int64_t first = std::min(j, columns - 1), count = columns - first;
    const BFloat16* source = b.as<BFloat16>() + first * stride;
    float* target = panels + j / PanelWidth * words * kWordRoom + j % PanelWidth;
    for (int64_t word = 0; word < words; word += kWords) {
      Vector<float> square[kWords];
      const BFloat16* column = source + 2 * word;
      LAZULITE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        __builtin_prefetch(column + kWords * stride);
        square[i] = load(reinterpret_cast<const float*>(column));
        column += i + 1 < count ? stride : 0;
      }
      transpose(square);
      LAZULITE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        float* place = target + i % kChains * chain_room + i / kChains * kWordRoom;
        LAZULITE_UNROLL
        for (int f = 0; f < Words::kFloats; ++f)
          store(place + f * PanelWidth, Words::factor(square[i], f));
      }
      target += kWords / kChains * kWordRoom;
    }
  }
}

// A few rows. Each 16-byte part of a vector is a column of `b`, and each of its lanes is a chain.

// The first terms of every four words come before the second ones.
template <typename Words>
void arrange_for_columns(const Matrix& to, const Matrix& a) {
  constexpr int kSet = kChains * Words::kFloats;
  const int64_t count = to.columns;
  const bool is_float = a.dtype == Dtype::Float32;
  alignas(64) float copied[ChainLoops::kMostDepth];
  for (int64_t row = 0; row < a.rows; ++row) {
    if (!is_float) Words::copy(copied, a.as<BFloat16>() + row * a.row_stride, a.columns);
    const float* const values = is_float ? a.as<float>() + row * a.row_stride : copied;
    float* target = to.as<float>() + row * to.row_stride;
    LAZULITE_INDEPENDENT
    for (int64_t k = 0; k < count; k += kSet) {
      LAZULITE_UNROLL
      for (int i = 0; i < kSet; ++i)
        target[k + i] = values[k + i % kChains * Words::kFloats + i / kChains];
    }
  }
}

// A set is the kParts columns that share a vector of sums. Two sets share the loads of `a`.
inline constexpr int kSetsTogether = 2;
// In all streams together.
inline constexpr int kLinesAhead = 80;

// Adds the products of `Rows` rows of `a` with one line of each column in the sets from
// `first_set`.
template <typename Words, int Rows, int Sets>
[[gnu::always_inline]] inline void add_lines(Vector<float> (&sums)[Rows][Sets], int first_set,
                                             const float* a, int64_t a_stride, const BFloat16* line,
                                             int64_t gap) {
  LAZULITE_UNROLL
  for (int word = 0; word < ChainLoops::kDepthUnit / 2; word += kWords) {
    Vector<float> parts[kSetsTogether][kParts];
    LAZULITE_UNROLL
    for (int set = 0; set < kSetsTogether; ++set) {
      LAZULITE_UNROLL
      for (int i = 0; i < kParts; ++i) {
        const BFloat16* source = line + ((first_set + set) * kParts + i) * gap + 2 * word;
        if (word == 0) __builtin_prefetch(source + kLinesAhead / (Sets * kParts) * 32);
        parts[set][i] = load_once(reinterpret_cast<const float*>(source));
      }
      transpose_parts(parts[set]);
    }
    LAZULITE_UNROLL
    for (int n = 0; n < kParts * Words::kFloats; ++n) {
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const auto factors = splat_part(a + i * a_stride + word * Words::kFloats + n * kChains);
        LAZULITE_UNROLL
        for (int set = 0; set < kSetsTogether; ++set) {
          const auto weights = Words::factor(parts[set][n / Words::kFloats], n % Words::kFloats);
          sums[i][first_set + set] = Words::step(factors, weights, sums[i][first_set + set]);
        }
      }
    }
  }
}

// Dots `Rows` rows of `a` with `count` columns of `b` from each of `Streams` places, `spacing`
// apart.
template <typename Words, int Rows, int Streams>
[[gnu::noinline]] void dot_streams(const Matrix c, const Matrix a, const Matrix b, int64_t count,
                                   int64_t spacing, int64_t block_depth) {
  constexpr int kLineTerms = ChainLoops::kDepthUnit, kLineFloats = kLineTerms / 2 * Words::kFloats;
  constexpr int kSets = Streams / kParts;
  const int64_t gap = spacing * b.column_stride;
  for (int64_t j = 0; j < count; ++j) {
    const BFloat16* line = b.as<BFloat16>() + j * b.column_stride;
    float totals[Rows][kSets][kWords];
    for (int64_t block = 0; block < a.columns; block += block_depth) {
      Vector<float> sums[Rows][kSets] = {};
      const int64_t end = std::min(block + block_depth, a.columns);
      for (int64_t k = block; k < end; k += kLineFloats, line += kLineTerms) {
        LAZULITE_UNROLL
        for (int set = 0; set < kSets; set += kSetsTogether)
          add_lines<Words>(sums, set, a.as<float>() + k, a.row_stride, line, gap);
      }
      LAZULITE_UNROLL
      for (int n = 0; n < Rows * kSets; ++n) {
        // Adding to -0 changes no number.
        float* total = totals[n / kSets][n % kSets];
        const Vector<float> before = block == 0 ? splat(-0.0f) : load(total);
        store(total, add_part_lanes(before, sums[n / kSets][n % kSets]));
      }
    }
    for (int i = 0; i < Rows; ++i) {
      float* target = c.as<float>() + i * c.row_stride + j;
      LAZULITE_UNROLL
      for (int s = 0; s < Streams; ++s)
        target[s * spacing] = totals[i][s / kParts][s % kParts * kChains];
    }
  }
}

template <typename Words, int MostRows, int Streams>
void dot_in_streams(const Matrix& c, const Matrix& a, const Matrix& b, int64_t block_depth) {
  const auto stream = [&](int64_t j, int64_t count, int64_t spacing) {
    for (int64_t i = 0; i < a.rows && count > 0; i += MostRows) {
      dispatch_count<MostRows>(a.rows - i, [&]<int Rows>() {
        dot_streams<Words, Rows, Streams>(c.row_block(i, Rows).column_block(j, c.columns),
                                          a.row_block(i, Rows), b.column_block(j, b.columns), count,
                                          spacing, block_depth);
      });
    }
  };
  const int64_t spacing = b.columns / Streams;
  for (int line = 0; line < kLinesAhead / Streams; ++line) {
    for (int s = 0; s < Streams; ++s) __builtin_prefetch(b.at(0, s * spacing) + 64 * line);
  }
  // Further rows of `a` follow the first ones while a stretch of `b` is still in the cache.
  const int64_t stretch = a.rows <= MostRows ? spacing : 4096 / Streams / b.rows + 1;
  for (int64_t j = 0; j < spacing; j += stretch) stream(j, std::min(stretch, spacing - j), spacing);
  // The columns that are left over come with some that are done, if there are enough.
  if (b.columns < Streams) return stream(0, b.columns, 0);
  if (b.columns % Streams != 0) stream(b.columns - Streams, 1, 1);
}

// A lone row takes eight streams, or it would wait for its own sums. Several take as many as leave
// their sums in registers.
template <typename Words>
void dot_columns(const Matrix& c, const Matrix& a, const Matrix& b, int64_t block_depth) {
  if constexpr (kVectorBytes == 64) {
    dot_in_streams<Words, 4, 8>(c, a, b, block_depth);
  } else if (a.rows == 1) {
    dot_in_streams<Words, 1, 8>(c, a, b, block_depth);
  } else {
    dot_in_streams<Words, 3, 4>(c, a, b, block_depth);
  }
}

}  // namespace lazulite::cpu::LAZULITE_ISA::chains
