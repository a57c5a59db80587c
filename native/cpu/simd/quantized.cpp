#include <algorithm>

#include "cpu/simd/dispatch.h"
#include "cpu/simd/minifloats.h"
#include "cpu/simd/narrowing.h"

namespace lazulite::cpu::LAZULITE_ISA {
namespace {

constexpr int kWords = kLanes<uint32_t>;
constexpr int kStreams = 4;
constexpr int kLine = 64, kBytesAhead = 1536, kScalesAhead = 64;

// Calls `function.operator()<bits>()`.
template <typename Function>
void dispatch_bits(int64_t bits, Function function) {
  [&]<int... Bits>(std::integer_sequence<int, Bits...>) {
    ((bits == Bits ? function.template operator()<Bits>() : void()), ...);
  }(std::integer_sequence<int, 1, 2, 3, 4, 5, 6, 7, 8>());
}

// Gives each of the eight codes in the low bits of a 64-bit word, or of each lane, its own byte.
template <int Bits, typename Word>
[[gnu::always_inline]] inline Word spread_to_bytes(Word word) {
  const auto split = [&word](int codes, uint64_t every) __attribute__((always_inline)) {
    const uint64_t mask = ((uint64_t{1} << (codes * Bits)) - 1) * every;
    word = (word & mask) | ((word >> (codes * Bits)) & mask) << (codes * 8);
  };
  split(4, 1);
  split(2, 0x0000000100000001);
  split(1, 0x0001000100010001);
  return word;
}

// A vector of codes as bytes. It reads up to seven bytes past them.
template <int Bits>
[[gnu::always_inline]] inline Vector<uint64_t> load_as_bytes(const uint8_t* packed) {
  uint64_t words[kLanes<uint64_t>];
  LAZULITE_UNROLL
  for (int lane = 0; lane < kLanes<uint64_t>; ++lane)
    std::memcpy(&words[lane], packed + lane * Bits, 8);
  return spread_to_bytes<Bits>(load(words));
}

void unpack_nibbles(uint8_t* codes, const uint8_t* packed, int64_t count) {
  LAZULITE_INDEPENDENT
  for (int64_t i = 0; i < count / 2; ++i) {
    codes[2 * i] = packed[i] & 15;
    codes[2 * i + 1] = packed[i] >> 4;
  }
}

void unpack(uint8_t* codes, const uint8_t* packed, int64_t count, int64_t bits) {
  dispatch_bits(bits, [&]<int Bits>() {
    if constexpr (Bits == 8) return void(std::memcpy(codes, packed, count));
    if constexpr (Bits == 4) return unpack_nibbles(codes, packed, count);
    int64_t i = 0;
    for (; (count - i - kVectorBytes) * Bits >= 64; i += kVectorBytes) {
      store(reinterpret_cast<uint64_t*>(codes + i), load_as_bytes<Bits>(packed + i / 8 * Bits));
    }
    for (; i < count; i += 8) {
      uint64_t word = 0;
      std::memcpy(&word, packed + i / 8 * Bits, Bits);
      word = spread_to_bytes<Bits>(word);
      std::memcpy(codes + i, &word, 8);
    }
  });
}

template <typename Factor>
[[gnu::always_inline]] inline Vector<float> splat_factor(const std::byte* all, int64_t group) {
  const Factor factor = reinterpret_cast<const Factor*>(all)[group];
  if constexpr (sizeof factor > 1) {
    return splat(float(factor));
  } else {
    Factor copies[kWords];
    std::fill_n(copies, kWords, factor);
    return load(copies);
  }
}

void dequantize(float* out, const Quantized& w, int64_t row, int64_t first, int64_t count) {
  uint8_t codes[QuantizedLoops::kMaxRun];
  unpack(codes, w.codes + (row * w.columns + first) / 8 * w.bits, count, w.bits);
  const int group_shift = std::countr_zero(static_cast<uint64_t>(w.group_size));
  if (w.is_minifloat()) to_levels(codes, count);
  dispatch_factors(w, [&]<typename Scale, typename Bias>() {
    for (int64_t i = 0; i < count;) {
      const int64_t group = (row * w.columns + first + i) >> group_shift;
      const int64_t end = std::min(count, ((group + 1) << group_shift) - row * w.columns - first);
      const Vector<float> scale = splat_factor<Scale>(w.scales, group);
      const Vector<float> bias = splat_factor<Bias>(w.biases, group);
      for (; i < end; i += kLanes<float>) store(out + i, load_as_floats(codes + i) * scale + bias);
    }
  });
}

// A few rows. Activations become integers with a scale for each group, so that the codes are
// multiplied as they lie. A step takes one vector of words: shifting and masking gives one "plane"
// of codes at a time, and the activations are dealt out into planes to match.

// Codes that would straddle two lanes are spread to bytes first.
template <int Bits>
constexpr int kLaneBits = Bits == 2 || Bits == 4 ? Bits : 8;

// A step's codes, each in kLaneBits bits.
template <int Bits, typename Lane>
[[gnu::always_inline]] inline Vector<Lane> load_step(const uint8_t* packed) {
  if constexpr (Bits == kLaneBits<Bits>) {
    return load_once(reinterpret_cast<const Lane*>(packed));
  } else {
    return reinterpret_cast<Vector<Lane>>(load_as_bytes<Bits>(packed));
  }
}

template <int Bits, typename Lanes>
[[gnu::always_inline]] inline Lanes plane_of(Lanes lanes, int plane) {
  const Lanes shifted = lanes >> (plane * kLaneBits<Bits>);
  const bool is_last = (plane + 1) * kLaneBits<Bits> == 8 * sizeof lanes[0];
  return is_last ? shifted : shifted & ((1 << kLaneBits<Bits>)-1);
}

// A row of activations. Word i of each plane meets word i of the codes.
struct Planes {
  int32_t* words;
  int64_t stride;

  template <typename Lane>
  Lane* plane(int index) const {
    return reinterpret_cast<Lane*>(words + index * stride);
  }
  Planes from(int64_t word) const { return {words + word, stride}; }
};

// Deals `count` values out to `Count` planes in turn, keeping the bits from `Shift` up.
template <typename Lane, int Count, int Shift = 0>
void deal(Planes x, const int16_t* values, int64_t count) {
  LAZULITE_INDEPENDENT
  for (int64_t lane = 0; lane < count / Count; ++lane) {
    LAZULITE_UNROLL
    for (int plane = 0; plane < Count; ++plane)
      x.plane<Lane>(plane)[lane] = static_cast<Lane>(values[lane * Count + plane] >> Shift);
  }
}

// Each kind of step has `arrange`, which fills its kPlanes planes, and `dot`, which gives in each
// lane the sum over one word's codes of code times activation.
template <int Bits>
struct StepSizes {
  static constexpr int kWordCodes = 32 / kLaneBits<Bits>;
  static constexpr int kBytes = kWords * kWordCodes * Bits / 8;
  // No less than the size of what `dot` gives in a lane.
  static constexpr int64_t kLargest = INT32_MAX;
};

#ifndef LAZULITE_DOT_QUADS

template <int Bits, bool AsLevels = false>
struct WideStep : StepSizes<Bits> {
  static constexpr int kPlanes = 16 / kLaneBits<Bits>;
  static constexpr auto arrange = deal<int16_t, kPlanes>;

  [[gnu::always_inline]] static Vector<int32_t> dot(const uint8_t* packed, Planes x) {
    const Vector<uint16_t> lanes = load_step<Bits, uint16_t>(packed);
    Vector<int32_t> sums{};
    LAZULITE_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      sums = add_dot_pairs(sums, as_lanes<int16_t>(codes_of(lanes, plane)),
                           load(x.plane<int16_t>(plane)));
    }
    return sums;
  }

  [[gnu::always_inline]] static Vector<uint16_t> codes_of(Vector<uint16_t> lanes, int plane) {
    if (!AsLevels) return plane_of<Bits>(lanes, plane);
    // A lookup takes the two planes that lie a byte apart.
    const auto both =
        as_lanes<uint16_t>(levels_of(as_lanes<uint8_t>(lanes >> plane % 2 * 4 & 0x0f0f)));
    return plane < 2 ? both & 255 : both >> 8;
  }
};

#else

// With dot products of bytes, the lanes are bytes. An activation is 256 times its signed high byte
// plus its unsigned low byte, so two products give the very sums that 16-bit lanes give.
template <int Bits, bool AsLevels = false>
struct WideStep : StepSizes<Bits> {
  static constexpr int kPlanes = 16 / kLaneBits<Bits>, kHalf = kPlanes / 2;

  static void arrange(Planes x, const int16_t* values, int64_t count) {
    deal<int8_t, kHalf, 8>(x, values, count);
    deal<uint8_t, kHalf>(x.from(kHalf * x.stride), values, count);
  }

  [[gnu::always_inline]] static Vector<int32_t> dot(const uint8_t* packed, Planes x) {
    // Both sides of a product are signed or neither is, so 8-bit codes are shifted into the signed
    // range. What that adds depends on the activations alone, and all streams share it.
    constexpr int8_t kOffset = Bits == 8 ? -128 : 0;
    const Vector<uint8_t> lanes = load_step<Bits, uint8_t>(packed);
    Vector<int32_t> sums{};
    if constexpr (kOffset != 0)
      sums = -add_dot_quads(sums, splat(kOffset), load(x.plane<int8_t>(0)));
    LAZULITE_UNROLL
    for (int plane = 0; plane < kHalf; ++plane) {
      const auto codes = as_lanes<int8_t>(codes_of(lanes, plane));
      sums = add_dot_quads(sums, codes + kOffset, load(x.plane<int8_t>(plane)));
    }
    sums <<= 8;
    LAZULITE_UNROLL
    for (int plane = 0; plane < kHalf; ++plane)
      sums = add_dot_quads(sums, codes_of(lanes, plane), load(x.plane<uint8_t>(kHalf + plane)));
    return sums;
  }

  [[gnu::always_inline]] static Vector<uint8_t> codes_of(Vector<uint8_t> lanes, int plane) {
    return AsLevels ? levels_of(plane_of<Bits>(lanes, plane)) : plane_of<Bits>(lanes, plane);
  }
};

#endif

// With activations of 8 bits, a step's bytes meet its low nibbles and then its high ones.
struct ByteStep : StepSizes<4> {
  static constexpr int kPlanes = 2;
  static constexpr int64_t kLargest = kWordCodes * 15 * 127;
  static constexpr auto arrange = deal<int8_t, kPlanes>;

  [[gnu::always_inline]] static Vector<int32_t> dot(const uint8_t* packed, Planes x) {
    const Vector<uint32_t> words = load_step<4, uint32_t>(packed);
    ByteSums sums;
    sums.add(words & 0x0f0f0f0f, load(x.plane<int32_t>(0)));
    sums.add((words >> 4) & 0x0f0f0f0f, load(x.plane<int32_t>(1)));
    return sums.total();
  }
};

// Calls `function.operator()<Step>()`.
template <typename Function>
void dispatch_step(const Quantized& w, bool as_bytes, Function function) {
  if (as_bytes) return function.template operator()<ByteStep>();
  if (w.is_minifloat()) return function.template operator()<WideStep<4, true>>();
  dispatch_bits(w.bits, [&]<int Bits>() {
    if constexpr (Bits != 1 && Bits != 7) function.template operator()<WideStep<Bits>>();
  });
}

template <typename Step>
Planes planes_of(const Activations& x, const Quantized& w) {
  return {reinterpret_cast<int32_t*>(x.values), Activations::padded(w.columns) / Step::kWordCodes};
}

template <typename Step>
void prepare_planes(const Activations& target, const float* x, const Quantized& w) {
  constexpr int64_t kPiece = 1024, kRepeatedWords = Activations::kRepeated / Step::kWordCodes;
  const Planes planes = planes_of<Step>(target, w);
  alignas(64) int16_t values[kPiece];
  int64_t group = 0;
  for (int64_t at = 0; at < w.columns; at += kPiece) {
    const int64_t count = std::min(kPiece, w.columns - at), groups = count / w.group_size;
    narrow({values, target.scales + group, target.sums + group, target.as_bytes}, x + at, groups,
           w.group_size);
    Step::arrange(planes.from(at / Step::kWordCodes), values, count);
    group += groups;
  }
  std::fill_n(target.sums + group, kWords, 0.0f);
  const int64_t row_words = w.columns / Step::kWordCodes;
  for (int plane = 0; plane < Step::kPlanes; ++plane) {
    int32_t* const words = planes.plane<int32_t>(plane);
    if (row_words >= kRepeatedWords) {
      std::memcpy(words + row_words, words, kRepeatedWords * sizeof *words);
    } else {
      for (int64_t i = 0; i < kRepeatedWords; ++i) words[row_words + i] = words[i];
    }
  }
}

void prepare(const Activations& target, const float* x, const Quantized& w) {
  dispatch_step(w, target.as_bytes, [&]<typename Step>() { prepare_planes<Step>(target, x, w); });
}

// `height` rows of the weights from each of kStreams places, `spacing` apart. As in the dense
// kernel, distant rows make several sequential streams. A full band has a row for each lane.
struct Band {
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
[[gnu::always_inline]] inline Vector<int32_t> fold_lanes(int first, const Source& vector) {
  if constexpr (Count == 1) {
    return vector(first);
  } else {
    const Vector<int32_t> low = fold_lanes<Count / 2, Largest>(first, vector);
    const Vector<int32_t> high = fold_lanes<Count / 2, Largest>(first + Count / 2, vector);
    if (Count > 4) return add_neighbouring_parts(low, high);
    if (Count / 2 * Largest <= INT16_MAX) return add_short_neighbours(low, high);
    return add_neighbours(low, high);
  }
}

// Puts the result of `fold_lanes` in order: the sums from each of its `Streams` side by side.
template <int Streams>
[[gnu::always_inline]] inline Vector<float> by_stream(Vector<int32_t> folded) {
  constexpr int kEach = kWords / Streams, kEachInPart = 4 / Streams;
  if (kEach == kEachInPart || Streams == 1) return as_lanes<float>(folded);
  const Vector<int32_t> stream = lane_numbers() / kEach, sum = lane_numbers() % kEach;
  return pick_lanes(as_lanes<float>(folded),
                    sum / kEachInPart * 4 + stream * kEachInPart + sum % kEachInPart);
}

// Fills the band's sums. A stream runs on from one row into the next, and the activations wrap
// around with it, so a row need not be whole vectors long.
template <typename Step, int GroupSize>
void sum_groups(const Band& band, const Activations& x) {
  constexpr int kGroupWords = GroupSize / Step::kWordCodes;
  // The steps within one group make a run, which is added up lane by lane.
  constexpr int kRun = std::max(kGroupWords / kWords, 1), kGroupLanes = kGroupWords / kRun;
  // In a turn, each stream takes enough steps for the sums of all to fill whole vectors.
  constexpr int kSteps = std::max(kGroupLanes / kStreams, 1) * kRun;
  constexpr int kGroups = kSteps * kWords / kGroupWords;
  static_assert(kGroups * GroupSize <= Activations::kRepeated);

  const Planes planes = planes_of<Step>(x, band.w);
  const int64_t row_words = band.groups * kGroupWords, gap = band.spacing * band.code_bytes;
  const int64_t sums_gap = band.sums_gap();
  const uint8_t* codes = band.w.codes + band.first_row * band.code_bytes;
  int32_t* target = band.sums;
  const int32_t* const end = target + band.height * band.groups;

  for (int64_t word = 0; target < end; target += kGroups, codes += kSteps * Step::kBytes) {
    const auto run = [&](int index) __attribute__((always_inline)) {
      const uint8_t* const stream = codes + index % kStreams * gap;
      Vector<int32_t> sums{};
      LAZULITE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int step = index / kStreams * kRun + i, offset = step * Step::kBytes;
        if (offset % kLine < Step::kBytes) __builtin_prefetch(stream + offset + kBytesAhead);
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
template <typename Scale, typename Bias>
[[gnu::always_inline]] inline void load_terms(Vector<float> (&terms)[kWords], const Band& band,
                                              int64_t group, Vector<float> x_sums) {
  constexpr int kHeight = Band::kFullHeight;
  const int64_t groups = band.groups, first = band.first_row * groups + group;
  const int64_t gap = band.spacing * groups, last = (band.height - 1) * groups;
  // The loads visit the rows by turns, while the prefetches go through the next band in order.
  const int64_t ahead = kHeight * groups + (kHeight - 1) * group + kScalesAhead;
  const int32_t* sums = band.sums + group;
  const Scale* scales = reinterpret_cast<const Scale*>(band.w.scales) + first;
  // The compiler decodes a byte once for both factors if it sees that they are one.
  const Bias* biases =
      reinterpret_cast<const Bias*>(sizeof(Bias) == 1 ? band.w.scales : band.w.biases) + first;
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
          group_term(load(sums + row), load(scales + row), load(biases + row), x_sums);
    }
  }
}

// Turns the band's sums into its products. A row's terms are made side by side, as its scales lie,
// and then transposed, so that each row adds them up in a lane of its own.
template <typename Scale, typename Bias>
void add_groups(float* out, const Band& band, const Activations& x) {
  constexpr int kHeight = Band::kFullHeight;
  Vector<float> totals{};
  for (int64_t group = 0; group < band.groups; group += kWords) {
    // Otherwise GCC keeps a running address for each of the loads, and runs out of registers.
    asm("" : "+r"(group));
    Vector<float> terms[kWords];
    load_terms<Scale, Bias>(terms, band, group, load(x.sums + group));
    transpose(terms);
    const int64_t count = band.groups - group;
    LAZULITE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if (i >= count) break;
      totals = add_group(totals, terms[i], x.scales[group + i]);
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

void dot_rows(const Matrix& c, const Activations* x, const Quantized& w, int64_t first_row,
              int32_t* scratch) {
  void (*sum)(const Band&, const Activations&) = nullptr;
  void (*add)(float*, const Band&, const Activations&) = nullptr;
  dispatch_step(w, x->as_bytes, [&]<typename Step>() {
    dispatch_group_size(w.group_size, [&]<int GroupSize>() { sum = sum_groups<Step, GroupSize>; });
  });
  dispatch_factors(w, [&]<typename Scale, typename Bias>() { add = add_groups<Scale, Bias>; });

  const int64_t groups = w.columns / w.group_size;
  const auto stream = [&](int64_t begin, int64_t end, int64_t spacing) {
    for (int64_t j = begin; j < end; j += Band::kFullHeight) {
      const int64_t height = std::min<int64_t>(Band::kFullHeight, end - j);
      const Band band{w, groups, w.code_bytes(), first_row + j, height, spacing, scratch};
      // A second row of activations follows the first while the weights are still in the cache.
      for (int64_t i = 0; i < c.rows; ++i) {
        sum(band, x[i]);
        add(c.as<float>() + i * c.row_stride + j, band, x[i]);
      }
    }
  };
  const int64_t spacing = c.columns / kStreams;
  stream(0, spacing, spacing);
  stream(spacing * kStreams, c.columns, 0);
}

}  // namespace

constinit const QuantizedLoops kQuantizedLoops{unpack, dequantize, prepare, dot_rows};

}  // namespace lazulite::cpu::LAZULITE_ISA
