#include "cpu/simd/quantized_dots.h"

// Many rows times quantized weights. One instruction multiplies the four bytes or the two 16-bit
// integers in each lane, so the tiles are those of the dense kernel with several codes in the place
// of each float. A panel stays in the first-level cache while all the rows pass it.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

constexpr int kBands = Panel::kBands;
using Totals = Real[kBands];

// Turns the first `quads` of a panel's terms into what the Dot multiplies.
template <typename Dot>
void split_into_parts(Panel& panel, int64_t quads) {
  for (int64_t quad = quads - 1; quad >= 0; --quad) {
    LAZULITE_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const Word codes = panel.terms[quad][band];
      LAZULITE_UNROLL
      for (int part = 0; part < Dot::kParts; ++part)
        panel.terms[quad * Dot::kParts + part][band] = Dot::part(codes, part);
    }
  }
}

// A strip of activations on its way down a panel. A group is one or more runs of `Run` terms.
template <typename Dot, int Rows, int Run, bool HasBias>
struct Tile {
  const Word (*terms)[kBands];
  const Real (*scales)[kBands], (*biases)[kBands];
  const int32_t* x;
  int64_t runs;

  [[gnu::always_inline]] void add_run(Dot (&dots)[Rows][kBands]) {
    constexpr int kShortRun = std::min(Run, Dot::kLongestRun);
    LAZULITE_UNROLL
    for (int term = 0; term < Run; ++term, ++terms, x += Rows) {
      const Word left = load_once(reinterpret_cast<const uint32_t*>(&(*terms)[0]));
      const Word right = load_once(reinterpret_cast<const uint32_t*>(&(*terms)[1]));
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Integers several = splat(x[i]);
        dots[i][0].add(term % kShortRun, left, several);
        dots[i][1].add(term % kShortRun, right, several);
        if (term % kShortRun == kShortRun - 1) dots[i][0].end_run(), dots[i][1].end_run();
      }
    }
  }

  // Calls `use(row, band, sum)` with the next group added to `sums`.
  template <bool IsOneRun, typename Use>
  [[gnu::always_inline]] void add_next_group(const Real (&sums)[Rows][kBands], bool is_first,
                                             Use use) {
    Dot dots[Rows][kBands];
    LAZULITE_UNROLL
    for (int i = 0; i < Rows; ++i) dots[i][0] = dots[i][1] = Dot{{splat(x[i])}};
    x += Rows;
    if constexpr (IsOneRun) {
      add_run(dots);
    } else {
      int64_t left = runs;
      do add_run(dots);
      while (--left > 0);
    }
    LAZULITE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      LAZULITE_UNROLL
      for (int band = 0; band < kBands; ++band) {
        use(i, band,
            add_group<HasBias>(sums[i][band], is_first, dots[i][band].total(), scales[0][band],
                               biases[0][band], splat_float(x[i])));
      }
    }
    x += HasBias * Rows;
    ++scales, ++biases;
  }
};

template <typename Dot, int Rows, int Run, bool IsOneRun, bool HasBias, bool IsOneGroup>
[[gnu::noinline]] void add_tile(Totals* totals, const int32_t* x, const Panel& panel,
                                int64_t blocks, const Records& records) {
  Tile<Dot, Rows, Run, HasBias> tile{panel.terms, panel.scales, panel.biases, x,
                                     records.terms / Run};
  const int64_t groups = records.groups;
  for (; blocks > 0; --blocks, tile.x += Rows) {
    Real sums[Rows][kBands] = {};
    const auto add_to_total = [&](int i, int band, Real sum, const int32_t* x_scales) {
      totals[i][band] = add_block(totals[i][band], sum, splat_float(x_scales[i]));
    };
    if constexpr (IsOneGroup) {
      tile.template add_next_group<IsOneRun>(sums, true, [&](int i, int band, Real sum) {
        add_to_total(i, band, sum, tile.x + HasBias * Rows);
      });
    } else {
      // Adding to zero changes at most the sign of a zero, which the total then loses.
      _Pragma("GCC unroll 1") for (int64_t group = 0; group < groups; ++group) {
        tile.template add_next_group<IsOneRun>(
            sums, false, [&](int i, int band, Real sum) { sums[i][band] = sum; });
      }
      LAZULITE_UNROLL
      for (int i = 0; i < Rows * kBands; ++i)
        add_to_total(i / kBands, i % kBands, sums[i / kBands][i % kBands], tile.x);
    }
  }
}

struct Kernels {
  void (*split)(Panel&, int64_t);
  void (*add_tile)(Totals*, const int32_t*, const Panel&, int64_t, const Records&);
  int parts;
};

Kernels kernels_for(const quant::Format& format, const Activations& x) {
  Kernels kernels{};
  dispatch_format(format, [&]<typename F>() {
    dispatch_dot<F>(x.bits, [&]<typename Dot>() {
      constexpr int kTerms = F::kGroup / 4 * Dot::kParts, kRun = std::min(kTerms, 8);
      constexpr bool kHasBias = F::kHasBias, kIsOneGroup = +F::kGroup == +F::kValues;
      kernels = {
          Dot::kParts > 1 || Dot::kMeetsLowered ? split_into_parts<Dot> : nullptr,
          x.height == Activations::kLowTile
              ? add_tile<Dot, Activations::kLowTile, kRun, kRun == kTerms, kHasBias, kIsOneGroup>
              : add_tile<Dot, Activations::kHighTile, kRun, kRun == kTerms, kHasBias, kIsOneGroup>,
          Dot::kParts};
    });
  });
  return kernels;
}

}  // namespace

void multiply_tiles(const Matrix& c, const Activations& x, const Quantized& w, int64_t first_row) {
  const Kernels kernels = kernels_for(*w.format, x);
  const Records records(*w.format, kernels.parts);
  const Loop deliver = loops().elementwise.cast(Dtype::Float32, c.dtype);
  const int64_t blocks = w.block_count(), strips = x.rows / x.height;
  Stretch stretch(w);
  Panel panel;
  Totals totals[Activations::kMostInTiles];

  for (int64_t j = 0; j < c.columns; j += Panel::kWidth) {
    const int64_t width = std::min<int64_t>(Panel::kWidth, c.columns - j);
    const int32_t* strip = x.words;
    for (int64_t first = 0; first < blocks; first += records.blocks_in_panel) {
      const int64_t depth = std::min(records.blocks_in_panel, blocks - first);
      Lookahead lookahead = stretch.look_ahead(first_row + j + width, Panel::kWidth, first, depth);
      const uint8_t* const start = lookahead.next;
      for (int band = 0; band < kBands; ++band) {
        stretch.fill(first_row + j + band * kWords, first, depth, lookahead);
        decode(panel, band, stretch);
      }
      const uint8_t* const end =
          start + depth * w.format->bytes * Panel::kWidth / Lookahead::kStreams;
      const int64_t steps = ceil_div(end - lookahead.next, strips * kLine);
      if (kernels.split) kernels.split(panel, depth * w.format->values / 4);
      for (int64_t row = 0; row < x.rows; row += x.height) {
        if (first == 0) std::memset(totals + row, 0, x.height * sizeof *totals);
        for (int64_t i = 0; i < steps && lookahead.next < end; ++i) lookahead.step();
        kernels.add_tile(totals + row, strip, panel, depth, records);
        strip += depth * records.block_words * x.height;
        if (first + depth < blocks) continue;
        for (int64_t i = row; i < std::min(row + x.height, c.rows); ++i)
          deliver(c.at(i, j), width, totals[i]);
      }
    }
  }
}

}  // namespace lazulite::cpu::LAZULITE_ISA
