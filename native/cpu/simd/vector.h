#pragma once

// The vector layer: the only files that know which instruction set is being compiled. The portable
// build uses the compiler's generic 16-byte vectors, which become SSE2 or NEON. As every aarch64
// build defines __ARM_NEON, the NEON branch has a macro of its own.
//
// Besides loads, stores and shuffles, each set defines:
//   add_dot_pairs   multiplies 16-bit lanes, and adds each neighbouring pair to a 32-bit lane.
//   add_dot_quads   does so for four bytes, with LAZULITE_DOT_QUADS. Other sets have
//   dot_byte_pairs  for two codes below 128 and two signed bytes, whose sum has 16 bits.
//   look_up         replaces each byte, which is below 16, with that entry of a table.
//   look_up_shorts  does so for 16-bit lanes. It may read one entry past the table.
//   sum_lanes       adds up the lanes of each of several vectors.
// These work on a vector's 16-byte parts:
//   add_part_lanes          adds a part's four floats, in order, to each lane of a total's part.
//   splat_part              loads four floats into every part.
//   load_parts              loads each part from a place of its own.
//   transpose_parts         transposes a square whose elements are parts.
//   transpose_within_parts  transposes the squares that lie side by side in four rows.
// With LAZULITE_FOLDS_LANES there are also:
//   add_neighbours          gives each part the sums of neighbouring lanes, two from each operand.
//   add_short_neighbours    does the same for lanes whose values fit in 16 bits.
//   add_neighbouring_parts  adds neighbouring parts, those of one operand and then the other's.
#ifdef __AVX512F__
#include "cpu/simd/vector_avx512.h"
#elif defined(__AVX2__)
#include "cpu/simd/vector_avx2.h"
#elif defined(LAZULITE_NEON)
#include "cpu/simd/vector_neon.h"
#else
#include "cpu/simd/vector_portable.h"
#endif

namespace lazulite::cpu::LAZULITE_ISA {

// For a vector that is used several times. On x86, GCC would load it again for each use, and would
// gather the prefetches around it into bursts.
template <typename T>
[[gnu::always_inline]] inline Vector<T> load_once(const T* from) {
  Vector<T> vector = load(from);
#ifdef __AVX2__
  asm volatile("" : "+v"(vector));
#endif
  return vector;
}

// Keeps GCC from regrouping a chain of additions, whose terms would then not fit the registers,
// and from gathering the prefetches around it into bursts.
template <typename V>
[[gnu::always_inline]] inline V in_order(V vector) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(vector));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(vector));
#endif
  return vector;
}

template <typename V, int Lanes>
inline void transpose(V (&rows)[Lanes]) {
  std::remove_cvref_t<decltype(rows[0][0])> square[Lanes][Lanes];
  std::memcpy(square, rows, sizeof square);
  for (int row = 0; row < Lanes; ++row) {
    for (int column = 0; column < row; ++column)
      std::swap(square[row][column], square[column][row]);
  }
  std::memcpy(rows, square, sizeof square);
}

#ifndef __AVX2__  // A vector is one part.
inline Vector<float> add_part_lanes(Vector<float> total, Vector<float> a) {
  return total + a[0] + a[1] + a[2] + a[3];
}
inline Vector<float> splat_part(const float* from) { return load(from); }
inline Vector<float> load_parts(const uint8_t* from, int64_t) {
  return as_lanes<float>(load(from));
}
inline void transpose_parts(Vector<float> (&)[1]) {}
inline void transpose_within_parts(Vector<float>* rows) {
  transpose(*reinterpret_cast<Vector<float>(*)[4]>(rows));
}

// Lane by lane, and inlined into an unrolled decoder, it would take minutes to compile.
template <int Count>
[[gnu::noinline]] inline Vector<uint16_t> look_up_shorts(const uint16_t* table,
                                                         Vector<uint16_t> places) {
  for (int lane = 0; lane < kLanes<uint16_t>; ++lane) places[lane] = table[places[lane]];
  return places;
}
#endif

template <typename T, int Count>
inline void sum_lanes(const Vector<T> (&vectors)[Count], T (&sums)[Count]) {
  for (int i = 0; i < Count; ++i) {
    sums[i] = 0;
    for (int lane = 0; lane < kLanes<T>; ++lane) sums[i] += vectors[i][lane];
  }
}

// Combines `term(0)` to `term(count - 1)`, at least one. The running totals fill four vectors,
// which hides the latency of `combine` and keeps the rounding error of a sum small.
template <typename T, int Totals = 4 * kLanes<T>, typename Term, typename Combine>
[[gnu::always_inline]] inline T fold_terms(int64_t count, Term term, Combine combine) {
  if constexpr (Totals * sizeof(T) > 128) {
    if (count < Totals) return fold_terms<T, Totals / 4>(count, term, combine);
  }
  int64_t next = 1;
  T total = term(0);
  if (count >= Totals) {
    T totals[Totals];
    const auto take_terms = [&](int width) __attribute__((always_inline)) {
      _Pragma("GCC unroll 4") for (int lane = 0; lane < width; ++lane) {
        totals[lane] = combine(totals[lane], term(next + lane));
      }
      next += width;
    };
    for (int lane = 0; lane < Totals; ++lane) totals[lane] = term(lane);
    for (next = Totals; next + Totals <= count;) take_terms(Totals);
    LAZULITE_UNROLL
    for (int half = Totals / 2; half > 0; half /= 2) {
      _Pragma("GCC unroll 2") for (int lane = 0; lane < half; ++lane) {
        totals[lane] = combine(totals[lane], totals[lane + half]);
      }
      if (half >= kLanes<T> && next + half <= count) take_terms(half);
    }
    total = totals[0];
  }
  for (; next < count; ++next) total = combine(total, term(next));
  return total;
}

}  // namespace lazulite::cpu::LAZULITE_ISA
