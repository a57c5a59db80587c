#include <algorithm>
#include <atomic>

#include "base/shape.h"
#include "cpu/attention_loops.h"
#include "cpu/simd/dispatch.h"
#include "cpu/simd/math.h"

// No shape of tile changes a bit of either product. A weighted sum of values is one chain of
// multiply-adds. A score has four chains for each panel of features, which take the features in
// turns and are added in order: so a few rows can give each chain a lane, and read keys as they
// lie.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

constexpr int kTileRows = 6;
// A panel of the right operand takes at most half of the first-level cache.
constexpr int kPanelDepth = 64;
template <typename T>
constexpr int kPanelWidth = 4 * kLanes<T>;
template <typename T>
using Panel = T[kPanelDepth][kPanelWidth<T>];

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

// The features of one key or value, widened as they are read.
template <typename Stored>
struct Features {
  const Stored* first;

  Features(const std::byte* start, int64_t /*width*/)
      : first(reinterpret_cast<const Stored*>(start)) {}
  auto vector(int64_t feature) const { return load(first + feature); }
  Stored one(int64_t feature) const { return first[feature]; }
};

template <>
struct Features<uint8_t> {
  const uint8_t* first;
  Vector<float> scale, bias;

  Features(const std::byte* start, int64_t width) : first(reinterpret_cast<const uint8_t*>(start)) {
    uint32_t both;
    std::memcpy(&both, first + width, sizeof both);
    scale = as_lanes<float>(splat(both) << 16);
    bias = as_lanes<float>(splat(both) & 0xffff0000);
  }
  Vector<float> vector(int64_t feature) const {
    return multiply_add(load_as_floats(first + feature), scale, bias);
  }
  float one(int64_t feature) const {
    return multiply_add(float(first[feature]), scale[0], bias[0]);
  }
};

template <typename T, typename Function>
void dispatch_features(Dtype dtype, Function function) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::UInt8) return function.template operator()<uint8_t>();
  }
  dispatch_stored<T>(dtype, function);
}

// Finds a key or a value, and prefetches `Count` elements of an upcoming one.
template <typename Stored, int Count>
[[gnu::always_inline]] inline Features<Stored> features_of(const Scattered& all, uint64_t index,
                                                           int64_t feature) {
  prefetch_upcoming<Stored, Count>(all, index, feature);
  return {all.starts.of[index], all.width};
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

// The two kinds of right operand. `line` finds a row, to read `Count` elements from a column on.
// The rows are dealt to `kChains` chains, `kRun` at a time.
template <typename T, int Chains = 1, int Run = 1>
struct Packed {
  static constexpr int kChains = Chains, kRun = Run;
  const Panel<T>& panel;

  template <int Count>
  Features<T> line(int64_t row, int64_t /*column*/) const {
    return {reinterpret_cast<const std::byte*>(panel[row]), kPanelWidth<T>};
  }
};

template <typename Stored>
struct InPlace {
  static constexpr int kChains = 1, kRun = 1;
  Scattered values;
  int64_t first;

  template <int Count>
  Features<Stored> line(int64_t row, int64_t column) const {
    return features_of<Stored, Count>(values, first + row, column);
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
      const auto from = b.template line<Width * kLanes<T>>(k, column);
      Vector<T> line[Width];
      LAZULITE_UNROLL
      for (int j = 0; j < Width; ++j) line[j] = from.vector(column + j * kLanes<T>);
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vector<T> factor = splat(a[i * a_stride + k]);
        LAZULITE_UNROLL
        for (int j = 0; j < Width; ++j) {
          sums[i * Width + j] = multiply_add(factor, line[j], sums[i * Width + j]);
        }
      }
    };
    if constexpr (kIsOneChain) {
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

// Scores.

// Loads a vector of `Loaded` from each key of a group, which has one for each lane, and transposes
// them.
template <typename T, typename Loaded, typename Stored>
[[gnu::always_inline]] inline void load_transposed(Vector<T> (&square)[kLanes<T>],
                                                   const Scattered& keys, uint64_t group,
                                                   int64_t feature) {
  LAZULITE_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    const auto key = features_of<Stored, 1>(keys, group * kLanes<T> + i, feature);
    if constexpr (std::is_same_v<Loaded, Stored>) {
      square[i] = key.vector(feature);
    } else {
      square[i] = load(reinterpret_cast<const Loaded*>(key.first + feature));
    }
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
        T(features_of<Stored, 0>(keys, group * kLanes<T> + i, k).one(k));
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
[[gnu::always_inline]] inline Vector<float> load_runs(const Features<Stored>& key,
                                                      int64_t feature) {
  if constexpr (sizeof(Stored) * kRun<Stored> < sizeof(float)) return key.vector(feature);
  return load_once(reinterpret_cast<const float*>(key.first + feature));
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
                                              int64_t width, int64_t begin, int64_t end) {
  Vector<float> sums[Rows][Sets] = {};
  for (int64_t k = begin; k < end; k += kRun<Stored> * kLanes<float>) {
    Vector<float> parts[Sets][kParts];
    LAZULITE_UNROLL
    for (int set = 0; set < Sets; ++set) {
      LAZULITE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        parts[set][part] = load_runs<Stored>({keys[4 * part + first_set + set], width}, k);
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
        sum_chains<Stored, Rows, kSets>(sums, set, arranged[0], keys.starts.of + first, width,
                                        begin, end);
      }
      LAZULITE_UNROLL
      for (int i = 0; i < Rows; ++i) store_scores(scores + i * count + first, sums[i], begin > 0);
    }
  }
}

template <typename T>
void score(T* scores, const T* queries, int64_t rows, const Scattered& keys) {
  if (keys.width == 0) return std::fill(scores, scores + rows * keys.starts.count, T(0));
  dispatch_features<T>(keys.dtype, [&]<typename Stored>() {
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

// Weights.

// Passes over NaN.
constexpr auto kLarger = [](auto a, auto b) { return b > a ? b : a; };

template <typename T, typename Combine>
[[gnu::always_inline]] inline T fold_lanes(Vector<T> vector, Combine combine) {
  return fold_terms<T, kLanes<T>>(kLanes<T>, [&](int64_t lane) { return vector[lane]; }, combine);
}

template <typename T>
void exponentiate(const PartialSoftmax<T>& part, T* scores, int64_t count) {
  for (int64_t row = 0; row < part.rows; ++row) {
    Vector<T> highest = splat<T>(-math::kInfinity);
    for (int64_t j = 0; j < count; j += kLanes<T>) {
      highest = kLarger(highest, load(scores + row * count + j));
    }
    part.shifts[row] = fold_lanes<T>(highest, kLarger);
  }
  for (int64_t row = 0; row < part.rows; ++row, scores += count) {
    // A row of -inf alone must give zeros, not the NaN of -inf - -inf.
    const T shift = part.shifts[row] == -math::kInfinity ? 0 : part.shifts[row];
    // A key's position decides its lane, so the order of this sum is fixed.
    Vector<T> total = {};
    for (T* own = scores; own < scores + count; own += kLanes<T>) {
      _Pragma("GCC unroll 1") for (int i = 0; i < kLanes<T>; ++i) {
        own[i] = math::exp_nonpositive(own[i] - shift);
      }
      total += load(own);
    }
    part.totals[row] = fold_lanes<T>(total, [](T a, T b) { return a + b; });
  }
}

// Values.

// Widens `count` features of one value, and pads them with zeros to whole vectors.
template <typename T, typename Stored>
void pack_value(T* line, const Scattered values, int64_t index, int64_t feature, int64_t count) {
  int64_t j = 0;
  for (; j + kLanes<T> <= count; j += kLanes<T>) {
    store(line + j, features_of<Stored, 1>(values, index, feature + j).vector(feature + j));
  }
  if (j < count) store(line + j, Vector<T>{});
  for (; j < count; ++j) line[j] = T(features_of<Stored, 0>(values, index, 0).one(feature + j));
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
  dispatch_features<T>(values.dtype, [&]<typename Stored>() {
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
constexpr AttentionLoops<T> kLoops{kLanes<T>, score<T>, exponentiate<T>, weigh<T>, merge<T>};

}  // namespace

constinit const ByPrecision<AttentionLoops> kAttentionLoops{kLoops<float>, kLoops<double>};

}  // namespace lazulite::cpu::LAZULITE_ISA
