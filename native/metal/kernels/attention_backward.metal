// Attention's gradients. Both kernels compute the probabilities again, tile by tile. With p those,
// and d their cotangents, a score's cotangent is p * (d - expected), where expected = sum(p * d).

#include "attention.h"

template <typename T, int Tiles>
inline void write_sums(Target<T> target, thread const Sums* sums, threadgroup float* panels,
                       uint member) {
  for (int tile = 0; tile < Tiles; ++tile) {
    spill(sums[tile], panels, member);
    write_tile(target, panels, member);
    target.data += kTileColumns;
    target.columns -= kTileColumns;
  }
}

// Adds the tile times the lines, which are as many as the tile has columns.
template <int Tiles, typename T>
inline void add_weighted(thread Sums* sums, threadgroup const float* weights, Dense<T> lines,
                         threadgroup float* panels, uint member) {
  for (int tile = 0; tile < Tiles; ++tile) {
    accumulate(sums[tile], Spilled{weights}, from_line(transposed(lines), tile * kTileColumns),
               lines.count, panels, member);
  }
}

// A threadgroup takes a tile of queries. Its first pass over the keys makes their summaries.
template <typename T, int Tiles>
kernel void query_gradients(device const T* q [[buffer(0)]],
                            device const T* k [[buffer(1)]],
                            device const T* v [[buffer(2)]],
                            device const uchar* mask [[buffer(3)]],
                            device const T* sinks [[buffer(4)]],
                            device const uchar* lengths [[buffer(5)]],
                            constant Attention& settings [[buffer(6)]],
                            device metal::atomic_uint* fault [[buffer(7)]],
                            device const T* cotangent [[buffer(8)]],
                            device QuerySummary* summaries [[buffer(9)]],
                            device T* result [[buffer(10)]],
                            uint group [[threadgroup_position_in_grid]],
                            uint member [[thread_index_in_threadgroup]]) {
  threadgroup float panels[kPanelsSize];
  threadgroup float weights[kTileSize];
  const Queries queries = queries_of(group, settings);
  const Sight sight = sight_of(settings, queries.sequence, mask, lengths, fault);
  const Span steps = steps_in(queries, settings);
  const Span seen = keys_seen(sight, steps.begin, steps.end - 1);
  const int64_t head = queries.head, key_head = head / settings.group;
  const int64_t width = settings.width, value_width = settings.value_width;

  Running running = before_any_key(settings, sinks, head);
  float expected = 0.0f, reciprocal = 0.0f;
  Sums sums[Tiles];
  for (int tile = 0; tile < Tiles; ++tile) clear(sums[tile]);
  for (int pass = 0; pass < 2; ++pass) {
    for (int64_t first = seen.begin; first < seen.end; first += kTileColumns) {
      const Span keys = {first, lesser(first + kTileColumns, seen.end)};
      const Dense<T> key_lines = steps_of(k, settings.k, sight, key_head, keys, width);
      multiply(weights, steps_of(q, settings.q, sight, head, steps, width), key_lines, width,
               panels, member);
      float slopes[kOwnColumns];
      for (int i = 0; i < kOwnColumns; ++i) {
        slopes[i] = score_slope(weights[own_cell(member, i)], settings);
      }
      const float factor = exponentiate<T>(weights, running, sight, queries, first, member);
      multiply(panels, steps_of(cotangent, settings.cotangent, sight, head, steps, value_width),
               steps_of(v, settings.v, sight, key_head, keys, value_width), value_width, panels,
               member);
      float terms = 0.0f;
      for (int i = 0; i < kOwnColumns; ++i) {
        const uint cell = own_cell(member, i);
        terms = metal::fma(weights[cell], panels[cell], terms);
        weights[cell] *= reciprocal * (panels[cell] - expected) * slopes[i];
      }
      if (pass == 0) {
        expected = metal::fma(expected, factor, row_sum(terms));
      } else {
        add_weighted<Tiles>(sums, weights, key_lines, panels, member);
      }
    }
    if (pass == 0) {
      reciprocal = reciprocal_of(running);
      expected *= reciprocal;
    }
  }

  const int64_t number = query_number(settings, queries.sequence, head, steps.begin);
  const int64_t count = steps.end - steps.begin;
  if (member % kRowSharers == 0 && own_row(member) < count) {
    summaries[number + own_row(member)] = QuerySummary{running.shift, reciprocal, expected};
  }
  write_sums<T, Tiles>(Target<T>{result + number * width, count, width, width}, sums, panels,
                       member);
}

// A threadgroup takes a tile of keys and values, and every query of their head's group. Here a
// tile's rows are keys, and its columns are queries.
template <typename T, int Tiles, int ValueTiles>
kernel void key_gradients(device const T* q [[buffer(0)]],
                          device const T* k [[buffer(1)]],
                          device const T* v [[buffer(2)]],
                          device const uchar* mask [[buffer(3)]],
                          device const T* sinks [[buffer(4)]],
                          device const uchar* lengths [[buffer(5)]],
                          constant Attention& settings [[buffer(6)]],
                          device metal::atomic_uint* fault [[buffer(7)]],
                          device const T* cotangent [[buffer(8)]],
                          device const QuerySummary* summaries [[buffer(9)]],
                          device T* key_result [[buffer(10)]],
                          device T* value_result [[buffer(11)]],
                          uint group [[threadgroup_position_in_grid]],
                          uint member [[thread_index_in_threadgroup]]) {
  threadgroup float panels[kPanelsSize];
  threadgroup float weights[kTileSize];
  threadgroup float gradients[kTileSize];
  int64_t sequence = group;
  const int64_t first_key = take_digit(sequence, pieces_of(settings.keys, kTileRows)) * kTileRows;
  const int64_t number = sequence * settings.keys + first_key;
  const int64_t key_head = take_digit(sequence, settings.heads / settings.group);
  const Sight sight = sight_of(settings, sequence, mask, lengths, fault);
  const Span keys = {first_key, lesser(first_key + kTileRows, sight.length)};
  const int64_t width = settings.width, value_width = settings.value_width;

  Sums key_sums[Tiles], value_sums[ValueTiles];
  for (int tile = 0; tile < Tiles; ++tile) clear(key_sums[tile]);
  for (int tile = 0; tile < ValueTiles; ++tile) clear(value_sums[tile]);
  for (int64_t head = key_head * settings.group; head < (key_head + 1) * settings.group; ++head) {
    for (int64_t first = 0; first < settings.steps; first += kTileColumns) {
      const Span steps = {first, lesser(first + kTileColumns, settings.steps)};
      const Span seen = keys_seen(sight, steps.begin, steps.end - 1);
      if (seen.end <= keys.begin || seen.begin >= keys.end) continue;
      const Dense<T> queries = steps_of(q, settings.q, sight, head, steps, width);
      const Dense<T> cotangents =
          steps_of(cotangent, settings.cotangent, sight, head, steps, value_width);
      multiply(weights, steps_of(k, settings.k, sight, key_head, keys, width), queries, width,
               panels, member);
      multiply(gradients, steps_of(v, settings.v, sight, key_head, keys, value_width), cotangents,
               value_width, panels, member);

      for (int i = 0; i < kOwnColumns; ++i) {
        const uint cell = own_cell(member, i);
        const int64_t step = first + own_column(member, i);
        QuerySummary summary = {0.0f, 0.0f, 0.0f};
        if (step < steps.end) summary = summaries[query_number(settings, sequence, head, step)];
        const float score =
            score_of<T>(weights[cell], sight, head, step, first_key + own_row(member));
        const float slope = score_slope(weights[cell], settings);
        weights[cell] = exp_below(score, summary.shift) * summary.reciprocal;
        gradients[cell] = weights[cell] * (gradients[cell] - summary.expected) * slope;
      }
      add_weighted<Tiles>(key_sums, gradients, queries, panels, member);
      add_weighted<ValueTiles>(value_sums, weights, cotangents, panels, member);
    }
  }

  const int64_t count = settings.keys - first_key;
  write_sums<T, Tiles>(Target<T>{key_result + number * width, count, width, width}, key_sums,
                       panels, member);
  write_sums<T, ValueTiles>(
      Target<T>{value_result + number * value_width, count, value_width, value_width}, value_sums,
      panels, member);
}
