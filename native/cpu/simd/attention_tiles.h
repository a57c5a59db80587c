#pragma once

#include <algorithm>

#include "base/shape.h"
#include "cpu/attention_loops.h"
#include "cpu/simd/dispatch.h"
#include "cpu/simd/math.h"

// The small matrix products of attention, of floats or of pairs of 16-bit integers.
namespace lazulite::cpu::LAZULITE_ISA::attending {

extern const CodedLoops kCodedLoops;
void attend_to_all(const WholeHead& head, float* room);

inline constexpr int kTileRows = 6;
// A panel of the right operand takes at most half of the first-level cache.
inline constexpr int kPanelDepth = 64;
template <typename T>
inline constexpr int kPanelWidth = 4 * kLanes<T>;
template <typename T>
using Panel = T[kPanelDepth][kPanelWidth<T>];

// Passes over NaN.
inline constexpr auto kLarger = [](auto a, auto b) { return b > a ? b : a; };
inline constexpr auto kSum = [](auto a, auto b) { return a + b; };

template <typename T, typename Combine>
[[gnu::always_inline]] inline T fold_lanes(Vector<T> vector, Combine combine) {
  return fold_terms<T, kLanes<T>>(kLanes<T>, [&](int64_t lane) { return vector[lane]; }, combine);
}

template <typename V>
[[gnu::always_inline]] inline V add_product(V a, V b, V sums) {
  if constexpr (std::is_same_v<V, Vector<int32_t>>) {
    return add_dot_pairs(sums, as_lanes<int16_t>(a), as_lanes<int16_t>(b));
  } else {
    return multiply_add(a, b, sums);
  }
}

// c = a b, or c += a b.
template <typename T>
struct Product {
  T* c;
  const T* a;
  int64_t c_stride, a_stride;
  int64_t rows, columns, depth;
  bool accumulates;
};

// A right operand. `line` finds `Count` elements from a row and a column on.
// The rows are dealt to `kChains` chains, `kRun` at a time.
template <typename T, int Chains = 1, int Run = 1>
struct Packed {
  static constexpr int kChains = Chains, kRun = Run;
  const Panel<T>& panel;

  template <int Count>
  const T* line(int64_t row, int64_t column) const {
    return panel[row] + column;
  }
};

template <int Rows, int Width, typename T, typename Right>
[[gnu::noinline]] void multiply_tile(const Product<T>& product, int64_t row, int64_t column,
                                     Right b) {
  const int64_t c_stride = product.c_stride, a_stride = product.a_stride, depth = product.depth;
  T* const c = product.c + row * c_stride + column;
  const T* const a = product.a + row * a_stride;
  const auto place = [&](int n) { return c + n / Width * c_stride + n % Width * kLanes<T>; };
  constexpr bool kIsOneChain = Right::kChains == 1;
  const bool accumulates = product.accumulates;
  _Pragma("GCC unroll 1") for (int chain = 0; chain < Right::kChains; ++chain) {
    Vector<T> sums[Rows * Width];
    _Pragma("GCC unroll 24") for (int n = 0; n < Rows * Width; ++n) {
      sums[n] = kIsOneChain && accumulates ? load(place(n)) : Vector<T>{};
    }
    const auto add_line = [&](int64_t k) __attribute__((always_inline)) {
      const auto* const from = b.template line<Width * kLanes<T>>(k, column);
      Vector<T> line[Width];
      LAZULITE_UNROLL
      for (int j = 0; j < Width; ++j) line[j] = load(from + j * kLanes<T>);
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vector<T> factor = splat(a[i * a_stride + k]);
        LAZULITE_UNROLL
        for (int j = 0; j < Width; ++j) {
          sums[i * Width + j] = add_product(factor, line[j], sums[i * Width + j]);
        }
      }
    };
    if constexpr (std::is_integral_v<T>) {
      // Unrolled, GCC regroups the additions, for which there are too few registers.
      _Pragma("GCC unroll 1") for (int64_t k = 0; k < depth; ++k) add_line(k);
    } else if constexpr (kIsOneChain) {
      _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k) add_line(k);
    } else {
      // Hiding the start keeps GCC from giving each address in the loop a register of its own.
      int64_t k = chain * Right::kRun;
      asm("" : "+r"(k));
      do {
        LAZULITE_UNROLL
        for (int i = 0; i < Right::kRun; ++i) add_line(k + i);
      } while ((k += Right::kChains * Right::kRun) < depth);
    }
    if (!kIsOneChain && (accumulates || chain > 0)) {
      _Pragma("GCC unroll 24") for (int n = 0; n < Rows * Width; ++n) sums[n] += load(place(n));
    }
    _Pragma("GCC unroll 24") for (int n = 0; n < Rows * Width; ++n) store(place(n), sums[n]);
  }
}

// In the widest tiles whose sums fit the registers. The columns fill whole vectors.
template <int Rows, int Width = (kVectorBytes == 64 || Rows <= 3 ? 4 : 2), typename T,
          typename Right>
void multiply_strip(const Product<T>& product, int64_t row, int64_t column, Right b) {
  for (; column + Width * kLanes<T> <= product.columns; column += Width * kLanes<T>) {
    multiply_tile<Rows, Width>(product, row, column, b);
  }
  if constexpr (Width > 1) multiply_strip<Rows, Width / 2>(product, row, column, b);
}

template <typename T, typename Right>
void multiply(const Product<T>& product, Right b) {
  for (int64_t row = 0; row < product.rows; row += kTileRows) {
    dispatch_count<kTileRows>(product.rows - row,
                              [&]<int Rows>() { multiply_strip<Rows>(product, row, 0, b); });
  }
}

}  // namespace lazulite::cpu::LAZULITE_ISA::attending
