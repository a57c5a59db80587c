#include "cpu/recurrence_loops.h"
#include "cpu/simd/vector_streams.h"

// A lane is a column of the state, so a step adds nothing across lanes.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

constexpr int kBandVectors = 4;

// Some neighbouring columns, in registers. V is a vector, or T for the columns that fill none.
template <typename T, typename V, int Count>
struct Columns {
  static constexpr bool kAreVectors = !std::is_same_v<T, V>;
  static constexpr int kStep = sizeof(V) / sizeof(T), kWidth = Count * kStep;
  V parts[Count];

  template <typename Part>
  [[gnu::always_inline]] static Columns of(Part part) {
    Columns result;
    LAZULITE_UNROLL
    for (int i = 0; i < Count; ++i) result.parts[i] = part(i);
    return result;
  }
  [[gnu::always_inline]] static Columns all(T value) {
    return of([&](int) { return value - V{}; });
  }
  [[gnu::always_inline]] static Columns at(const T* from) {
    return of([&](int i) {
      V part;
      std::memcpy(&part, from + i * kStep, sizeof part);
      return part;
    });
  }
  [[gnu::always_inline]] void put(T* to, bool bypasses_caches = false) const {
    LAZULITE_UNROLL
    for (int i = 0; i < Count; ++i) {
      if constexpr (!kAreVectors) {
        to[i] = parts[i];
      } else if (bypasses_caches) {
        stream(to + i * kStep, parts[i]);
      } else {
        store(to + i * kStep, parts[i]);
      }
    }
  }

  [[gnu::always_inline]] Columns operator*(T factor) const {
    return of([&](int i) { return parts[i] * factor; });
  }
  [[gnu::always_inline]] Columns operator+(const Columns& other) const {
    return of([&](int i) { return parts[i] + other.parts[i]; });
  }
  [[gnu::always_inline]] Columns operator-(const Columns& other) const {
    return of([&](int i) { return parts[i] - other.parts[i]; });
  }
  // These columns plus `other` times `factor`.
  [[gnu::always_inline]] Columns plus(const Columns& other, T factor) const {
    return of([&](int i) { return multiply_add(other.parts[i], factor - V{}, parts[i]); });
  }
  // A dot product whose lanes are still to be added.
  [[gnu::always_inline]] V dot(const Columns& other) const {
    V total = parts[0] * other.parts[0];
    LAZULITE_UNROLL
    for (int i = 1; i < Count; ++i) total = multiply_add(parts[i], other.parts[i], total);
    return total;
  }
  [[gnu::always_inline]] static void add_lanes(const V (&dots)[4], T (&sums)[4]) {
    if constexpr (kAreVectors) {
      sum_lanes(dots, sums);
    } else {
      std::memcpy(sums, dots, sizeof sums);
    }
  }
};

// Calls `function.operator()<Columns>(first_column)` for bands that cover `width` columns.
template <typename T, typename Function>
[[gnu::always_inline]] inline void for_each_band(int64_t width, Function function) {
  int64_t column = 0;
  const auto take = [&]<typename Band>() {
    for (; column + Band::kWidth <= width; column += Band::kWidth) {
      function.template operator()<Band>(column);
    }
  };
  take.template operator()<Columns<T, Vector<T>, kBandVectors>>();
  take.template operator()<Columns<T, Vector<T>, 1>>();
  take.template operator()<Columns<T, T, 1>>();
}

// The steps of one band of a head's state, whose rows are given as `Steps`.
template <typename T, typename Row>
class Band {
 public:
  Band(const Head<T>& head, int64_t column) : head_(head), column_(column) {}

  void advance(T* scratch, bool bypasses_caches) const {
    Steps<T> from = within(head_.first);
    for (int64_t step = 0; step + 1 < head_.steps; ++step) {
      take_step(step, packed(scratch), from).put(head_.y[step] + column_);
      from = packed(scratch);
    }
    const int64_t step = head_.steps - 1;
    const Row y = bypasses_caches ? take_step<true, true>(step, within(head_.last), from)
                                  : take_step<true>(step, within(head_.last), from);
    y.put(head_.y[step] + column_);
  }

  void pull_back(const Head<T>& cotangents, T* scratch, int64_t chunk) const {
    const int64_t chunks = (head_.steps + chunk - 1) / chunk;
    const auto slot = [&](int64_t index) {
      return packed(scratch + index * head_.features * Row::kWidth);
    };
    const auto start_of = [&](int64_t index) { return index ? slot(index) : within(head_.first); };
    for (int64_t step = 0; step < (chunks - 1) * chunk; ++step) {
      const int64_t index = step / chunk;
      take_step(step, slot(index + 1), step % chunk ? slot(index + 1) : start_of(index));
    }
    // The first chunk's slot is free for the state's cotangent.
    Steps<T> later = within(cotangents.last);
    for (int64_t index = chunks; index-- > 0;) {
      const int64_t first = index * chunk;
      const int64_t count = head_.steps - first < chunk ? head_.steps - first : chunk;
      const auto before = [&](int64_t i) { return i ? slot(chunks + i) : start_of(index); };
      for (int64_t i = 0; i + 1 < count; ++i) take_step(first + i, before(i + 1), before(i));
      for (int64_t i = count; i-- > 0;) {
        const Steps<T> earlier = first + i ? slot(0) : within(cotangents.first);
        undo_step(first + i, cotangents, before(i), earlier, later);
        later = earlier;
      }
    }
  }

 private:
  Steps<T> within(T* state) const { return {state + column_, head_.width}; }
  static Steps<T> packed(T* scratch) { return {scratch, Row::kWidth}; }
  Steps<T> decays(int64_t step) const { return {head_.decay[step], head_.decays_by_feature}; }

  // The sum of `row(j) * factor(j)` over the features, in two chains, which hide the latency.
  template <typename RowAt, typename Factor>
  [[gnu::always_inline]] Row combine(RowAt row, Factor factor) const {
    Row even = Row::all(0), odd = even;
    const int64_t features = head_.features;
    int64_t j = 0;
    for (; j + 1 < features; j += 2) {
      even = even.plus(row(j), factor(j));
      odd = odd.plus(row(j + 1), factor(j + 1));
    }
    if (j < features) even = even.plus(row(j), factor(j));
    return even + odd;
  }

  // The values less what the decayed state predicts of them.
  [[gnu::always_inline]] Row error_at(int64_t step, Steps<T> state) const {
    const Row values = Row::at(head_.v[step] + column_);
    if (!head_.rate.data) return values;
    const T *k = head_.k[step], *decay = head_.decay[step];
    const auto row = [&](int64_t j) { return Row::at(state[j]); };
    if (head_.decays_by_feature) {
      return values - combine(row, [&](int64_t j) { return k[j] * decay[j]; });
    }
    return values - combine(row, [&](int64_t j) { return k[j]; }) * *decay;
  }

  T rate_at(int64_t step) const { return head_.rate.data ? *head_.rate[step] : 1; }

  // Gives the step's output. The last step prefetches the same band of the next head.
  template <bool IsLast = false, bool BypassesCaches = false>
  [[gnu::noinline]] Row take_step(int64_t step, Steps<T> to, Steps<T> from) const {
    const Row update = error_at(step, from) * rate_at(step);
    const T *q = head_.q[step], *k = head_.k[step];
    const Steps<T> decay = decays(step);
    const Steps<T> upcoming = within(head_.first + head_.features * head_.width);
    const auto renew = [&](int64_t j) __attribute__((always_inline)) {
      if constexpr (IsLast) {
        constexpr int kLine = 64 / sizeof(T);
        for (int i = 0; i < Row::kWidth; i += kLine) __builtin_prefetch(upcoming[j] + i, 0, 2);
      }
      const Row row = (Row::at(from[j]) * *decay[j]).plus(update, k[j]);
      row.put(to[j], BypassesCaches);
      return row;
    };
    return combine(renew, [&](int64_t j) { return q[j]; });
  }

  // From the cotangent of the state after the step, `later`, to that of the `state` before it.
  void undo_step(int64_t step, const Head<T>& cotangents, Steps<T> state, Steps<T> earlier,
                 Steps<T> later) const {
    const T *q = head_.q[step], *k = head_.k[step];
    const Steps<T> decay = decays(step);
    const Steps<T> d_decay{cotangents.decay[step], head_.decays_by_feature};
    T *d_q = cotangents.q[step], *d_k = cotangents.k[step];
    const Row error = error_at(step, state), update = error * rate_at(step);
    const Row d_y = Row::at(cotangents.y[step] + column_);
    const auto d_renewed = [&](int64_t j) { return Row::at(later[j]).plus(d_y, q[j]); };

    const Row d_update = combine(d_renewed, [&](int64_t j) { return k[j]; });
    (d_update * rate_at(step)).put(cotangents.v[step] + column_);
    Row d_prediction = Row::all(0);
    T sums[4];
    if (head_.rate.data) {
      d_prediction = d_update * -rate_at(step);
      Row::add_lanes({d_update.dot(error)}, sums);
      *cotangents.rate[step] += sums[0];
    }
    for (int64_t j = 0; j < head_.features; ++j) {
      const Row old = Row::at(state[j]), decayed = old * *decay[j], d_row = d_renewed(j);
      const Row d_decayed = d_row.plus(d_prediction, k[j]);
      Row::add_lanes({decayed.plus(update, k[j]).dot(d_y),
                      d_row.dot(update) + decayed.dot(d_prediction), d_decayed.dot(old)},
                     sums);
      d_q[j] += sums[0];
      d_k[j] += sums[1];
      *d_decay[j] += sums[2];
      (d_decayed * *decay[j]).put(earlier[j]);
    }
  }

  const Head<T>& head_;
  const int64_t column_;
};

template <typename T>
void advance(const Head<T>& head, T* scratch, bool bypasses_caches) {
  bypasses_caches = bypasses_caches && head.width % kLanes<T> == 0 &&
                    reinterpret_cast<uintptr_t>(head.last) % kVectorBytes == 0;
  for_each_band<T>(head.width, [&]<typename Row>(int64_t column) {
    Band<T, Row>(head, column).advance(scratch, bypasses_caches);
  });
  if (bypasses_caches) finish_streaming();
}

template <typename T>
void pull_back(const Head<T>& head, const Head<T>& cotangents, T* scratch, int64_t chunk) {
  for_each_band<T>(head.width, [&]<typename Row>(int64_t column) {
    Band<T, Row>(head, column).pull_back(cotangents, scratch, chunk);
  });
}

template <typename T>
void weigh_taps(T* out, const T* const* rows, const T* const* weights, int64_t taps,
                int64_t count) {
  for_each_band<T>(count, [&]<typename Row>(int64_t column) {
    Row total = Row::all(0);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Row values = Row::at(rows[tap] + column), factors = Row::at(weights[tap] + column);
      total = Row::of(
          [&](int i) { return multiply_add(values.parts[i], factors.parts[i], total.parts[i]); });
    }
    total.put(out + column);
  });
}

template <typename T>
constexpr RecurrenceLoops<T> kLoops{kBandVectors * kLanes<T>, advance<T>, pull_back<T>,
                                    weigh_taps<T>};

}  // namespace

constinit const ByPrecision<RecurrenceLoops> kRecurrenceLoops{kLoops<float>, kLoops<double>};

}  // namespace lazulite::cpu::LAZULITE_ISA
