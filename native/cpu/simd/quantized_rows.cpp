#include "cpu/simd/quantized_dots.h"

// A few rows times quantized weights, which are decoded in registers. Memory is the limit, so the
// next band is prefetched, evenly, while this one is multiplied.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

// Over a block's quads, prefetches half as many bytes as the block has in a band.
template <typename F>
[[gnu::always_inline]] inline void prefetch_at(int quad, Word& codes, Lookahead& lookahead) {
  constexpr int kQuads = F::kValues / 4, kBytes = F::kBytes * kWords / 2;
  constexpr int kSteps = (kBytes + Lookahead::kStepBytes - 1) / Lookahead::kStepBytes;
  if (quad * kSteps % kQuads >= kSteps) return;
  codes = in_order(codes);
  lookahead.step(round_up(ceil_div(kBytes, kSteps), Lookahead::kStreams));
}

template <typename F, typename Dot>
[[gnu::always_inline]] inline Real dot_group(Block block, int group, const int32_t* x,
                                             Lookahead& lookahead) {
  constexpr int kQuads = F::kGroup / 4, kTerms = kQuads * Dot::kParts;
  constexpr int kRun = std::min(kTerms, Dot::kLongestRun);
  Dot dot{{splat(x[0])}};
  _Pragma("GCC unroll 64") for (int quad = 0; quad < kQuads; ++quad) {
    Word codes = F::codes(block, group * kQuads + quad);
    prefetch_at<F>(group * kQuads + quad, codes, lookahead);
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
                                        F::bias(block, group), splat_float(*x));
      x += F::kHasBias;
    }
    total = add_block(total, sum, splat_float(*x++));
  });
  return total;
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
  const int64_t depth = Stretch::capacity(*w.format);
  Stretch stretch(w);

  for (int64_t j = 0; j < c.columns; j += kWords) {
    const int64_t row = first_row + j;
    Real totals[QuantizedLoops::kFewRows] = {};
    for (int64_t first = 0; first < blocks; first += depth) {
      const int64_t count = std::min(depth, blocks - first);
      Lookahead lookahead = stretch.look_ahead(row + kWords, kWords, first, count);
      stretch.fill(row, first, count, lookahead);
      for (int64_t i = 0; i < c.rows; ++i)
        totals[i] =
            add(totals[i], stretch, x.words + (i * blocks + first) * block_words, lookahead);
    }
    for (int64_t i = 0; i < c.rows; ++i)
      deliver(c.at(i, j), std::min<int64_t>(kWords, c.columns - j), &totals[i]);
  }
}

}  // namespace lazulite::cpu::LAZULITE_ISA
