// The recurrence of the delta rule and of Mamba, and the causal convolution. cpu/recurrence_loops.h
// defines a step. A threadgroup keeps a band of one head's state in its registers: each lane has a
// column, and the SIMD groups deal out the rows.

#include "cooperation.h"

struct HeadInputs {
  device const float *q, *k, *v, *decay, *rate;
};

// A thread's place in a head's state.
struct Place {
  int64_t sequence, head, column;
  Team team;
};

// A thread's part of a column. What lies outside the state is zero.
template <int Rows>
struct Column {
  float of[Rows];
};

inline int64_t feature_of(Place place, int row) {
  return int64_t(row) * simd_group_of(place.team.size) + simd_group_of(place.team.member);
}

inline float element(device const float* data, constant HeadStrides& strides, Place place,
                     int64_t head, int64_t step, int64_t feature) {
  return data[place.sequence * strides.sequence + head * strides.head + step * strides.step +
              feature * strides.feature];
}

// The place of a step's first element in a row-major (sequences, steps, heads, width) array.
inline int64_t start_of(constant Recurrence& sizes, Place place, int64_t step, int64_t width) {
  return ((place.sequence * sizes.steps + step) * sizes.heads + place.head) * width;
}

// The same for a row of a row-major state, at the thread's column.
inline int64_t in_state(constant Recurrence& sizes, Place place, int64_t feature) {
  const int64_t head = place.sequence * sizes.heads + place.head;
  return (head * sizes.features + feature) * sizes.width + place.column;
}

struct RowFactors {
  float q, k, decay;
};

inline RowFactors factors_of(HeadInputs given, constant Recurrence& sizes, Place place,
                             int64_t step, int row) {
  const int64_t feature = feature_of(place, row), key_head = place.head / sizes.group;
  if (feature >= sizes.features) return RowFactors{0.0f, 0.0f, 0.0f};
  return RowFactors{element(given.q, sizes.q, place, key_head, step, feature),
                    element(given.k, sizes.k, place, key_head, step, feature),
                    element(given.decay, sizes.decay, place, place.head, step, feature)};
}

inline float rate_at(HeadInputs given, constant Recurrence& sizes, Place place, int64_t step) {
  return sizes.has_rate != 0 ? element(given.rate, sizes.rate, place, place.head, step, 0) : 1.0f;
}

template <int Rows>
inline Column<Rows> load_column(device const float* state, constant Recurrence& sizes,
                                Place place) {
  Column<Rows> column;
  for (int row = 0; row < Rows; ++row) {
    const int64_t feature = feature_of(place, row);
    const bool is_inside = feature < sizes.features && place.column < sizes.width;
    column.of[row] = is_inside ? state[in_state(sizes, place, feature)] : 0.0f;
  }
  return column;
}

template <int Rows>
inline void store_column(device float* state, thread const Column<Rows>& column,
                         constant Recurrence& sizes, Place place) {
  for (int row = 0; row < Rows && place.column < sizes.width; ++row) {
    const int64_t feature = feature_of(place, row);
    if (feature < sizes.features) state[in_state(sizes, place, feature)] = column.of[row];
  }
}

// Adds the parts that the SIMD groups have of one column.
inline float down_column(float part, threadgroup float* scratch, Team team) {
  if (team.size == kSimdWidth) return part;
  barrier();
  scratch[team.member] = part;
  barrier();
  float total = 0.0f;
  for (uint i = lane_of(team.member); i < team.size; i += kSimdWidth) total += scratch[i];
  return total;
}

// The value less what the decayed state predicts of it.
template <int Rows>
inline float error_at(thread const Column<Rows>& state, HeadInputs given,
                      constant Recurrence& sizes, Place place, int64_t step,
                      threadgroup float* scratch) {
  float value = 0.0f, prediction = 0.0f;
  if (place.column < sizes.width) {
    value = element(given.v, sizes.v, place, place.head, step, place.column);
  }
  if (sizes.has_rate == 0) return value;
  for (int row = 0; row < Rows; ++row) {
    const RowFactors factors = factors_of(given, sizes, place, step, row);
    prediction = metal::fma(state.of[row] * factors.decay, factors.k, prediction);
  }
  return value - down_column(prediction, scratch, place.team);
}

// Gives the thread's part of the output.
template <int Rows>
inline float take_step(thread Column<Rows>& state, HeadInputs given, constant Recurrence& sizes,
                       Place place, int64_t step, threadgroup float* scratch) {
  const float update =
      error_at(state, given, sizes, place, step, scratch) * rate_at(given, sizes, place, step);
  float output = 0.0f;
  for (int row = 0; row < Rows; ++row) {
    const RowFactors factors = factors_of(given, sizes, place, step, row);
    state.of[row] = metal::fma(update, factors.k, state.of[row] * factors.decay);
    output = metal::fma(state.of[row], factors.q, output);
  }
  return output;
}

// `last` may be `first`.
template <int Rows>
kernel void advance_states(device const float* q [[buffer(0)]],
                           device const float* k [[buffer(1)]],
                           device const float* v [[buffer(2)]],
                           device const float* decay [[buffer(3)]],
                           device const float* rate [[buffer(4)]],
                           device const float* first [[buffer(5)]],
                           constant Recurrence& sizes [[buffer(6)]],
                           device float* y [[buffer(7)]],
                           device float* last [[buffer(8)]],
                           uint group [[threadgroup_position_in_grid]],
                           uint member [[thread_index_in_threadgroup]],
                           uint team_size [[threads_per_threadgroup]]) {
  threadgroup float scratch[kMostThreads];
  int64_t rest = group;
  const int64_t band = take_digit(rest, pieces_of(sizes.width, kSimdWidth));
  const int64_t head = take_digit(rest, sizes.heads);
  const Place place = {rest, head, band * kSimdWidth + lane_of(member), Team{member, team_size}};
  const HeadInputs given = {q, k, v, decay, rate};

  Column<Rows> state = load_column<Rows>(first, sizes, place);
  for (int64_t step = 0; step < sizes.steps; ++step) {
    const float part = take_step(state, given, sizes, place, step, scratch);
    const float output = down_column(part, scratch, place.team);
    if (member < kSimdWidth && place.column < sizes.width) {
      y[start_of(sizes, place, step, sizes.width) + place.column] = output;
    }
  }
  store_column(last, state, sizes, place);
}

struct HeadCotangents {
  device const float* y;
  device float *q, *k, *v, *decay, *rate;
};

// The first band sets a sum over all columns, and each later one adds to it.
inline void add_share(device float* total, float share, Place place) {
  if (lane_of(place.team.member) == 0) *total = place.column == 0 ? share : *total + share;
}

// Takes `d_state` from after the step to before it, where the state was `state`.
template <int Rows>
inline void undo_step(thread Column<Rows>& d_state, thread const Column<Rows>& state,
                      HeadInputs given, HeadCotangents d, constant Recurrence& sizes, Place place,
                      int64_t step, threadgroup float* scratch) {
  const bool is_inside = place.column < sizes.width, leads = place.team.member < kSimdWidth;
  const int64_t own = start_of(sizes, place, step, sizes.width) + place.column;
  const int64_t once = start_of(sizes, place, step, 1);
  const float rate = rate_at(given, sizes, place, step), d_y = is_inside ? d.y[own] : 0.0f;
  const float error = error_at(state, given, sizes, place, step, scratch), update = error * rate;

  float d_update = 0.0f;
  for (int row = 0; row < Rows; ++row) {
    const RowFactors factors = factors_of(given, sizes, place, step, row);
    d_state.of[row] = metal::fma(d_y, factors.q, d_state.of[row]);
    d_update = metal::fma(d_state.of[row], factors.k, d_update);
  }
  d_update = down_column(d_update, scratch, place.team);
  if (leads && is_inside) d.v[own] = d_update * rate;
  const float d_prediction = sizes.has_rate != 0 ? -d_update * rate : 0.0f;
  const float d_rate = metal::simd_sum(d_update * error);
  if (leads && sizes.has_rate != 0) add_share(d.rate + once, d_rate, place);

  float d_whole_decay = 0.0f;
  for (int row = 0; row < Rows && feature_of(place, row) < sizes.features; ++row) {
    const RowFactors factors = factors_of(given, sizes, place, step, row);
    const int64_t at = once * sizes.features + feature_of(place, row);
    const float decayed = state.of[row] * factors.decay;
    const float d_decayed = metal::fma(d_prediction, factors.k, d_state.of[row]);
    add_share(d.q + at, metal::simd_sum(metal::fma(update, factors.k, decayed) * d_y), place);
    add_share(d.k + at, metal::simd_sum(d_state.of[row] * update + decayed * d_prediction), place);
    if (sizes.decays_by_feature != 0) {
      add_share(d.decay + at, metal::simd_sum(d_decayed * state.of[row]), place);
    }
    d_whole_decay = metal::fma(d_decayed, state.of[row], d_whole_decay);
    d_state.of[row] = d_decayed * factors.decay;
  }
  if (sizes.decays_by_feature != 0) return;
  d_whole_decay = team_sum(d_whole_decay, scratch, place.team);
  if (leads) add_share(d.decay + once, d_whole_decay, place);
}

// A slot holds a threadgroup's band. `slots` points at the thread's own first element.
template <int Rows>
inline void keep(device float* slots, int64_t slot, thread const Column<Rows>& column, Team team) {
  for (int row = 0; row < Rows; ++row) slots[(slot * Rows + row) * team.size] = column.of[row];
}

template <int Rows>
inline Column<Rows> kept(device const float* slots, int64_t slot, Team team) {
  Column<Rows> column;
  for (int row = 0; row < Rows; ++row) column.of[row] = slots[(slot * Rows + row) * team.size];
  return column;
}

// A threadgroup takes a head's bands in turn. It keeps the state before each chunk of steps, and
// computes those within a chunk again as it goes back.
template <int Rows>
kernel void pull_back_states(device const float* q [[buffer(0)]],
                             device const float* k [[buffer(1)]],
                             device const float* v [[buffer(2)]],
                             device const float* decay [[buffer(3)]],
                             device const float* rate [[buffer(4)]],
                             device const float* first [[buffer(5)]],
                             constant Recurrence& sizes [[buffer(6)]],
                             device const float* d_y [[buffer(7)]],
                             device const float* d_last [[buffer(8)]],
                             device float* d_q [[buffer(9)]],
                             device float* d_k [[buffer(10)]],
                             device float* d_v [[buffer(11)]],
                             device float* d_decay [[buffer(12)]],
                             device float* d_first [[buffer(13)]],
                             device float* d_rate [[buffer(14)]],
                             device float* slots [[buffer(15)]],
                             constant int64_t& chunk [[buffer(16)]],
                             uint group [[threadgroup_position_in_grid]],
                             uint member [[thread_index_in_threadgroup]],
                             uint team_size [[threads_per_threadgroup]]) {
  threadgroup float scratch[kMostThreads];
  const HeadInputs given = {q, k, v, decay, rate};
  const HeadCotangents d = {d_y, d_q, d_k, d_v, d_decay, d_rate};
  const int64_t chunks = pieces_of(sizes.steps, chunk);
  slots += group * (chunks + chunk) * Rows * team_size + member;
  Place place = {group / sizes.heads, group % sizes.heads, 0, Team{member, team_size}};

  for (int64_t start = 0; start == 0 || start < sizes.width; start += kSimdWidth) {
    place.column = start + lane_of(member);
    Column<Rows> state = load_column<Rows>(first, sizes, place);
    for (int64_t step = 0; step < sizes.steps; ++step) {
      if (step % chunk == 0) keep(slots, step / chunk, state, place.team);
      take_step(state, given, sizes, place, step, scratch);
    }
    Column<Rows> d_state = load_column<Rows>(d_last, sizes, place);
    for (int64_t index = chunks - 1; index >= 0; --index) {
      const int64_t begin = index * chunk, count = lesser(sizes.steps - begin, int64_t(chunk));
      state = kept<Rows>(slots, index, place.team);
      for (int64_t i = 0; i < count; ++i) {
        keep(slots, chunks + i, state, place.team);
        take_step(state, given, sizes, place, begin + i, scratch);
      }
      for (int64_t i = count - 1; i >= 0; --i) {
        state = kept<Rows>(slots, chunks + i, place.team);
        undo_step(d_state, state, given, d, sizes, place, begin + i, scratch);
      }
    }
    store_column(d_first, d_state, sizes, place);
  }
}

// Input `place` of a channel, counting those of the state first.
inline float input_at(device const float* past, device const float* x,
                      constant CausalConvolution& sizes, int64_t sequence, int64_t place,
                      int64_t channel) {
  const int64_t held = sizes.taps - 1;
  if (place < held) return past[(sequence * held + place) * sizes.channels + channel];
  return x[(sequence * sizes.steps + place - held) * sizes.channels + channel];
}

// A thread gives one output, or else one element of the new state.
kernel void convolve_causally(device const float* x [[buffer(0)]],
                              device const float* taps [[buffer(1)]],
                              device const float* past [[buffer(2)]],
                              device float* y [[buffer(3)]],
                              device float* state [[buffer(4)]],
                              constant CausalConvolution& sizes [[buffer(5)]],
                              uint group [[threadgroup_position_in_grid]],
                              uint member [[thread_index_in_threadgroup]]) {
  int64_t sequence = position_of(group, member);
  const int64_t channel = take_digit(sequence, sizes.channels), held = sizes.taps - 1;
  const int64_t place = take_digit(sequence, sizes.steps + held);
  if (sequence >= sizes.sequences) return;
  if (place >= sizes.steps) {
    state[(sequence * held + place - sizes.steps) * sizes.channels + channel] =
        input_at(past, x, sizes, sequence, place, channel);
    return;
  }
  float total = 0.0f;
  for (int64_t tap = 0; tap < sizes.taps; ++tap) {
    const float value = input_at(past, x, sizes, sequence, place + tap, channel);
    total = metal::fma(value, taps[tap * sizes.channels + channel], total);
  }
  y[(sequence * sizes.steps + place) * sizes.channels + channel] = total;
}
