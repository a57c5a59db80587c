#pragma once

#include "tiles.h"

// What attention's forward and backward kernels share.

// One sequence, and which of its keys each query sees.
struct Sight {
  constant Attention* settings;
  device const uchar* mask;
  int64_t sequence, length;
};

inline Sight sight_of(constant Attention& settings, int64_t sequence, device const uchar* mask,
                      device const uchar* lengths, device metal::atomic_uint* fault) {
  int64_t length = settings.keys;
  if (settings.has_lengths != 0) length = index_in(lengths, settings.lengths, sequence);
  if (length < 0 || length > settings.keys) {
    report(fault, length, 0);
    length = 0;
  }
  return Sight{&settings, mask, sequence, length};
}

struct Span {
  int64_t begin, end;
};

// The keys that some query from `first` to `last` sees. The last query lines up with the last key.
inline Span keys_seen(Sight sight, int64_t first, int64_t last) {
  constant Attention& settings = *sight.settings;
  const int64_t lag = sight.length - settings.steps, everything = sight.length + settings.steps;
  const int64_t reach = settings.window > 0 ? lesser(settings.window, everything) : everything;
  const int64_t end = lag + last + (settings.is_causal != 0 ? 1 : reach);
  return Span{greater(lag + first - reach + 1, int64_t(0)), lesser(end, sight.length)};
}

inline int64_t offset_in(constant HeadStrides& strides, Sight sight, int64_t head, int64_t step) {
  return sight.sequence * strides.sequence + head * strides.head + step * strides.step;
}

// The product of a query and a key, scaled and then capped. A cap of 0 is none.
template <typename Settings>
inline float unmasked_score(float product, constant Settings& settings) {
  const float score = product * settings.scale, cap = settings.softcap;
  return cap == 0.0f ? score : cap * precise::tanh(score / cap);
}

// The derivative of that with respect to the product.
inline float score_slope(float product, constant Attention& settings) {
  if (settings.softcap == 0.0f) return settings.scale;
  const float share = unmasked_score(product, settings) / settings.softcap;
  return settings.scale * (1.0f - share * share);
}

// The score that the product of a query and a key makes.
template <typename T>
inline float score_of(float product, Sight sight, int64_t head, int64_t step, int64_t key) {
  constant Attention& settings = *sight.settings;
  const Span seen = keys_seen(sight, step, step);
  if (step >= settings.steps || key < seen.begin || key >= seen.end) return -INFINITY;
  const float score = unmasked_score(product, settings);
  if (settings.mask_kind == kNoMask) return score;
  const int64_t offset = offset_in(settings.mask, sight, head, step) + key * settings.mask.feature;
  if (settings.mask_kind == kAdditiveMask) return score + widen(item_at<T>(sight.mask, offset));
  return sight.mask[offset] != 0 ? score : -INFINITY;
}

// One head's steps from `span.begin` to `span.end`, as lines of features.
template <typename T>
inline Dense<T> steps_of(device const T* data, constant HeadStrides& strides, Sight sight,
                         int64_t head, Span span, int64_t width) {
  return Dense<T>{data + offset_in(strides, sight, head, span.begin), span.end - span.begin, width,
                  strides.step, strides.feature};
}

// A softmax that is taken a few scores at a time: the sum of exp(score - shift) so far.
struct Running {
  float shift, sum;
};

template <typename Settings, typename T>
inline Running before_any_key(constant Settings& settings, device const T* sinks, int64_t head) {
  const float sink =
      settings.has_sinks != 0 ? widen(sinks[head * settings.sink_stride]) : -INFINITY;
  return Running{sink, sink == -INFINITY ? 0.0f : 1.0f};
}

// Makes room for scores up to `highest`, and returns the factor for other sums under the old shift.
inline float raise_shift(thread Running& running, float highest) {
  if (!(highest > running.shift)) return 1.0f;
  const float factor = precise::exp(running.shift - highest);
  running = Running{highest, running.sum * factor};
  return factor;
}

// A query that sees nothing gives zeros.
inline float reciprocal_of(Running running) {
  return running.sum == 0.0f ? 0.0f : 1.0f / running.sum;
}

// Four neighbouring threads share each row of a tile, and take every fourth column.
enum : int32_t { kRowSharers = kTileThreads / kTileRows, kOwnColumns = kTileColumns / kRowSharers };

inline uint own_row(uint member) { return member / kRowSharers; }
inline uint own_column(uint member, int i) { return member % kRowSharers + kRowSharers * i; }
inline uint own_cell(uint member, int i) {
  return own_row(member) * kTileColumns + own_column(member, i);
}

inline float row_sum(float x) {
  x += metal::simd_shuffle_xor(x, 1);
  return x + metal::simd_shuffle_xor(x, 2);
}

inline float row_max(float x) {
  x = greater(x, metal::simd_shuffle_xor(x, 1));
  return greater(x, metal::simd_shuffle_xor(x, 2));
}

// The kTileRows queries of one head that a threadgroup takes.
struct Queries {
  int64_t sequence, head, first;
};

inline Queries queries_of(uint group, constant Attention& settings) {
  int64_t sequence = group;
  const int64_t first = take_digit(sequence, pieces_of(settings.steps, kTileRows)) * kTileRows;
  const int64_t head = take_digit(sequence, settings.heads);
  return Queries{sequence, head, first};
}

inline Span steps_in(Queries queries, constant Attention& settings) {
  return Span{queries.first, lesser(queries.first + kTileRows, settings.steps)};
}

// A query's place among those of all sequences and heads.
inline int64_t query_number(constant Attention& settings, int64_t sequence, int64_t head,
                            int64_t step) {
  return (sequence * settings.heads + head) * settings.steps + step;
}

// Turns a tile of products into exponentials, adds them to the softmax of this thread's row, and
// returns the factor of `raise_shift`.
template <typename T>
inline float exponentiate(threadgroup float* tile, thread Running& running, Sight sight,
                          Queries queries, int64_t first_key, uint member) {
  float scores[kOwnColumns], highest = -INFINITY;
  for (int i = 0; i < kOwnColumns; ++i) {
    scores[i] = score_of<T>(tile[own_cell(member, i)], sight, queries.head,
                            queries.first + own_row(member), first_key + own_column(member, i));
    highest = greater(highest, scores[i]);
  }
  const float factor = raise_shift(running, row_max(highest));
  float sum = 0.0f;
  for (int i = 0; i < kOwnColumns; ++i) {
    const float weight = exp_below(scores[i], running.shift);
    tile[own_cell(member, i)] = weight;
    sum += weight;
  }
  running.sum += row_sum(sum);
  return factor;
}
