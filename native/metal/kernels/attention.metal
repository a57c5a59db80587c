// Attention, with a running softmax, so that the scores are never stored.

#include "attention.h"

// For prompts: a tile of queries against a tile of keys at a time. The values are `Tiles` wide.
template <typename T, int Tiles>
kernel void attend_tiles(device const T* q [[buffer(0)]],
                         device const T* k [[buffer(1)]],
                         device const T* v [[buffer(2)]],
                         device const uchar* mask [[buffer(3)]],
                         device const T* sinks [[buffer(4)]],
                         device const uchar* lengths [[buffer(5)]],
                         constant Attention& settings [[buffer(6)]],
                         device metal::atomic_uint* fault [[buffer(7)]],
                         device T* result [[buffer(8)]],
                         uint group [[threadgroup_position_in_grid]],
                         uint member [[thread_index_in_threadgroup]]) {
  threadgroup float panels[kPanelsSize];
  threadgroup float weights[kTileSize];
  const Queries queries = queries_of(group, settings);
  const Sight sight = sight_of(settings, queries.sequence, mask, lengths, fault);
  const Span steps = steps_in(queries, settings);
  const Span seen = keys_seen(sight, steps.begin, steps.end - 1);
  const int64_t key_head = queries.head / settings.group;
  const Dense<T> query_lines = steps_of(q, settings.q, sight, queries.head, steps, settings.width);

  Running running = before_any_key(settings, sinks, queries.head);
  float totals[Tiles][kOwnColumns] = {};
  for (int64_t first = seen.begin; first < seen.end; first += kTileColumns) {
    const Span keys = {first, lesser(first + kTileColumns, seen.end)};
    multiply(weights, query_lines, steps_of(k, settings.k, sight, key_head, keys, settings.width),
             settings.width, panels, member);
    const float factor = exponentiate<T>(weights, running, sight, queries, first, member);
    const Dense<T> features =
        transposed(steps_of(v, settings.v, sight, key_head, keys, settings.value_width));
    for (int tile = 0; tile < Tiles; ++tile) {
      multiply(panels, Spilled{weights}, from_line(features, tile * kTileColumns), features.depth,
               panels, member);
      for (int i = 0; i < kOwnColumns; ++i) {
        totals[tile][i] = metal::fma(totals[tile][i], factor, panels[own_cell(member, i)]);
      }
    }
  }

  const int64_t step = queries.first + own_row(member);
  if (step >= settings.steps) return;
  result += query_number(settings, queries.sequence, queries.head, step) * settings.value_width;
  for (int tile = 0; tile < Tiles; ++tile) {
    for (int i = 0; i < kOwnColumns; ++i) {
      const uint feature = tile * kTileColumns + own_column(member, i);
      if (feature >= settings.value_width) continue;
      result[feature] = T(totals[tile][i] * reciprocal_of(running));
    }
  }
}

// Every kSimdWidth-th feature of a line, starting at the lane's own.
template <int Count, typename T>
inline void read_features(thread float* features, Dense<T> lines, int64_t line, uint lane,
                          int64_t) {
  for (int i = 0; i < Count; ++i) {
    const uint feature = lane + kSimdWidth * i;
    const int64_t offset = line * lines.stride + feature * lines.depth_stride;
    features[i] = feature < lines.depth ? widen(lines.data[offset]) : 0.0f;
  }
}

inline float bfloat_in(device const uchar* bytes, int64_t stride) {
  return as_type<float>(uint(bytes[0]) << 16 | uint(bytes[stride]) << 24);
}

// Sets those of the lane's features that lie from `begin` to `end`, where their scale and bias are.
template <int Count>
inline void read_run(thread float* features, device const uchar* codes, int64_t step, int64_t begin,
                     int64_t end, uint lane) {
  const float scale = bfloat_in(codes + end * step, step);
  const float bias = bfloat_in(codes + (end + 2) * step, step);
  for (int i = 0; i < Count; ++i) {
    const uint feature = lane + kSimdWidth * i;
    if (feature < begin || feature >= end) continue;
    features[i] = metal::fma(float(codes[feature * step]), scale, bias);
  }
}

// The same for a line of codes. Its first `lead` features, if any, are a run of their own.
template <int Count>
inline void read_features(thread float* features, Dense<uchar> lines, int64_t line, uint lane,
                          int64_t lead) {
  const int64_t step = lines.depth_stride;
  device const uchar* codes = lines.data + line * lines.stride;
  for (int i = 0; i < Count; ++i) features[i] = 0.0f;
  if (lead > 0) {
    read_run<Count>(features, codes, step, 0, lead, lane);
    codes += 4 * step;
  }
  read_run<Count>(features, codes, step, lead, lines.depth, lane);
}

// The keys of one query that lie in order, in slots numbered by their positions.
struct KeysInOrder {
  Span seen;
  Sight sight;
  int64_t head, step;
};

inline int64_t slot_of(KeysInOrder, int64_t key) { return key; }

template <typename T>
inline float score_of(float product, KeysInOrder keys, int64_t key) {
  return score_of<T>(product, keys.sight, keys.head, keys.step, key);
}

// Those that one row of a page table finds.
struct KeysInPages {
  Span seen;
  constant PagedAttention* settings;
  device const int* pages;
  device metal::atomic_uint* fault;
};

// Negative if the page is out of range.
inline int64_t slot_of(KeysInPages keys, int64_t key) {
  const int64_t shift = keys.settings->page_shift, page = keys.pages[key >> shift];
  if (page >= 0 && page < keys.settings->page_count) {
    return (page << shift) + key - (key >> shift << shift);
  }
  report(keys.fault, page, kBadPage);
  return -1;
}

template <typename T>
inline float score_of(float product, KeysInPages keys, int64_t) {
  return unmasked_score(product, *keys.settings);
}

// One query, and all the slots of its key head.
template <typename T, typename Stored>
struct QueryOperands {
  Dense<T> query;
  Dense<Stored> keys, values;
  int64_t lead;
};

// A threadgroup takes one query. Its SIMD groups share out the keys, and each lane holds `Count`
// features. `shares` has room for `Count * kMostThreads` floats.
template <int Count, typename T, typename Stored, typename Keys>
inline void attend_as_team(device T* result, QueryOperands<T, Stored> operands, Keys keys,
                           Running initial, threadgroup float* shares, threadgroup float* scratch,
                           uint member) {
  const uint lane = lane_of(member), share = simd_group_of(member);
  float query[Count], features[Count], totals[Count] = {};
  read_features<Count>(query, operands.query, 0, lane, 0);
  Running running = {-INFINITY, 0.0f};
  if (share == 0) running = initial;
  for (int64_t key = keys.seen.begin + share; key < keys.seen.end; key += kMostSimdGroups) {
    const int64_t slot = slot_of(keys, key);
    if (slot < 0) break;
    read_features<Count>(features, operands.keys, slot, lane, operands.lead);
    float product = 0.0f;
    for (int i = 0; i < Count; ++i) product = metal::fma(query[i], features[i], product);
    const float score = score_of<T>(metal::simd_sum(product), keys, key);
    const float factor = raise_shift(running, score), weight = exp_below(score, running.shift);
    running.sum += weight;
    read_features<Count>(features, operands.values, slot, lane, 0);
    for (int i = 0; i < Count; ++i) totals[i] = metal::fma(weight, features[i], totals[i] * factor);
  }

  const Team team = {member, kMostThreads};
  const uint pitch = Count * kSimdWidth;
  const float factor = raise_shift(running, team_max(running.shift, scratch, team));
  for (int i = 0; i < Count; ++i) shares[share * pitch + lane + kSimdWidth * i] = totals[i] * factor;
  running.sum = metal::simd_sum(from_simd_groups(running.sum, 0.0f, scratch, team));
  for (uint feature = member; feature < operands.values.depth; feature += kMostThreads) {
    float total = 0.0f;
    for (int other = 0; other < kMostSimdGroups; ++other) total += shares[other * pitch + feature];
    result[feature] = T(total * reciprocal_of(running));
  }
}

// For decoding.
template <typename T, int Count>
kernel void attend_row(device const T* q [[buffer(0)]],
                       device const T* k [[buffer(1)]],
                       device const T* v [[buffer(2)]],
                       device const uchar* mask [[buffer(3)]],
                       device const T* sinks [[buffer(4)]],
                       device const uchar* lengths [[buffer(5)]],
                       constant Attention& settings [[buffer(6)]],
                       device metal::atomic_uint* fault [[buffer(7)]],
                       device T* result [[buffer(8)]],
                       uint group [[threadgroup_position_in_grid]],
                       uint member [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[kMostSimdGroups];
  threadgroup float shares[Count * kMostThreads];
  int64_t sequence = group;
  const int64_t step = take_digit(sequence, settings.steps);
  const int64_t head = take_digit(sequence, settings.heads), key_head = head / settings.group;
  const Sight sight = sight_of(settings, sequence, mask, lengths, fault);
  const Span all = {0, sight.length};
  const QueryOperands<T, T> operands = {
      steps_of(q, settings.q, sight, head, Span{step, step + 1}, settings.width),
      steps_of(k, settings.k, sight, key_head, all, settings.width),
      steps_of(v, settings.v, sight, key_head, all, settings.value_width), 0};
  attend_as_team<Count>(result + group * settings.value_width, operands,
                        KeysInOrder{keys_seen(sight, step, step), sight, head, step},
                        before_any_key(settings, sinks, head), shares, scratch, member);
}

// One head's steps from `first` on, as lines of features.
template <typename T>
inline Dense<T> lines_of(device const T* data, constant HeadStrides& strides, int64_t head,
                         int64_t first, int64_t count, int64_t width) {
  return Dense<T>{data + head * strides.head + first * strides.step, count, width, strides.step,
                  strides.feature};
}

// For a ragged batch. A prompt's tokens go one to a threadgroup too, so that a token's result does
// not depend on the others.
template <typename T, typename Stored, int Count>
kernel void attend_pages(device const T* q [[buffer(0)]],
                         device const Stored* k [[buffer(1)]],
                         device const Stored* v [[buffer(2)]],
                         device const int* pages [[buffer(3)]],
                         device const int* rows [[buffer(4)]],
                         device const int* positions [[buffer(5)]],
                         device const T* sinks [[buffer(6)]],
                         constant PagedAttention& settings [[buffer(7)]],
                         device metal::atomic_uint* fault [[buffer(8)]],
                         device T* result [[buffer(9)]],
                         uint group [[threadgroup_position_in_grid]],
                         uint member [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[kMostSimdGroups];
  threadgroup float shares[Count * kMostThreads];
  int64_t token = group;
  const int64_t head = take_digit(token, settings.heads), key_head = head / settings.group;
  const int64_t row = rows[token], position = positions[token];
  if (row < 0 || row >= settings.row_count) return report(fault, row, kBadRow);
  if (position < 0 || position >> settings.page_shift >= settings.pages_per_row) {
    return report(fault, position, kBadPosition);
  }
  const int64_t end = position + 1, slots = settings.page_count << settings.page_shift;
  const Span seen = {settings.window > 0 ? greater(end - settings.window, int64_t(0)) : 0, end};
  const QueryOperands<T, Stored> operands = {
      lines_of(q, settings.q, head, token, 1, settings.width),
      lines_of(k, settings.k, key_head, 0, slots, settings.width),
      lines_of(v, settings.v, key_head, 0, slots, settings.value_width), settings.lead};
  attend_as_team<Count>(result + group * settings.value_width, operands,
                        KeysInPages{seen, &settings, pages + row * settings.pages_per_row, fault},
                        before_any_key(settings, sinks, head), shares, scratch, member);
}
