#include "cpu/simd/attention_tiles.h"

// Attention over keys and values of 8 bits. Queries and weights are rounded to 16-bit integers, so
// both products are exact, and no shape of tile changes a bit of them.
namespace lazulite::cpu::LAZULITE_ISA::attending {
namespace {

// Heads are read in pieces of one vector of codes. The last piece may overlap the one before it.
constexpr int kPiece = kVectorBytes;
constexpr int kWords = kLanes<int32_t>;
// Up to this many rows read the codes where they lie, with their sums in registers.
constexpr int kFewRows = kVectorBytes == 64 ? 4 : 2;
constexpr int kLargestCode = 255, kMiddleCode = 128;

int64_t piece_count(int64_t width) { return std::max<int64_t>(ceil_div(width, kPiece), 1); }
int64_t piece_start(int64_t piece, int64_t width) {
  return std::max<int64_t>(std::min(piece * kPiece, width - kPiece), 0);
}

// Where to read the pieces of a chunk's keys or values.
class Heads {
 public:
  explicit Heads(const Scattered& all) : starts_(all.starts.of) {
    if (all.width >= kPiece) return;
    for (int64_t i = 0; i < all.starts.count; ++i) {
      store(padded_[i], Vector<uint8_t>{});
      std::memcpy(padded_[i], all.starts.of[i], all.width);
      padded_starts_[i] = reinterpret_cast<const std::byte*>(padded_[i]);
    }
    starts_ = padded_starts_;
  }

  const std::byte* const* starts() const { return starts_; }

 private:
  const std::byte* const* starts_;
  // Copies of heads that are shorter than a piece.
  alignas(64) uint8_t padded_[kChunkKeys][kPiece];
  const std::byte* padded_starts_[kChunkKeys];
};

[[gnu::always_inline]] inline Vector<uint8_t> load_piece(const std::byte* start) {
  return load(reinterpret_cast<const uint8_t*>(start));
}

// The scale and the bias of each key or value of a chunk.
struct Terms {
  static constexpr int kTermsInLine = kCacheLine / sizeof(uint32_t);
  alignas(64) uint32_t both[kChunkKeys];

  explicit Terms(const Scattered all) {
    const int64_t count = all.starts.count;
    // Prefetching each piece passes over the line that sixteen heads' terms add up to.
    for (int64_t round = kTermsInLine - 1; round < count / kStreams; round += kTermsInLine) {
      all.upcoming.prefetch_round(round, all.width);
    }
    for (int64_t first = 0; first < count; first += kWords) {
      LAZULITE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        std::memcpy(&both[first + i], all.starts.of[first + i] + all.width, sizeof *both);
      }
    }
  }
  Vector<float> scales(int64_t first) const { return as_lanes<float>(load(both + first) << 16); }
  Vector<float> biases(int64_t first) const {
    return as_lanes<float>(load(both + first) & 0xffff0000);
  }
};

Vector<float> as_floats(Vector<int32_t> integers) {
  return __builtin_convertvector(integers, Vector<float>);
}

template <int Count>
[[gnu::always_inline]] inline Vector<int32_t> integer_sum(const Vector<float> (&bits)[Count]) {
  Vector<int32_t> sum = {};
  LAZULITE_UNROLL
  for (int i = 0; i < Count; ++i) sum += as_lanes<int32_t>(bits[i]);
  return sum;
}

// In unrolled code GCC would regroup the additions, for which there are too few registers.
[[gnu::always_inline]] inline void add_in_order(Vector<int32_t>& sums, Vector<int32_t> a,
                                                Vector<int32_t> b) {
  sums = add_product(a, b, sums);
#ifdef __AVX2__
  asm("" : "+v"(sums));
#endif
}

// As integers, under which NaN is the largest.
Vector<int32_t> magnitudes(Vector<float> x) { return as_lanes<int32_t>(x) & 0x7fffffff; }

// What takes numbers up to `peak` to integers up to `largest`.
float rounding_factor(float peak, float largest) { return peak > 0x1p-100f ? largest / peak : 0; }

// Scores.

// A rounded query is these, and then for each piece its even features and its odd ones.
struct QueryTerms {
  float scale, sum;
};
constexpr int kTermWords = sizeof(QueryTerms) / sizeof(int32_t);

void round_queries(int32_t* rounded, const float* queries, int64_t rows, int64_t width) {
  // A product with any key must fit in 32 bits.
  const float largest = std::min<int64_t>(INT16_MAX, INT32_MAX / kLargestCode / (width + 1));
  const int64_t pitch = rounded_query_words(width);
  for (int64_t row = 0; row < rows; ++row, queries += width, rounded += pitch) {
    int32_t highest = 0, sum = 0;
    for (int64_t i = 0; i < width; ++i) {
      highest = std::max(highest, std::bit_cast<int32_t>(queries[i]) & 0x7fffffff);
    }
    const float peak = std::bit_cast<float>(highest), factor = rounding_factor(peak, largest);
    for (int64_t piece = 0; piece < piece_count(width); ++piece) {
      const int64_t first = piece_start(piece, width), end = std::min(first + kPiece, width);
      int16_t integers[kPiece] = {};
      for (int64_t i = piece * kPiece; i < end; ++i) {
        integers[i - first] = math::nearest_integer(queries[i], factor).integer;
      }
      int16_t* const even = reinterpret_cast<int16_t*>(rounded + kTermWords) + piece * kPiece;
      for (int i = 0; i < kPiece / 2; ++i) {
        even[i] = integers[2 * i];
        even[kPiece / 2 + i] = integers[2 * i + 1];
        sum += integers[2 * i] + integers[2 * i + 1];
      }
    }
    const QueryTerms terms{peak / largest, peak / largest * sum};
    std::memcpy(rounded, &terms, sizeof terms);
  }
}

// The products of a few queries with four keys. Each part has a share of all four.
template <int Rows>
[[gnu::always_inline]] inline void multiply_quad(Vector<float> (&shares)[Rows][kParts], int quad,
                                                 const int32_t* queries, int64_t width,
                                                 const std::byte* const* starts,
                                                 const Prefetcher upcoming, int64_t round) {
  Vector<int32_t> sums[Rows][4] = {};
  int64_t piece = 0;
  do {
    upcoming.prefetch_round(round, piece * kPiece);
    LAZULITE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto pairs = as_lanes<uint16_t>(load_piece(starts[i] + piece_start(piece, width)));
      const auto even = as_lanes<int32_t>(pairs & 0xff), odd = as_lanes<int32_t>(pairs >> 8);
      LAZULITE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const int32_t* const query =
            queries + row * rounded_query_words(width) + piece * 2 * kWords;
        add_in_order(sums[row][i], load(query), even);
        add_in_order(sums[row][i], load(query + kWords), odd);
      }
    }
  } while (++piece * kPiece < width);
  LAZULITE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    Vector<float> square[4];
    LAZULITE_UNROLL
    for (int i = 0; i < 4; ++i) square[i] = as_lanes<float>(sums[row][i]);
    transpose_within_parts(square);
    shares[row][quad] = as_lanes<float>(integer_sum(square));
  }
}

// A `Width` that is known, and not 0, spares the loop over the pieces.
template <int Rows, int Width>
[[gnu::noinline]] void multiply_keys_in_place(int32_t* products, const int32_t* queries,
                                              const std::byte* const* starts,
                                              const Scattered keys) {
  static_assert(kStreams == 4);
  const int64_t count = keys.starts.count;
  for (uint64_t key = 0; key < uint64_t(count); key += kWords) {
    Vector<float> shares[Rows][kParts];
    LAZULITE_UNROLL
    for (int quad = 0; quad < kParts; ++quad) {
      multiply_quad(shares, quad, queries, Width ? Width : keys.width, starts + key + 4 * quad,
                    keys.upcoming, key / 4 + quad);
    }
    LAZULITE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      transpose_parts(shares[row]);
      store(products + row * count + key, integer_sum(shares[row]));
    }
  }
}

// Gives each of a group of keys a column, and each pair of a piece's features a row.
[[gnu::noinline]] void pack_keys(int32_t (*rows)[kPanelWidth<int32_t>], int64_t column,
                                 const std::byte* const* starts, const Scattered keys, uint64_t key,
                                 int64_t piece) {
  const int64_t first = piece_start(piece, keys.width);
  Vector<float> square[kWords];
  LAZULITE_UNROLL
  for (int i = 0; i < kWords; ++i) {
    if (i % kStreams == 0) keys.upcoming.prefetch_round((key + i) / kStreams, piece * kPiece);
    square[i] = as_lanes<float>(load_piece(starts[key + i] + first));
  }
  transpose(square);
  LAZULITE_UNROLL
  for (int i = 0; i < kWords; ++i) {
    const Vector<uint16_t> pairs = as_lanes<uint16_t>(square[i]);
    store(rows[i] + column, as_lanes<int32_t>(pairs & 0xff));
    store(rows[kWords + i] + column, as_lanes<int32_t>(pairs >> 8));
  }
}

void multiply_keys_by_panels(int32_t* products, const int32_t* queries, int64_t rows,
                             const std::byte* const* starts, const Scattered& keys) {
  constexpr int kPieceDepth = 2 * kWords, kPanelPieces = kPanelDepth / kPieceDepth;
  const int64_t count = keys.starts.count, pieces = piece_count(keys.width);
  alignas(64) Panel<int32_t> panel;
  for (int64_t key = 0; key < count; key += kPanelWidth<int32_t>) {
    const int64_t columns = std::min<int64_t>(kPanelWidth<int32_t>, count - key);
    for (int64_t begin = 0; begin < pieces; begin += kPanelPieces) {
      const int64_t taken = std::min<int64_t>(kPanelPieces, pieces - begin);
      for (int64_t column = 0; column < columns; column += kWords) {
        for (int64_t piece = 0; piece < taken; ++piece) {
          pack_keys(panel + piece * kPieceDepth, column, starts, keys, key + column, begin + piece);
        }
      }
      multiply<int32_t>(
          {products + key, queries + begin * kPieceDepth, count, rounded_query_words(keys.width),
           rows, columns, taken * kPieceDepth, begin > 0},
          Packed<int32_t>{panel});
    }
  }
}

void score(float* scores, const int32_t* queries, int64_t rows, const Scattered& keys) {
  const int64_t count = keys.starts.count, pitch = rounded_query_words(keys.width);
  int32_t* const products = reinterpret_cast<int32_t*>(scores);
  const Heads heads(keys);
  if (rows > kFewRows) {
    multiply_keys_by_panels(products, queries + kTermWords, rows, heads.starts(), keys);
  } else {
    dispatch_count<kFewRows>(rows, [&]<int Rows>() {
      const auto multiply_keys = keys.width == kPiece ? multiply_keys_in_place<Rows, kPiece>
                                                      : multiply_keys_in_place<Rows, 0>;
      multiply_keys(products, queries + kTermWords, heads.starts(), keys);
    });
  }

  const Terms terms(keys);
  for (int64_t row = 0; row < rows; ++row, queries += pitch) {
    QueryTerms query;
    std::memcpy(&query, queries, sizeof query);
    _Pragma("GCC unroll 4") for (int64_t j = 0; j < count; j += kWords) {
      const Vector<float> product = as_floats(load(products + row * count + j)) * query.scale;
      store(scores + row * count + j,
            multiply_add(product, terms.scales(j), terms.biases(j) * query.sum));
    }
  }
}

// Values.

// Each weight times its value's scale, as a 16-bit integer. A row's weighted values are `scales`
// times its products with the codes, plus `offsets`.
struct RoundedWeights {
  static constexpr int64_t kMaxRows = AttentionLoops<float>::kMaxRows;
  alignas(64) int32_t pairs[kMaxRows][kPanelDepth];
  float scales[kMaxRows], offsets[kMaxRows];
};

// A key's position decides its lane in the sums. Each stage takes all the rows, whose long chains
// of dependent instructions then overlap.
void round_weights(RoundedWeights& rounded, const float* weights, int64_t rows, const Terms& terms,
                   int64_t count) {
  typedef int16_t Shorts __attribute__((vector_size(kVectorBytes / 2)));
  constexpr float kShift = 0x1.8p23f;  // as in math::nearest_integer
  Vector<float> sums[RoundedWeights::kMaxRows];
  float factors[RoundedWeights::kMaxRows];
  for (int64_t row = 0; row < rows; ++row) {
    Vector<int32_t> highest = {};
    Vector<float> biases = {};
    _Pragma("GCC unroll 4") for (int64_t j = 0; j < count; j += kWords) {
      const Vector<float> weight = load(weights + row * count + j);
      highest = kLarger(highest, magnitudes(weight * terms.scales(j)));
      biases = multiply_add(weight, terms.biases(j), biases);
    }
    sums[row] = biases;
    rounded.scales[row] = std::bit_cast<float>(fold_lanes<int32_t>(highest, kLarger));
  }
  for (int64_t row = 0; row < rows; ++row) {
    factors[row] = rounding_factor(rounded.scales[row], INT16_MAX);
    rounded.scales[row] *= 1.0f / INT16_MAX;
  }
  for (int64_t row = 0; row < rows; ++row) {
    const Vector<float> factor = splat(factors[row]), scale = splat(rounded.scales[row]);
    Vector<float> lost = {};
    _Pragma("GCC unroll 4") for (uint64_t j = 0; j < uint64_t(count); j += kWords) {
      const Vector<float> exact = load(weights + row * count + j) * terms.scales(j);
      const Vector<float> shifted = multiply_add(exact, factor, splat(kShift));
      const Shorts integers = __builtin_convertvector(as_lanes<int32_t>(shifted), Shorts);
      std::memcpy(rounded.pairs[row] + j / 2, &integers, sizeof integers);
      lost += multiply_add(kShift - shifted, scale, exact);
    }
    // What the rounding lost is given a middling code, or the sums would lean toward the biases.
    sums[row] = multiply_add(lost, splat<float>(kMiddleCode), sums[row]);
  }
  for (int64_t row = 0; row < rows; ++row)
    rounded.offsets[row] = fold_lanes<float>(sums[row], kSum);
}

// In each part, eight bytes of `a` and eight of `b` in turns: the first, or with `Half` the last.
template <int Half>
[[gnu::always_inline]] inline Vector<uint8_t> zip(Vector<uint8_t> a, Vector<uint8_t> b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(
        a, b, (Lane % 2 * kPiece + Lane / 16 * 16 + 8 * Half + Lane % 16 / 2)...);
  }(std::make_integer_sequence<int, kPiece>());
}

// Gives each feature of two values a word. Vector n has the nth quarter of each part's features.
[[gnu::always_inline]] inline void pair_up(Vector<int32_t> (&line)[4],
                                           const std::byte* const* starts, int64_t first) {
  const Vector<uint8_t> a = load_piece(starts[0] + first), b = load_piece(starts[1] + first);
  const Vector<uint8_t> halves[2] = {zip<0>(a, b), zip<1>(a, b)};
  LAZULITE_UNROLL
  for (int half = 0; half < 2; ++half) {
    line[2 * half] = as_lanes<int32_t>(zip<0>(halves[half], Vector<uint8_t>{}));
    line[2 * half + 1] = as_lanes<int32_t>(zip<1>(halves[half], Vector<uint8_t>{}));
  }
}

// Calls `visit(pair, line)` on one piece of each two values.
template <typename Visit>
[[gnu::always_inline]] inline void for_each_pair(const std::byte* const* starts,
                                                 const Scattered values, int64_t piece,
                                                 Visit visit) {
  const int64_t rounds = values.starts.count / kStreams, first = piece_start(piece, values.width);
  _Pragma("GCC unroll 1") for (int64_t round = 0; round < rounds; ++round, starts += kStreams) {
    values.upcoming.prefetch_round(round, piece * kPiece);
    LAZULITE_UNROLL
    for (int i = 0; i < kStreams; i += 2) {
      Vector<int32_t> line[4];
      pair_up(line, starts + i, first);
      visit(round * (kStreams / 2) + i / 2, line);
    }
  }
}

template <int Rows>
[[gnu::noinline]] void multiply_values_in_place(int32_t (*products)[kPiece],
                                                const RoundedWeights& weights,
                                                const std::byte* const* starts,
                                                const Scattered& values, int64_t piece) {
  Vector<int32_t> sums[Rows * 4] = {};
  const auto add = [&](int64_t pair, const auto& line) __attribute__((always_inline)) {
    LAZULITE_UNROLL
    for (int n = 0; n < Rows * 4; ++n) {
      add_in_order(sums[n], splat(weights.pairs[n / 4][pair]), line[n % 4]);
    }
  };
  for_each_pair(starts, values, piece, add);
  LAZULITE_UNROLL
  for (int n = 0; n < Rows * 4; ++n) store(products[n / 4] + n % 4 * kWords, sums[n]);
}

[[gnu::noinline]] void pack_values(Panel<int32_t>& panel, const std::byte* const* starts,
                                   const Scattered& values, int64_t piece) {
  const auto pack = [&](int64_t pair, const auto& line) __attribute__((always_inline)) {
    LAZULITE_UNROLL
    for (int n = 0; n < 4; ++n) store(panel[pair] + n * kWords, line[n]);
  };
  for_each_pair(starts, values, piece, pack);
}

// From the order of `pair_up` to that of the features, of which there is room for `room`.
[[gnu::always_inline]] inline void store_values(float* values, int64_t room,
                                                const int32_t* products, float scale,
                                                float offset) {
  LAZULITE_UNROLL
  for (int quarter = 0; quarter < 4; quarter += kParts) {
    Vector<float> square[kParts];
    LAZULITE_UNROLL
    for (int i = 0; i < kParts; ++i) {
      square[i] = multiply_add(as_floats(load(products + (quarter + i) * kWords)), splat(scale),
                               splat(offset));
    }
    transpose_parts(square);
    LAZULITE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const int feature = 16 * part + 4 * quarter;
      if (feature < room) store(values + feature, square[part]);
    }
  }
}

void weigh(const PartialSoftmax<float>& part, const float* weights, const Scattered& values) {
  static_assert(kPanelWidth<int32_t> == kPiece && kPanelDepth == kChunkKeys / 2);
  const int64_t count = values.starts.count;
  RoundedWeights rounded;
  round_weights(rounded, weights, part.rows, Terms(values), count);

  const Heads heads(values);
  alignas(64) Panel<int32_t> panel;
  alignas(64) int32_t products[kTileRows][kPiece];
  for (int64_t piece = 0; piece < piece_count(values.width); ++piece) {
    const int64_t first = piece_start(piece, values.width);
    if (part.rows > kFewRows) pack_values(panel, heads.starts(), values, piece);
    for (int64_t row = 0; row < part.rows; row += kTileRows) {
      const int64_t rows = std::min<int64_t>(kTileRows, part.rows - row);
      if (part.rows > kFewRows) {
        multiply<int32_t>(
            {products[0], rounded.pairs[row], kPiece, kPanelDepth, rows, kPiece, count / 2, false},
            Packed<int32_t>{panel});
      } else {
        dispatch_count<kFewRows>(rows, [&]<int Rows>() {
          multiply_values_in_place<Rows>(products, rounded, heads.starts(), values, piece);
        });
      }
      for (int64_t i = 0; i < rows; ++i) {
        store_values(part.values + (row + i) * part.pitch + first, part.pitch - first, products[i],
                     rounded.scales[row + i], rounded.offsets[row + i]);
      }
    }
  }
}

}  // namespace

constinit const CodedLoops kCodedLoops{round_queries, score, weigh};

}  // namespace lazulite::cpu::LAZULITE_ISA::attending
