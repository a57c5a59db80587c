// Products with quantized weights, and their expansion, for every row of native/quant/formats.def.
// Neighbouring threads decode neighbouring runs of a row of weights, and so read the same blocks.

#include "blocks.h"
#include "routes.h"

template <typename Format>
kernel void expand_packed(device const uchar* blocks [[buffer(0)]],
                          device float* result [[buffer(1)]],
                          constant int64_t& count [[buffer(2)]],
                          uint group [[threadgroup_position_in_grid]],
                          uint member [[thread_index_in_threadgroup]]) {
  const int64_t first = position_of(group, member) * kRunLength;
  if (first >= count) return;
  const Run run = run_at(Weights<Format, uchar>{blocks, blocks, blocks}, first);
  for (int i = 0; i < kRunLength; ++i) result[first + i] = weight_in<Format>(run, i);
}

// Lines of weights from weight `first` on, with strides that count weights. One of them is 1.
template <typename Format, typename Scale>
struct Packed {
  Weights<Format, Scale> weights;
  int64_t first, count, depth, stride, depth_stride;
};

template <typename Format, typename Scale>
inline Packed<Format, Scale> packed_lines(Weights<Format, Scale> weights, constant Product& product,
                                          int64_t first_weight, int64_t first_line) {
  constant Lines& lines = product.right;
  return Packed<Format, Scale>{weights,
                               first_weight + first_line * lines.stride,
                               lines.count - first_line,
                               product.depth,
                               lines.stride,
                               lines.depth_stride};
}

template <typename Format, typename Scale>
inline Run run_at(Packed<Format, Scale> lines, int64_t line, int64_t step) {
  return run_at(lines.weights, lines.first + line * lines.stride + step * lines.depth_stride);
}

// A run lies along the sum or across it.
template <int Count, typename Format, typename Scale>
inline void stage(threadgroup float* panel, Packed<Format, Scale> lines, int64_t start,
                  uint member) {
  const bool along_depth = lines.depth_stride == 1;
  for (uint i = kRunLength * member; i < Count * kTileDepth; i += kRunLength * kTileThreads) {
    const uint line = along_depth ? i / kTileDepth : i % Count;
    const uint step = along_depth ? i % kTileDepth : i / Count;
    Run run = {};
    if (line < lines.count && start + step < lines.depth) run = run_at(lines, line, start + step);
    for (int place = 0; place < kRunLength; ++place) {
      panel[line * kPanelPitch + step + place * (along_depth ? 1 : int(kPanelPitch))] =
          weight_in<Format>(run, place);
    }
  }
}

template <typename T, typename Scale, typename Format>
kernel void multiply_packed_tiles(device const T* left [[buffer(0)]],
                                  device const uchar* blocks [[buffer(1)]],
                                  device const Scale* scales [[buffer(2)]],
                                  device const Scale* biases [[buffer(3)]],
                                  device T* result [[buffer(4)]],
                                  constant int64_t* batches [[buffer(5)]],
                                  constant Product& product [[buffer(6)]],
                                  uint group [[threadgroup_position_in_grid]],
                                  uint member [[thread_index_in_threadgroup]]) {
  threadgroup float panels[kPanelsSize];
  const Corner corner = corner_of(group, product, kTileRows, kTileColumns);
  const Offsets<2> offsets = locate<2>(batches, corner.batch);
  const Weights<Format, Scale> weights = {blocks, scales, biases};
  multiply(panels, lines_from(left + offsets.of[0], product.left, product.depth, corner.row),
           packed_lines(weights, product, offsets.of[1], corner.column), product.depth, panels,
           member);
  write_tile(target_at(result, product, corner), panels, member);
}

template <typename T, typename Scale, typename Format>
kernel void multiply_packed_sorted_tiles(device const T* left [[buffer(0)]],
                                         device const uchar* blocks [[buffer(1)]],
                                         device const Scale* scales [[buffer(2)]],
                                         device const Scale* biases [[buffer(3)]],
                                         device T* result [[buffer(4)]],
                                         constant int64_t* batches [[buffer(5)]],
                                         constant Product& product [[buffer(6)]],
                                         device const int64_t* picks [[buffer(7)]],
                                         device const uint* order [[buffer(8)]],
                                         uint group [[threadgroup_position_in_grid]],
                                         uint member [[thread_index_in_threadgroup]]) {
  threadgroup float panels[kPanelsSize];
  threadgroup int64_t sources[kTileRows];
  const int64_t width = product.right.count, depth = product.depth;
  const Corner corner = corner_of(group, count_of(batches), width, kTileRows, kTileColumns);
  const SortedRows rows = sorted_rows(sources, batches, picks, order, corner.row, member);
  const Weights<Format, Scale> weights = {blocks, scales, biases};
  for (int64_t first = 0, end = 0; first < rows.count; first = end) {
    end = end_of_run(rows, first);
    multiply(panels, Listed<T>{left, sources + first, end - first, depth},
             packed_lines(weights, product, matrix_of(rows, first), corner.column), depth, panels,
             member);
    scatter_tile(result, rows.order + first, end - first, width, corner.column, panels, member);
  }
}

// One contiguous row times transposed weights. A lane takes a run at a time, and multiplies its
// levels as they are: the scale and the bias apply to the run's sums.
template <typename T, typename Scale, typename Format>
kernel void multiply_packed_row_along(device const T* left [[buffer(0)]],
                                      device const uchar* blocks [[buffer(1)]],
                                      device const Scale* scales [[buffer(2)]],
                                      device const Scale* biases [[buffer(3)]],
                                      device T* result [[buffer(4)]],
                                      constant int64_t* batches [[buffer(5)]],
                                      constant Product& product [[buffer(6)]],
                                      device const int64_t* picks [[buffer(7)]],
                                      uint group [[threadgroup_position_in_grid]],
                                      uint member [[thread_index_in_threadgroup]]) {
  const Corner corner = simd_corner_of(group, member, product);
  if (corner.column >= product.right.count) return;
  const Offsets<2> offsets = operands_of(batches, picks, product, corner.batch);
  left += offsets.of[0] + corner.row * product.left.stride;
  const Weights<Format, Scale> weights = {blocks, scales, biases};
  const Packed<Format, Scale> lines = packed_lines(weights, product, offsets.of[1], corner.column);

  float sums[kColumnsTogether] = {};
  const int64_t stride = kRunLength * kSimdWidth;
  for (int64_t step = kRunLength * lane_of(member); step < product.depth; step += stride) {
    float x[kRunLength], x_sum = 0.0f;
    for (int i = 0; i < kRunLength; ++i) {
      x[i] = widen(left[step + i]);
      x_sum += x[i];
    }
    for (int j = 0; j < kColumnsTogether; ++j) {
      if (j >= lines.count) continue;
      const Run run = run_at(weights, lines.first + j * lines.stride + step);
      float dot = 0.0f;
      for (int i = 0; i < kRunLength; ++i) dot = metal::fma(x[i], run.levels[i], dot);
      sums[j] = metal::fma(run.scale, dot, sums[j]);
      if (Format::kHasBias != 0) sums[j] = metal::fma(run.bias, x_sum, sums[j]);
    }
  }
  write_lane_sums(target_at(result, product, corner), sums, member);
}

// One contiguous row times weights as they lie. Teams of neighbouring threads span the
// threadgroup's results, a run for each thread, and share out the sum.
template <typename T, typename Scale, typename Format>
kernel void multiply_packed_row_across(device const T* left [[buffer(0)]],
                                       device const uchar* blocks [[buffer(1)]],
                                       device const Scale* scales [[buffer(2)]],
                                       device const Scale* biases [[buffer(3)]],
                                       device T* result [[buffer(4)]],
                                       constant int64_t* batches [[buffer(5)]],
                                       constant Product& product [[buffer(6)]],
                                       device const int64_t* picks [[buffer(7)]],
                                       uint group [[threadgroup_position_in_grid]],
                                       uint member [[thread_index_in_threadgroup]]) {
  threadgroup float shares[kMostThreads * kRunLength];
  const uint team_size = kColumnsAcross / kRunLength, teams = kMostThreads / team_size;
  const Corner corner = corner_of(group, product, 1, kColumnsAcross);
  const Offsets<2> offsets = operands_of(batches, picks, product, corner.batch);
  left += offsets.of[0] + corner.row * product.left.stride;
  const Weights<Format, Scale> weights = {blocks, scales, biases};
  const Packed<Format, Scale> lines = packed_lines(weights, product, offsets.of[1], corner.column);

  float sums[kRunLength] = {};
  const uint line = member % team_size * kRunLength;
  const int64_t depth = line < lines.count ? product.depth : 0;
  for (int64_t step = member / team_size; step < depth; step += teams) {
    const float x = widen(left[step]);
    const Run run = run_at(lines, line, step);
    for (int i = 0; i < kRunLength; ++i) {
      sums[i] = metal::fma(x, weight_in<Format>(run, i), sums[i]);
    }
  }
  for (int i = 0; i < kRunLength; ++i) shares[member * kRunLength + i] = sums[i];
  barrier();
  if (member >= kColumnsAcross || member >= lines.count) return;
  float sum = 0.0f;
  for (uint team = 0; team < teams; ++team) sum += shares[team * kColumnsAcross + member];
  target_at(result, product, corner).data[member] = T(sum);
}
