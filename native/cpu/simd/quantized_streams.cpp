#include "cpu/simd/dispatch.h"
#include "cpu/simd/quantized_dots.h"
#include "cpu/simd/rounding.h"

// A few rows times affine weights of 4 or 8 bits. Their codes fill whole lanes, and so can be
// multiplied as they lie, with only the groups' sums transposed. That decodes a small model a fifth
// faster than transposing the codes does, and gives the same bits.
#ifdef LAZULITE_FOLDS_LANES
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

constexpr int kStreams = 4;
constexpr int kBytesAhead = 1536, kScalesAhead = 64;

// A step takes one vector of words. Shifting and masking gives one plane of codes at a time, and
// the activations are dealt out into planes to match: word i of each meets word i of the codes.
struct Planes {
  int32_t* words;
  int64_t stride;

  template <typename Lane>
  Lane* plane(int index) const {
    return reinterpret_cast<Lane*>(words + index * stride);
  }
  Planes from(int64_t word) const { return {words + word, stride}; }
};

// A row of activations: its planes, and then each group's scale and the sum of its integers.
struct PreparedRow {
  // The kernel reads on from the end of a row into this many values of its start.
  static constexpr int64_t kRepeated = 512;

  static int64_t padded_values(const Quantized& w) { return round_up(w.columns + kRepeated, 256); }
  static int64_t padded_groups(const Quantized& w) { return round_up(w.block_count() + 16, 16); }
  static int64_t size(const Quantized& w, int64_t) {
    return padded_values(w) / 2 + 2 * padded_groups(w);
  }

  PreparedRow(const Activations& x, int64_t row, const Quantized& w)
      : words(x.words + row * size(w, x.bits)),
        values(padded_values(w)),
        scales(reinterpret_cast<float*>(words + values / 2)),
        sums(scales + padded_groups(w)) {}

  template <typename Step>
  Planes planes() const {
    return {words, values / Step::kWordCodes};
  }

  int32_t* words;
  int64_t values;
  float *scales, *sums;
};

// A step's `dot` gives in each lane the sum over one word's codes of code times activation, which
// is no larger than kLargest.
template <int Bits>
struct ShortStep {
  using Value = int16_t;
  static constexpr int kWordCodes = 32 / Bits, kPlanes = 16 / Bits;
  static constexpr int64_t kLargest = INT32_MAX;

  [[gnu::always_inline]] static Integers dot(const uint8_t* packed, Planes x) {
    const Vector<uint16_t> lanes = load_once(reinterpret_cast<const uint16_t*>(packed));
    Integers sums{};
    LAZULITE_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      const Vector<uint16_t> shifted = lanes >> plane * Bits;
      const Vector<uint16_t> codes =
          plane + 1 == kPlanes ? shifted : shifted & uint16_t{(1 << Bits) - 1};
      sums = add_dot_pairs(sums, as_lanes<int16_t>(codes), load(x.plane<int16_t>(plane)));
    }
    return sums;
  }
};

struct ByteStep {
  using Value = int8_t;
  static constexpr int kWordCodes = 8, kPlanes = 2;
  static constexpr int64_t kLargest = kWordCodes * 15 * 127;

  [[gnu::always_inline]] static Integers dot(const uint8_t* packed, Planes x) {
    const Word words = load_once(reinterpret_cast<const uint32_t*>(packed));
    ByteDot<15> dot{};
    dot.add(0, words & 0x0f0f0f0f, load(x.plane<int32_t>(0)));
    dot.add(1, words >> 4 & 0x0f0f0f0f, load(x.plane<int32_t>(1)));
    dot.end_run();
    return dot.sums;
  }
};

// Calls `function.operator()<Step, group size>()`.
template <typename Function>
void dispatch_step(const quant::Format& format, int64_t bits, Function function) {
  const auto with = [&]<typename Step>(Step) {
    if (format.values == 32) return function.template operator()<Step, 32>();
    if (format.values == 64) return function.template operator()<Step, 64>();
    function.template operator()<Step, 128>();
  };
  if (format.has_byte_codes()) return with(ShortStep<8>{});
  bits == 8 ? with(ByteStep{}) : with(ShortStep<4>{});
}

template <typename Step>
void deal(Planes x, const int16_t* values, int64_t count) {
  using Value = typename Step::Value;
  LAZULITE_INDEPENDENT
  for (int64_t lane = 0; lane < count / Step::kPlanes; ++lane) {
    LAZULITE_UNROLL
    for (int plane = 0; plane < Step::kPlanes; ++plane)
      x.plane<Value>(plane)[lane] = static_cast<Value>(values[lane * Step::kPlanes + plane]);
  }
}

template <typename Step, int GroupSize>
void prepare_planes(const PreparedRow& target, const float* x, int64_t columns) {
  constexpr int64_t kPiece = 1024, kRepeatedWords = PreparedRow::kRepeated / Step::kWordCodes;
  const Planes planes = target.planes<Step>();
  alignas(64) int16_t values[kPiece];
  int64_t group = 0;
  for (int64_t at = 0; at < columns; at += kPiece) {
    const int64_t count = std::min(kPiece, columns - at);
    for (int64_t i = 0; i < count; i += GroupSize, ++group) {
      const auto rounding =
          Rounding::of<GroupSize>(x + at + i, std::numeric_limits<typename Step::Value>::max());
      target.sums[group] =
          static_cast<float>(rounding.template apply<GroupSize>(values + i, x + at + i));
      target.scales[group] = rounding.scale;
    }
    deal<Step>(planes.from(at / Step::kWordCodes), values, count);
  }
  std::fill_n(target.sums + group, kWords, 0.0f);
  const int64_t row_words = columns / Step::kWordCodes;
  for (int plane = 0; plane < Step::kPlanes; ++plane) {
    int32_t* const words = planes.plane<int32_t>(plane);
    if (row_words >= kRepeatedWords) {
      std::memcpy(words + row_words, words, kRepeatedWords * sizeof *words);
    } else {
      for (int64_t i = 0; i < kRepeatedWords; ++i) words[row_words + i] = words[i];
    }
  }
}

void prepare_for_streams(const Activations& target, int64_t row, const float* x,
                         const Quantized& w) {
  dispatch_step(*w.format, target.bits, [&]<typename Step, int GroupSize>() {
    prepare_planes<Step, GroupSize>(PreparedRow(target, row, w), x, w.columns);
  });
}

// `height` rows of the weights from each of kStreams places, `spacing` apart. As in the dense
// kernel, distant rows make several sequential streams. A full band has a row for each lane.
struct StreamBand {
  static constexpr int kFullHeight = kWords / kStreams;

  const Quantized& w;
  int64_t groups, code_bytes, first_row, height, spacing;
  // The integer sum of each group. Those of a stream have room for a vector more behind them.
  int32_t* sums;

  int64_t sums_gap() const { return kFullHeight * groups + kWords; }
};

// Adds up `Count` vectors, from `vector(first)` on, whose lanes are no larger than `Largest`. Each
// lane of the result holds `Count` neighbours from one of them. Four vectors in a row get a lane
// each in every 16-byte part, since shuffles within those parts are the cheap ones.
template <int Count, int64_t Largest, typename Source>
[[gnu::always_inline]] inline Integers fold_lanes(int first, const Source& vector) {
  if constexpr (Count == 1) {
    return vector(first);
  } else {
    const Integers low = fold_lanes<Count / 2, Largest>(first, vector);
    const Integers high = fold_lanes<Count / 2, Largest>(first + Count / 2, vector);
    if (Count > 4) return add_neighbouring_parts(low, high);
    if (Count / 2 * Largest <= INT16_MAX) return add_short_neighbours(low, high);
    return add_neighbours(low, high);
  }
}

// Puts the result of `fold_lanes` in order: the sums from each of its `Streams` side by side.
template <int Streams>
[[gnu::always_inline]] inline Real by_stream(Integers folded) {
  constexpr int kEach = kWords / Streams, kEachInPart = 4 / Streams;
  if (kEach == kEachInPart || Streams == 1) return as_lanes<float>(folded);
  const Integers stream = lane_numbers() / kEach, sum = lane_numbers() % kEach;
  return pick_lanes(as_lanes<float>(folded),
                    sum / kEachInPart * 4 + stream * kEachInPart + sum % kEachInPart);
}

// Fills the band's sums. A stream runs on from one row into the next, and the activations wrap
// around with it, so a row need not be whole vectors long.
template <typename Step, int GroupSize>
void sum_groups(const StreamBand& band, const PreparedRow& x) {
  constexpr int kGroupWords = GroupSize / Step::kWordCodes;
  // The steps within one group make a run, which is added up lane by lane.
  constexpr int kRun = std::max(kGroupWords / kWords, 1), kGroupLanes = kGroupWords / kRun;
  // In a turn, each stream takes enough steps for the sums of all to fill whole vectors.
  constexpr int kSteps = std::max(kGroupLanes / kStreams, 1) * kRun;
  constexpr int kGroups = kSteps * kWords / kGroupWords;
  static_assert(kGroups * GroupSize <= PreparedRow::kRepeated);

  const Planes planes = x.planes<Step>();
  const int64_t row_words = band.groups * kGroupWords, gap = band.spacing * band.code_bytes;
  const int64_t sums_gap = band.sums_gap();
  const uint8_t* codes = band.w.blocks + band.first_row * band.code_bytes;
  int32_t* target = band.sums;
  const int32_t* const end = target + band.height * band.groups;

  for (int64_t word = 0; target < end; target += kGroups, codes += kSteps * kVectorBytes) {
    const auto run = [&](int index) __attribute__((always_inline)) {
      const uint8_t* const stream = codes + index % kStreams * gap;
      Integers sums{};
      LAZULITE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int step = index / kStreams * kRun + i, offset = step * kVectorBytes;
        if (offset % kLine == 0) __builtin_prefetch(stream + offset + kBytesAhead);
        sums += Step::dot(stream + offset, planes.from(word + step * kWords));
      }
      return sums;
    };
    float sums[kStreams * kGroups];  // Integers, which move as if floats.
    LAZULITE_UNROLL
    for (int i = 0; i < kStreams * kGroups / kWords; ++i) {
      const auto folded = fold_lanes<kGroupLanes, kRun * Step::kLargest>(i * kGroupLanes, run);
      store(sums + i * kWords, by_stream<std::min(kGroupLanes, kStreams)>(folded));
    }
    LAZULITE_UNROLL
    for (int s = 0; s < kStreams; ++s)
      std::memcpy(target + s * sums_gap, sums + s * kGroups, kGroups * sizeof *sums);
    for (word += kSteps * kWords; word >= row_words;) word -= row_words;
  }
}

// The terms of a vector's worth of groups in each row of the band, from `group` on.
template <typename Scale>
[[gnu::always_inline]] inline void load_terms(Real (&terms)[kWords], const StreamBand& band,
                                              int64_t group, Real x_sums) {
  constexpr int kHeight = StreamBand::kFullHeight;
  const int64_t groups = band.groups, first = band.first_row * groups + group;
  const int64_t gap = band.spacing * groups, last = (band.height - 1) * groups;
  // The loads visit the rows by turns, while the prefetches go through the next band in order.
  const int64_t ahead = kHeight * groups + (kHeight - 1) * group + kScalesAhead;
  const int32_t* sums = band.sums + group;
  const Scale* scales = reinterpret_cast<const Scale*>(band.w.scales) + first;
  const Scale* biases = reinterpret_cast<const Scale*>(band.w.biases) + first;
  LAZULITE_UNROLL
  for (int s = 0; s < kStreams; ++s, sums += band.sums_gap(), scales += gap, biases += gap) {
    LAZULITE_UNROLL
    for (int i = 0; i < kHeight * kWords; i += kLine / sizeof(Scale)) {
      __builtin_prefetch(scales + ahead + i);
      __builtin_prefetch(biases + ahead + i);
    }
    LAZULITE_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      const int64_t row = i * groups < last ? i * groups : last;
      terms[s * kHeight + i] =
          add_group<true>(Real{}, true, __builtin_convertvector(load(sums + row), Real),
                          load(scales + row), load(biases + row), x_sums);
    }
  }
}

// Keeps memory busy while no codes are read, by going on from where `sum_groups` has prefetched.
[[gnu::always_inline]] inline void prefetch_codes(const StreamBand& band, int64_t turn) {
  constexpr int kLines = kWords / kStreams;
  const int64_t end = (band.first_row + band.height) * band.code_bytes;
  const uint8_t* ahead = band.w.blocks + end + kBytesAhead + turn * kLines * kLine;
  LAZULITE_UNROLL
  for (int s = 0; s < kStreams; ++s, ahead += band.spacing * band.code_bytes) {
    LAZULITE_UNROLL
    for (int i = 0; i < kLines; ++i) __builtin_prefetch(ahead + i * kLine);
  }
}

// Turns the band's sums into its products. A row's terms are made side by side, as its scales lie,
// and then transposed, so that each row adds them up in a lane of its own.
template <typename Scale>
void add_groups(float* out, const StreamBand& band, const PreparedRow& x) {
  constexpr int kHeight = StreamBand::kFullHeight;
  Real totals{};
  for (int64_t group = 0; group < band.groups; group += kWords) {
    // Otherwise GCC keeps a running address for each of the loads, and runs out of registers.
    asm("" : "+r"(group));
    Real terms[kWords];
    load_terms<Scale>(terms, band, group, load(x.sums + group));
    prefetch_codes(band, group / kWords);
    transpose(terms);
    const int64_t count = band.groups - group;
    LAZULITE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if (i >= count) break;
      totals = add_block(totals, terms[i], splat(x.scales[group + i]));
    }
  }
  float products[kWords];
  store(products, totals);
  const int64_t spacing = band.spacing, height = band.height;
  LAZULITE_UNROLL
  for (int s = 0; s < kStreams; ++s) {
    if (height == kHeight) [[likely]] {
      std::memcpy(out + s * spacing, products + s * kHeight, sizeof(float[kHeight]));
    } else {
      std::copy_n(products + s * kHeight, height, out + s * spacing);
    }
  }
}

void dot_streams(const Matrix& c, const Activations& x, const Quantized& w, int64_t first_row,
                 int32_t* scratch) {
  void (*sum)(const StreamBand&, const PreparedRow&) = nullptr;
  void (*add)(float*, const StreamBand&, const PreparedRow&) = nullptr;
  dispatch_step(*w.format, x.bits,
                [&]<typename Step, int GroupSize>() { sum = sum_groups<Step, GroupSize>; });
  dispatch_stored<float>(w.scale_dtype, [&]<typename Scale>() { add = add_groups<Scale>; });

  static_assert(QuantizedLoops::kFewRows == 3);
  const PreparedRow rows[] = {{x, 0, w}, {x, 1, w}, {x, 2, w}};
  const int64_t groups = w.block_count(), code_bytes = w.block_bytes();
  const auto stream = [&](int64_t begin, int64_t end, int64_t spacing) {
    for (int64_t j = begin; j < end; j += StreamBand::kFullHeight) {
      const int64_t height = std::min<int64_t>(StreamBand::kFullHeight, end - j);
      const StreamBand band{w, groups, code_bytes, first_row + j, height, spacing, scratch};
      // A second row of activations follows the first while the weights are still in the cache.
      for (int64_t i = 0; i < c.rows; ++i) {
        sum(band, rows[i]);
        add(c.as<float>() + i * c.row_stride + j, band, rows[i]);
      }
    }
  };
  const int64_t spacing = c.columns / kStreams;
  stream(0, spacing, spacing);
  stream(spacing * kStreams, c.columns, 0);
}

}  // namespace

constinit const StreamLoops kStreamLoops{PreparedRow::size, prepare_for_streams, dot_streams};

}  // namespace lazulite::cpu::LAZULITE_ISA
#endif
