#include <algorithm>
#include <atomic>

#include "cpu/simd/attention_tiles.h"

// No shape of tile changes a bit of either product. A weighted sum of values is one chain of
// multiply-adds. A score has four chains for each panel of features, which take the features in
// turns and are added in order: so a few rows can give each chain a lane, and read keys as they
// lie.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

using namespace attending;

// Prefetches `Count` elements of what the caller will read next.
template <typename Stored, int Count>
[[gnu::always_inline]] inline void prefetch_upcoming(const Scattered& all, uint64_t index,
                                                     int64_t feature) {
  constexpr int kSize = sizeof(Stored);
  LAZULITE_UNROLL
  for (int byte = 0; byte < Count * kSize; byte += kCacheLine) {
    all.upcoming.prefetch(index, feature * kSize + byte);
  }
}

// Finds `Count` elements of a key or a value, and prefetches as many of an upcoming one.
template <typename Stored, int Count>
[[gnu::always_inline]] inline const Stored* features_of(const Scattered& all, uint64_t index,
                                                        int64_t feature) {
  prefetch_upcoming<Stored, Count>(all, index, feature);
  return reinterpret_cast<const Stored*>(all.starts.of[index]) + feature;
}

// A right operand of `multiply` that is read where it lies.
template <typename Stored>
struct InPlace {
  static constexpr int kChains = 1, kRun = 1;
  Scattered values;
  int64_t first;

  template <int Count>
  const Stored* line(int64_t row, int64_t column) const {
    return features_of<Stored, Count>(values, first + row, column);
  }
};

// Scores.

// Loads a vector of `Loaded` from each key of a group, which has one for each lane, and transposes
// them.
template <typename T, typename Loaded, typename Stored>
[[gnu::always_inline]] inline void load_transposed(Vector<T> (&square)[kLanes<T>],
                                                   const Scattered& keys, uint64_t group,
                                                   int64_t feature) {
  LAZULITE_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    square[i] = load(reinterpret_cast<const Loaded*>(
        features_of<Stored, 1>(keys, group * kLanes<T> + i, feature)));
  }
  transpose(square);
  // Stops the compiler from keeping the keys' addresses, for which there are too few registers.
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

// For each feature from `begin` to `end`, calls `visit(feature, vector)` with one key in each lane.
template <typename T, typename Stored, typename Visit>
[[gnu::always_inline]] inline void for_each_feature(const Scattered keys, uint64_t group,
                                                    int64_t begin, int64_t end, Visit visit) {
  Vector<T> square[kLanes<T>];
  int64_t k = begin;
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    // Moving two features in each lane halves the shuffles.
    for (; k + 2 * kLanes<T> <= end; k += 2 * kLanes<T>) {
      load_transposed<T, T, Stored>(square, keys, group, k);
      LAZULITE_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        const Vector<uint32_t> pairs = as_lanes<uint32_t>(square[i]);
        visit(k + 2 * i, as_lanes<T>(pairs << 16));
        visit(k + 2 * i + 1, as_lanes<T>(pairs & 0xffff0000));
      }
    }
  }
  for (; k + kLanes<T> <= end; k += kLanes<T>) {
    load_transposed<T, Stored, Stored>(square, keys, group, k);
    LAZULITE_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) visit(k + i, square[i]);
  }
  for (; k < end; ++k) {
    T lanes[kLanes<T>];
    _Pragma("GCC unroll 1") for (int i = 0; i < kLanes<T>; ++i) lanes[i] =
        T(*features_of<Stored, 0>(keys, group * kLanes<T> + i, k));
    visit(k, load(lanes));
  }
}

template <typename T, typename Stored, typename Right>
[[gnu::noinline]] void score_by_panels(T* scores, const T* queries, int64_t rows,
                                       const Scattered keys) {
  alignas(64) Panel<T> panel;
  for (int64_t first = 0; first < keys.starts.count; first += kPanelWidth<T>) {
    const int64_t columns = std::min<int64_t>(kPanelWidth<T>, keys.starts.count - first);
    for (int64_t feature = 0; feature < keys.width; feature += kPanelDepth) {
      const int64_t depth = std::min<int64_t>(kPanelDepth, keys.width - feature);
      for (int64_t column = 0; column < columns; column += kLanes<T>) {
        const auto pack = [&](int64_t k, Vector<T> features) __attribute__((always_inline)) {
          store(panel[k - feature] + column, features);
        };
        for_each_feature<T, Stored>(keys, (first + column) / kLanes<T>, feature, feature + depth,
                                    pack);
      }
      multiply<T>({scores + first, queries + feature, keys.starts.count, keys.width, rows, columns,
                   depth, feature > 0},
                  Right{panel});
    }
  }
}

// A few rows. Each 16-byte part of a vector is a key, and each of its four lanes is a chain.

constexpr int kChains = 4;
constexpr int kFewRows = 4;
constexpr int kMostFeatures = 512;
// How many features a lane holds as it is loaded.
template <typename Stored>
constexpr int kRun = std::is_same_v<Stored, BFloat16> ? 2 : 1;

// In each part, two lanes of `a` and two of `b` in turns: the first two, or with `Half` the last.
template <int Half>
[[gnu::always_inline]] inline Vector<float> interleave(Vector<float> a, Vector<float> b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(
        a, b, (Lane % 2 * kLanes<float> + Lane / 4 * 4 + 2 * Half + Lane % 4 / 2)...);
  }(std::make_integer_sequence<int, kLanes<float>>());
}

// Adds up each part's chains. Lane `set` of a part of the result comes from that part of sums[set].
[[gnu::always_inline]] inline void store_scores(float* scores, const Vector<float> (&sums)[4],
                                                bool accumulates) {
  const Vector<float> low[2] = {interleave<0>(sums[0], sums[2]), interleave<0>(sums[1], sums[3])};
  const Vector<float> high[2] = {interleave<1>(sums[0], sums[2]), interleave<1>(sums[1], sums[3])};
  Vector<float> total = interleave<0>(low[0], low[1]);
  if (accumulates) total += load(scores);
  total += interleave<1>(low[0], low[1]);
  total += interleave<0>(high[0], high[1]);
  store(scores, total + interleave<1>(high[0], high[1]));
}

// A vector with a run of features in each lane.
template <typename Stored>
[[gnu::always_inline]] inline Vector<float> load_runs(const Stored* from) {
  if constexpr (std::is_same_v<Stored, Float16>) return load(from);
  return load_once(reinterpret_cast<const float*>(from));
}

// Turn `n` of the features that transposed `parts` hold.
template <typename Stored>
[[gnu::always_inline]] inline Vector<float> turn_of(const Vector<float> (&parts)[kParts], int n) {
  if constexpr (kRun<Stored> == 1) return parts[n];
  const Vector<uint32_t> pairs = as_lanes<uint32_t>(parts[n / 2]);
  return as_lanes<float>(n % 2 == 0 ? pairs << 16 : pairs & 0xffff0000);
}

// Sets the chains of `Sets` sets from `first_set` on, over the features from `begin` to `end`.
template <typename Stored, int Rows, int Sets>
[[gnu::always_inline]] inline void sum_chains(Vector<float> (&all)[Rows][4], int first_set,
                                              const float* queries, const std::byte* const* keys,
                                              int64_t begin, int64_t end) {
  Vector<float> sums[Rows][Sets] = {};
  for (int64_t k = begin; k < end; k += kRun<Stored> * kLanes<float>) {
    Vector<float> parts[Sets][kParts];
    LAZULITE_UNROLL
    for (int set = 0; set < Sets; ++set) {
      LAZULITE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const std::byte* const key = keys[4 * part + first_set + set];
        parts[set][part] = load_runs(reinterpret_cast<const Stored*>(key) + k);
      }
      transpose_parts(parts[set]);
    }
    LAZULITE_UNROLL
    for (int n = 0; n < kParts * kRun<Stored>; ++n) {
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vector<float> factors = splat_part(queries + i * kMostFeatures + k + n * kChains);
        LAZULITE_UNROLL
        for (int set = 0; set < Sets; ++set) {
          sums[i][set] = multiply_add(factors, turn_of<Stored>(parts[set], n), sums[i][set]);
        }
      }
    }
  }
  LAZULITE_UNROLL
  for (int n = 0; n < Rows * Sets; ++n)
    all[n / Sets][first_set + n % Sets] = sums[n / Sets][n % Sets];
}

// Each turn's features come together, as `turn_of` gives the keys'.
template <typename Stored>
void arrange_query(float* arranged, const float* query, int64_t width) {
  constexpr int kTurns = kChains * kRun<Stored>;
  for (int64_t k = 0; k < width; k += kTurns) {
    LAZULITE_UNROLL
    for (int i = 0; i < kTurns; ++i)
      arranged[k + i] = query[k + i % kChains * kRun<Stored> + i / kChains];
  }
}

template <typename Stored, int Rows>
[[gnu::noinline]] void score_in_place(float* scores, const float* queries, const Scattered keys) {
  // As many as leave their sums in registers.
  constexpr int kSets = Rows == 1 && kParts < 4 ? 4 : 2;
  const int64_t count = keys.starts.count, width = keys.width;
  alignas(64) float arranged[Rows][kMostFeatures];
  for (int i = 0; i < Rows; ++i) arrange_query<Stored>(arranged[i], queries + i * width, width);

  for (uint64_t group = 0; group < uint64_t(count) / kLanes<float>; ++group) {
    const uint64_t first = group * kLanes<float>;
    for (int64_t begin = 0; begin < width; begin += kPanelDepth) {
      const int64_t end = std::min(begin + kPanelDepth, width);
      Vector<float> sums[Rows][4];
      LAZULITE_UNROLL
      for (int set = 0; set < 4; set += kSets) {
        LAZULITE_UNROLL
        for (int i = 0; i < kSets * kParts; ++i) {
          prefetch_upcoming<Stored, kPanelDepth>(keys, first + set * kParts + i, begin);
        }
        sum_chains<Stored, Rows, kSets>(sums, set, arranged[0], keys.starts.of + first, begin, end);
      }
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) store_scores(scores + i * count + first, sums[i], begin > 0);
    }
  }
}

template <typename T>
void score(T* scores, const T* queries, int64_t rows, const Scattered& keys) {
  if (keys.width == 0) return std::fill(scores, scores + rows * keys.starts.count, T(0));
  dispatch_stored<T>(keys.dtype, [&]<typename Stored>() {
    if constexpr (std::is_same_v<T, float>) {
      if (keys.width % (kRun<Stored> * kLanes<T>) == 0 && keys.width <= kMostFeatures) {
        using Chained = Packed<T, kChains, kRun<Stored>>;
        if (rows > kFewRows)
          return score_by_panels<T, Stored, Chained>(scores, queries, rows, keys);
        return dispatch_count<kFewRows>(
            rows, [&]<int Rows>() { score_in_place<Stored, Rows>(scores, queries, keys); });
      }
    }
    // Doubles, and heads that fill no whole vectors, are one chain for any number of rows.
    score_by_panels<T, Stored, Packed<T>>(scores, queries, rows, keys);
  });
}

template <typename T>
void cap(T* scores, int64_t count, T limit) {
  const T reciprocal = 1 / limit;
  LAZULITE_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) scores[i] = limit * math::tanh(scores[i] * reciprocal);
}

// Weights.

// exp(score - shift) for `Count` vectors, where no score is above the shift. Each stage takes all
// of them, so that their chains overlap. Less than the least normal number gives 0.
template <int Count>
[[gnu::always_inline]] inline void exponentiate_vectors(float* scores, float shift) {
  using V = Vector<float>;
  // Beside 1.5 * 2^23 a float has no bits for a fraction, and its last ones are a biased exponent.
  constexpr float kShift = 0x1.8p23f + 127, kLowest = -88;
  // 2^r for |r| <= 1/2, within 1e-7.
  constexpr int kDegree = 5;
  constexpr float kTerms[kDegree + 1] = {0.00132647274f, 0.00967151297f, 0.0555073375f,
                                         0.240222421f,   0.693146978f,   1};
  V powers[Count], rests[Count], results[Count];
  LAZULITE_UNROLL
  for (int i = 0; i < Count; ++i) {
    const V x = kLarger(load(scores + i * kLanes<float>) - shift, splat(kLowest));
    const V shifted = multiply_add(x, splat(math::kLog2E), splat(kShift));
    powers[i] = as_lanes<float>(as_lanes<int32_t>(shifted) << 23);
    rests[i] = multiply_add(x, splat(math::kLog2E), kShift - shifted);
    results[i] = splat(kTerms[0]);
  }
  LAZULITE_UNROLL
  for (int term = 1; term <= kDegree; ++term) {
    LAZULITE_UNROLL
    for (int i = 0; i < Count; ++i) {
      results[i] = multiply_add(results[i], rests[i], splat(kTerms[term]));
    }
  }
  LAZULITE_UNROLL
  for (int i = 0; i < Count; ++i) store(scores + i * kLanes<float>, results[i] * powers[i]);
}

template <int Count>
void exponentiate_vectors(double* scores, double shift) {
  for (int i = 0; i < Count * kLanes<double>; ++i) scores[i] = std::exp(scores[i] - shift);
}

// Each stage takes all the rows, whose chains of dependent instructions then overlap.
template <typename T>
void exponentiate(const PartialSoftmax<T>& part, T* scores, int64_t count) {
  constexpr int kTogether = kVectorBytes == 64 ? 8 : 4;
  for (int64_t row = 0; row < part.rows; ++row) {
    Vector<T> highest = splat<T>(-math::kInfinity);
    _Pragma("GCC unroll 4") for (int64_t j = 0; j < count; j += kLanes<T>) {
      highest = kLarger(highest, load(scores + row * count + j));
    }
    part.shifts[row] = fold_lanes<T>(highest, kLarger);
  }
  for (int64_t row = 0; row < part.rows; ++row) {
    // A row of -inf alone must give zeros, not the NaN of -inf - -inf.
    const T shift = part.shifts[row] == -math::kInfinity ? 0 : part.shifts[row];
    int64_t j = 0;
    for (; j + kTogether * kLanes<T> <= count; j += kTogether * kLanes<T>) {
      exponentiate_vectors<kTogether>(scores + row * count + j, shift);
    }
    for (; j < count; j += kLanes<T>) exponentiate_vectors<1>(scores + row * count + j, shift);
  }
  for (int64_t row = 0; row < part.rows; ++row) {
    // A key's position decides its lane, so the order of this sum is fixed.
    Vector<T> total = {};
    _Pragma("GCC unroll 4") for (int64_t j = 0; j < count; j += kLanes<T>) {
      total += load(scores + row * count + j);
    }
    part.totals[row] = fold_lanes<T>(total, kSum);
  }
}

// Values.

// Widens `count` features of one value, and pads them with zeros to whole vectors.
template <typename T, typename Stored>
void pack_value(T* line, const Scattered values, int64_t index, int64_t feature, int64_t count) {
  int64_t j = 0;
  for (; j + kLanes<T> <= count; j += kLanes<T>) {
    store(line + j, load(features_of<Stored, 1>(values, index, feature + j)));
  }
  if (j < count) store(line + j, Vector<T>{});
  for (; j < count; ++j) line[j] = T(*features_of<Stored, 0>(values, index, feature + j));
}

template <typename T, typename Stored>
void weigh_by_panels(const Product<T>& whole, const Scattered& values, int64_t first) {
  alignas(64) Panel<T> panel;
  for (int64_t feature = 0; feature < values.width; feature += kPanelWidth<T>) {
    const int64_t count = std::min<int64_t>(kPanelWidth<T>, values.width - feature);
    for (int64_t k = 0; k < whole.depth; ++k) {
      pack_value<T, Stored>(panel[k], values, first + k, feature, count);
    }
    Product<T> product = whole;
    product.c += feature;
    product.columns = round_up(count, kLanes<T>);
    multiply(product, Packed<T>{panel});
  }
}

template <typename T>
void weigh(const PartialSoftmax<T>& part, const T* weights, int64_t stride,
           const Scattered& values) {
  // One strip of rows reads each value once, and gains nothing from packing.
  const bool reads_in_place = part.rows <= kTileRows && values.width % kLanes<T> == 0;
  dispatch_stored<T>(values.dtype, [&]<typename Stored>() {
    for (int64_t first = 0; first < values.starts.count; first += kPanelDepth) {
      const int64_t depth = std::min<int64_t>(kPanelDepth, values.starts.count - first);
      const Product<T> product{part.values, weights + first, part.pitch, stride,
                               part.rows,   values.width,    depth,      first > 0};
      if (reads_in_place) {
        multiply(product, InPlace<Stored>{values, first});
      } else {
        weigh_by_panels<T, Stored>(product, values, first);
      }
    }
  });
}

// What a sum made under the shift `from` is worth under the shift `to`, which is no lower.
template <typename T>
[[gnu::always_inline]] inline T rescaling(T from, T to) {
  return math::exp_nonpositive(from == to ? 0 : from - to);
}

template <typename T>
void merge(const PartialSoftmax<T>& whole, const PartialSoftmax<T>& part) {
  T kept[AttentionLoops<T>::kMaxRows], added[AttentionLoops<T>::kMaxRows];
  const int64_t rows = whole.rows, pitch = whole.pitch;
  LAZULITE_INDEPENDENT
  for (int64_t row = 0; row < rows; ++row) {
    const T shift = kLarger(whole.shifts[row], part.shifts[row]);
    kept[row] = rescaling(whole.shifts[row], shift);
    added[row] = rescaling(part.shifts[row], shift);
    whole.shifts[row] = shift;
    whole.totals[row] = whole.totals[row] * kept[row] + part.totals[row] * added[row];
  }
  for (int64_t row = 0; row < rows; ++row) {
    T* const values = whole.values + row * pitch;
    const T* const more = part.values + row * pitch;
    const Vector<T> keep = splat(kept[row]), add = splat(added[row]);
    for (int64_t j = 0; j < pitch; j += kLanes<T>) {
      store(values + j, multiply_add(load(values + j), keep, load(more + j) * add));
    }
  }
}

template <typename T>
constexpr AttentionLoops<T> loops_with(const CodedLoops* coded) {
  return {kLanes<T>, score<T>, cap<T>, exponentiate<T>,
          weigh<T>,  merge<T>, coded,  std::is_same_v<T, float> ? attend_to_all : nullptr};
}

}  // namespace

constinit const ByPrecision<AttentionLoops> kAttentionLoops{loops_with<float>(&kCodedLoops),
                                                            loops_with<double>(nullptr)};

}  // namespace lazulite::cpu::LAZULITE_ISA
