#include "cpu/simd/quantized_dots.h"

// A few rows times quantized weights, which are decoded in registers. Memory is the limit, so the
// next band is prefetched, evenly, while this one is multiplied.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

#ifndef STREAMS
#define STREAMS 1
#endif
#ifndef HINT
#define HINT 2
#endif
#ifndef AHEAD
#define AHEAD 1
#endif
constexpr int kStreams = STREAMS;

// The next band's blocks, as several streams, which memory serves faster than one.
struct Lookahead {
  const uint8_t* next;
  int64_t gap;

  // Step `step` of `Steps`, which together fetch a band's worth of one block.
  template <int Bytes, int Steps>
  [[gnu::always_inline]] void fetch(int step) {
    constexpr int kBytes = Bytes * kWords / kStreams, kLines = (kBytes + kLine - 1) / kLine;
    constexpr int kCount = kLines * kStreams;
    LAZULITE_UNROLL
    for (int i = step * kCount / Steps; i < (step + 1) * kCount / Steps; ++i)
      __builtin_prefetch(next + i % kStreams * gap + i / kStreams * kLine, 0, HINT);
    if (step == Steps - 1) next += kBytes;
  }
};

template <typename F, typename Dot>
[[gnu::always_inline]] inline Real dot_group(Block block, int group, const int32_t* x,
                                             Lookahead& lookahead) {
  constexpr int kQuads = F::kGroup / 4, kTerms = kQuads * Dot::kParts;
  constexpr int kRun = std::min(kTerms, Dot::kLongestRun);
  Dot dot{{splat(x[0])}};
  _Pragma("GCC unroll 64") for (int quad = 0; quad < kQuads; ++quad) {
    const Word codes = F::codes(block, group * kQuads + quad);
    lookahead.fetch<F::kBytes, F::kValues / 4>(group * kQuads + quad);
    LAZULITE_UNROLL
    for (int part = 0; part < Dot::kParts; ++part) {
      const int term = quad * Dot::kParts + part;
      dot.add(term % kRun, Dot::part(codes, part), splat(x[1 + term]));
      if (term % kRun == kRun - 1) dot.end_run();
    }
  }
  return dot.total();
}

template <typename F, typename Dot>
[[gnu::noinline]] Real add_stretch(Real total, const Stretch& stretch, const int32_t* x,
                                   Lookahead lookahead) {
  constexpr Records kRecords(quant::Format::of<F>("", ""), Dot::kParts);
  stretch.for_each_block<F>([&](Block block) __attribute__((always_inline)) {
    Real sum{};
    LAZULITE_UNROLL
    for (int group = 0; group < kRecords.groups; ++group) {
      const Real dot = dot_group<F, Dot>(block, group, x, lookahead);
      x += 1 + kRecords.terms;
      sum = add_group<F::kHasBias != 0>(sum, group == 0, dot, F::scale(block, group),
                                        F::bias(block, group), x);
      x += F::kHasBias;
    }
    total = add_block(total, sum, *x++);
  });
  return total;
}

void prefetch_factors(const Quantized& w, int64_t first_row) {
  const int64_t bytes = w.scale_bytes();
  for (int64_t at = first_row * bytes; at < (first_row + kWords) * bytes; at += kLine) {
    __builtin_prefetch(w.scales + at, 0, 2);
    if (w.biases) __builtin_prefetch(w.biases + at, 0, 2);
  }
}

}  // namespace

void dot_rows(const Matrix& c, const Activations& x, const Quantized& w, int64_t first_row) {
  Real (*add)(Real, const Stretch&, const int32_t*, Lookahead) = nullptr;
  int parts = 0;
  dispatch_format(*w.format, [&]<typename F>() {
    dispatch_dot<F>(x.bits,
                    [&]<typename Dot>() { add = add_stretch<F, Dot>, parts = Dot::kParts; });
  });
  const Loop deliver = loops().elementwise.cast(Dtype::Float32, c.dtype);
  const int64_t block_words = Records(*w.format, parts).block_words, blocks = w.block_count();
  const int64_t depth = Stretch::capacity(*w.format), row_bytes = w.block_bytes();
  Stretch stretch;

  for (int64_t j = 0; j < c.columns; j += kWords) {
    const int64_t row = first_row + j;
    const uint8_t* const next_band = w.blocks + (row + AHEAD * kWords) * row_bytes;
    prefetch_factors(w, row + AHEAD * kWords);
    Real totals[QuantizedLoops::kFewRows] = {};
    for (int64_t first = 0; first < blocks; first += depth) {
      stretch.fill(w, row, first, std::min(depth, blocks - first));
      const Lookahead lookahead{next_band + first * w.format->bytes * kWords / kStreams,
                                row_bytes * kWords / kStreams};
      for (int64_t i = 0; i < c.rows; ++i)
        totals[i] =
            add(totals[i], stretch, x.words + (i * blocks + first) * block_words, lookahead);
    }
    for (int64_t i = 0; i < c.rows; ++i)
      deliver(c.at(i, j), std::min<int64_t>(kWords, c.columns - j), &totals[i]);
  }
}

}  // namespace lazulite::cpu::LAZULITE_ISA
