#include <algorithm>

#include "base/shape.h"
#include "cpu/simd/dispatch.h"
#include "cpu/simd/minifloats.h"
#include "cpu/simd/narrowing.h"

// Many rows times quantized weights. One instruction multiplies the two 16-bit integers or the four
// bytes in each 32-bit lane, so the tiles are those of the dense kernel with several codes in the
// place of each float. A panel stays in the first-level cache while all the rows pass it.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

constexpr int kWords = kLanes<uint32_t>;
constexpr int kPanelWidth = 2 * kWords;
constexpr int kTileRows = QuantizedTileLoops::kTileRows;
constexpr int kPanelLanes = (20 << 10) / sizeof(uint32_t) / kPanelWidth;
constexpr int kLine = 64, kLargestGroup = 128;

// How a word of codes becomes lanes. Shifting and masking gives one "plane" of them at a time, and
// the activations are permuted to match. Widths other than 4 and 8, and minifloats, are spread to
// bytes first.
template <int Bits, typename Value>
struct Format {
  static constexpr int kBits = Bits;
  static constexpr int kPerLane = 4 / sizeof(Value);
  static constexpr int kPerWord = 32 / Bits;
  static constexpr int kPlanes = kPerWord / kPerLane;
  static constexpr uint32_t kMask = ((1u << Bits) - 1) * (kPerLane == 4 ? 0x01010101 : 0x00010001);

  static void arrange(int16_t* values, int64_t count) {
    Value* target = reinterpret_cast<Value*>(values);
    for (int64_t at = 0; at < count; at += 16) {
      int16_t natural[16];
      Value arranged[16];
      std::memcpy(natural, values + at, sizeof natural);
      LAZULITE_UNROLL
      for (int i = 0; i < 16; ++i) {
        const int word = i / kPerWord, plane = i % kPerWord / kPerLane, slot = i % kPerLane;
        arranged[i] = static_cast<Value>(natural[word * kPerWord + slot * kPlanes + plane]);
      }
      std::memcpy(target + at, arranged, sizeof arranged);
    }
  }
};

template <typename Function>
void dispatch_format(const Quantized& w, bool as_bytes, Function function) {
  if (as_bytes) return function.template operator()<Format<4, int8_t>>();
  if (w.bits == 4 && !w.is_minifloat()) return function.template operator()<Format<4, int16_t>>();
  function.template operator()<Format<8, int16_t>>();
}

void prepare(const Activations& target, const float* x, const Quantized& w) {
  narrow(target, x, w.columns / w.group_size, w.group_size);
  dispatch_format(w, target.as_bytes,
                  [&]<typename Codes>() { Codes::arrange(target.values, w.columns); });
}

// Packing.

struct Panel {
  alignas(64) uint32_t codes[kPanelLanes][kPanelWidth];
  // The smallest group fills four lanes.
  alignas(64) float scales[kPanelLanes / 4][kPanelWidth], biases[kPanelLanes / 4][kPanelWidth];
  int64_t first_group, groups, lanes_per_group;
};

// A vector's height of rows, which may reach past the end of their matrix.
template <typename Stored>
struct RowBand {
  const Stored *first, *end;
  int64_t stride;

  [[gnu::noinline]] Vector<float> load_near_end(const Stored* from) const {
    Stored values[kWords] = {};
    if (from < end) std::memcpy(values, from, std::min<int64_t>(end - from, kWords) * sizeof *from);
    return load(values);
  }

  // Calls `use(k, column k)` for each of the first `count`. Words of codes move as if floats.
  template <typename Use>
  [[gnu::always_inline]] void for_each_column(int64_t count, Use use) const {
    for (int64_t k = 0; k < count; k += kWords) {
      Vector<float> square[kWords];
      if (first + (kWords - 1) * stride + k + kWords <= end) [[likely]] {
        LAZULITE_UNROLL
        for (int i = 0; i < kWords; ++i) square[i] = load(first + i * stride + k);
      } else {
        LAZULITE_UNROLL
        for (int i = 0; i < kWords; ++i) square[i] = load_near_end(first + i * stride + k);
      }
      transpose(square);
      LAZULITE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        if (k + i < count) use(k + i, square[i]);
      }
    }
  }
};

template <typename Codes>
[[gnu::noinline]] void pack_words(uint32_t* lanes, const RowBand<float> words, int64_t count) {
  words.for_each_column(count, [lanes](int64_t k, Vector<float> column) {
    LAZULITE_UNROLL
    for (int plane = 0; plane < Codes::kPlanes; ++plane) {
      store(lanes + (k * Codes::kPlanes + plane) * kPanelWidth,
            (as_lanes<uint32_t>(column) >> (plane * Codes::kBits)) & Codes::kMask);
    }
  });
}

template <typename Codes>
void pack_codes(uint32_t* lanes, const Quantized& w, int64_t row, int64_t first, int64_t count) {
  const auto as_words = [](const uint8_t* bytes) { return reinterpret_cast<const float*>(bytes); };
  const auto start_of = [&](int64_t row) {
    return w.codes + (row * w.columns + first) / 8 * w.bits;
  };
  if (w.bits == Codes::kBits) {
    const int64_t stride = w.columns / Codes::kPerWord;
    return pack_words<Codes>(lanes,
                             {as_words(start_of(row)), as_words(w.codes) + w.rows * stride, stride},
                             count / Codes::kPerWord);
  }
  alignas(64) uint8_t bytes[kWords][2 * kPanelLanes];
  for (int64_t i = 0; i < std::min<int64_t>(kWords, w.rows - row); ++i) {
    kQuantizedLoops.unpack(bytes[i], start_of(row + i), count, w.bits);
    if (w.is_minifloat()) to_levels(bytes[i], count);
  }
  pack_words<Codes>(lanes, {as_words(bytes[0]), as_words(bytes[kWords]), sizeof bytes[0] / 4},
                    count / 4);
}

template <typename Scale>
[[gnu::noinline]] void pack_factors(float* target, const std::byte* all, const Quantized& w,
                                    int64_t row, int64_t first_group, int64_t count) {
  const int64_t stride = w.columns / w.group_size;
  const Scale* factors = reinterpret_cast<const Scale*>(all);
  const RowBand<Scale> band{factors + row * stride + first_group, factors + w.rows * stride,
                            stride};
  band.for_each_column(count, [target](int64_t k, Vector<float> column) {
    store(target + k * kPanelWidth, column);
  });
}

// The panel's groups, of the rows of `w` from `first_row`.
template <typename Codes>
void pack(Panel& panel, const Quantized& w, int64_t first_row) {
  for (int half = 0; half < kPanelWidth; half += kWords) {
    const int64_t row = std::min(first_row + half, w.rows - 1);
    pack_codes<Codes>(panel.codes[0] + half, w, row, panel.first_group * w.group_size,
                      panel.groups * w.group_size);
    dispatch_factors(w, [&]<typename Scale, typename Bias>() {
      pack_factors<Scale>(panel.scales[0] + half, w.scales, w, row, panel.first_group,
                          panel.groups);
      pack_factors<Bias>(panel.biases[0] + half, w.biases, w, row, panel.first_group, panel.groups);
    });
  }
}

// Fetches the next panel's weights in small steps, so that memory works while the tiles do.
class Lookahead {
 public:
  Lookahead(const Quantized& w, int64_t first_row, int64_t rows, int64_t steps) {
    const int64_t code_bytes = w.code_bytes(), scale_bytes = w.scale_bytes();
    next_ = w.codes + first_row * code_bytes;
    end_ = next_ + rows * code_bytes;
    lines_ = (rows * code_bytes / kLine + steps) / steps;
    for (int64_t at = 0; at < rows * scale_bytes; at += kLine) {
      __builtin_prefetch(w.scales + first_row * scale_bytes + at, 0, 2);
      __builtin_prefetch(w.biases + first_row * scale_bytes + at, 0, 2);
    }
  }

  [[gnu::always_inline]] void step() {
    for (int64_t line = 0; line < lines_ && next_ < end_; ++line, next_ += kLine)
      __builtin_prefetch(next_, 0, 2);
  }

 private:
  const uint8_t *next_, *end_;
  int64_t lines_;
};

// Tiles.

using Totals = float[kPanelWidth];

// Adds the integer sums over `count` of a panel's lanes, at least two, to `sums`.
template <typename Sums, int Rows>
[[gnu::always_inline]] inline void add_run(Vector<int32_t> (&sums)[Rows][2],
                                           const int32_t* const (&values)[Rows], const Panel& panel,
                                           int64_t lane, int64_t count) {
  Sums left[Rows], right[Rows];
  const auto add_lane = [&]() __attribute__((always_inline)) {
    const Vector<uint32_t> w_left = load(panel.codes[lane]),
                           w_right = load(panel.codes[lane] + kWords);
    LAZULITE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vector<int32_t> several = splat(values[i][lane]);
      left[i].add(w_left, several);
      right[i].add(w_right, several);
    }
    ++lane;
  };
  const int64_t end = lane + count;
  add_lane();  // Outside the loop, it has nothing to add to.
  // Unrolled, the loop would have its additions regrouped, and its sums spilled.
  _Pragma("GCC unroll 1") do add_lane();
  while (lane != end);
  LAZULITE_UNROLL
  for (int i = 0; i < Rows; ++i) {
    sums[i][0] += left[i].total();
    sums[i][1] += right[i].total();
  }
}

// A group takes several runs if it has more terms than `Sums` can hold.
template <typename Sums, int Rows, bool InRuns>
[[gnu::noinline]] void add_tile(Totals* totals, const Activations* x, const Panel& panel,
                                Lookahead& lookahead) {
  const int64_t first_group = panel.first_group, groups = panel.groups;
  const int64_t lanes_per_group = panel.lanes_per_group;
  const int64_t run = InRuns ? Sums::kMostTerms : lanes_per_group;
  const int32_t* values[Rows];
  LAZULITE_UNROLL
  for (int i = 0; i < Rows; ++i) {
    values[i] = reinterpret_cast<const int32_t*>(x[i].values) + first_group * lanes_per_group;
    if (first_group > 0) continue;
    store(totals[i], Vector<float>{});
    store(totals[i] + kWords, Vector<float>{});
  }

  for (int64_t group = 0, lane = 0; group < groups; ++group) {
    Vector<int32_t> sums[Rows][2] = {};
    const auto add_next_run = [&]() __attribute__((always_inline)) {
      lookahead.step();
      add_run<Sums>(sums, values, panel, lane, run);
      lane += run;
    };
    add_next_run();
    if constexpr (InRuns) {
      do add_next_run();
      while (lane & (lanes_per_group - 1));
    }

    const Vector<float> scales[2] = {load(panel.scales[group]), load(panel.scales[group] + kWords)};
    const Vector<float> biases[2] = {load(panel.biases[group]), load(panel.biases[group] + kWords)};
    LAZULITE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const float x_sum = x[i].sums[first_group + group],
                  x_scale = x[i].scales[first_group + group];
      LAZULITE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto term = group_term(sums[i][half], scales[half], biases[half], splat(x_sum));
        float* total = totals[i] + half * kWords;
        store(total, add_group(load(total), term, x_scale));
      }
    }
  }
}

template <typename Codes>
void multiply_as(const Matrix& c, const Activations* x, const Quantized& w, int64_t first_row) {
  using Sums = std::conditional_t<Codes::kPerLane == 4, ByteSums, PairSums>;
  const Loop deliver = loops().elementwise.cast(Dtype::Float32, c.dtype);
  const int64_t groups = w.columns / w.group_size, strips = ceil_div(c.rows, kTileRows);
  Panel panel;
  panel.lanes_per_group = w.group_size / Codes::kPerLane;
  const int64_t depth = even_block(groups, kPanelLanes / panel.lanes_per_group, 1);
  alignas(64) Totals totals[QuantizedTileLoops::kMaxRows];

  for (int64_t j = 0; j < c.columns; j += kPanelWidth) {
    const int64_t width = std::min<int64_t>(kPanelWidth, c.columns - j);
    Lookahead lookahead(w, first_row + j + width,
                        std::min<int64_t>(kPanelWidth, c.columns - j - width), strips * groups);
    for (panel.first_group = 0; panel.first_group < groups; panel.first_group += depth) {
      panel.groups = std::min(depth, groups - panel.first_group);
      pack<Codes>(panel, w, first_row + j);
      // Strips of even height, since a low tile waits for its own sums.
      for (int64_t row = 0, left = strips; left > 0; --left) {
        const int64_t height = ceil_div(c.rows - row, left), end = row + height;
        dispatch_count<kTileRows>(height, [&]<int Rows>() {
          if constexpr (Sums::kMostTerms * Codes::kPerLane < kLargestGroup) {
            if (panel.lanes_per_group > Sums::kMostTerms)
              return add_tile<Sums, Rows, true>(totals + row, x + row, panel, lookahead);
          }
          add_tile<Sums, Rows, false>(totals + row, x + row, panel, lookahead);
        });
        if (panel.first_group + depth >= groups) {
          for (int64_t i = row; i < end; ++i) deliver(c.at(i, j), width, totals[i]);
        }
        row = end;
      }
    }
  }
}

void multiply(const Matrix& c, const Activations* x, const Quantized& w, int64_t first_row) {
  dispatch_format(w, x->as_bytes,
                  [&]<typename Codes>() { multiply_as<Codes>(c, x, w, first_row); });
}

}  // namespace

constinit const QuantizedTileLoops kQuantizedTileLoops{kPanelWidth, narrow, prepare, multiply};

}  // namespace lazulite::cpu::LAZULITE_ISA
