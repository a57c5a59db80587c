// Dense matrix products. The right operand may be narrower than the left.

#include "routes.h"

template <typename T, typename Weight>
kernel void multiply_tiles(device const T* left [[buffer(0)]],
                           device const Weight* right [[buffer(1)]],
                           device T* result [[buffer(2)]],
                           constant int64_t* batches [[buffer(3)]],
                           constant Product& product [[buffer(4)]],
                           uint group [[threadgroup_position_in_grid]],
                           uint member [[thread_index_in_threadgroup]]) {
  threadgroup float panels[kPanelsSize];
  const Corner corner = corner_of(group, product, kTileRows, kTileColumns);
  const Offsets<2> offsets = locate<2>(batches, corner.batch);
  multiply(panels, lines_from(left + offsets.of[0], product.left, product.depth, corner.row),
           lines_from(right + offsets.of[1], product.right, product.depth, corner.column),
           product.depth, panels, member);
  write_tile(target_at(result, product, corner), panels, member);
}

// One row times weights that are contiguous along the sum, as a layer's are. The lanes share it.
template <typename T, typename Weight>
kernel void multiply_row_along(device const T* left [[buffer(0)]],
                               device const Weight* right [[buffer(1)]],
                               device T* result [[buffer(2)]],
                               constant int64_t* batches [[buffer(3)]],
                               constant Product& product [[buffer(4)]],
                               device const int64_t* picks [[buffer(5)]],
                               uint group [[threadgroup_position_in_grid]],
                               uint member [[thread_index_in_threadgroup]]) {
  const Corner corner = simd_corner_of(group, member, product);
  if (corner.column >= product.right.count) return;
  const Offsets<2> offsets = operands_of(batches, picks, product, corner.batch);
  left += offsets.of[0] + corner.row * product.left.stride;
  const Dense<Weight> weights =
      lines_from(right + offsets.of[1], product.right, product.depth, corner.column);

  float sums[kColumnsTogether] = {};
  for (int64_t step = lane_of(member); step < product.depth; step += kSimdWidth) {
    const float x = widen(left[step * product.left.depth_stride]);
    for (int j = 0; j < kColumnsTogether; ++j) {
      if (j >= weights.count) continue;
      sums[j] = metal::fma(x, widen(weights.data[j * weights.stride + step]), sums[j]);
    }
  }
  write_lane_sums(target_at(result, product, corner), sums, member);
}

// One row times any other weights. The lanes take neighbouring results, and the SIMD groups share
// out the sum.
template <typename T, typename Weight>
kernel void multiply_row_across(device const T* left [[buffer(0)]],
                                device const Weight* right [[buffer(1)]],
                                device T* result [[buffer(2)]],
                                constant int64_t* batches [[buffer(3)]],
                                constant Product& product [[buffer(4)]],
                                device const int64_t* picks [[buffer(5)]],
                                uint group [[threadgroup_position_in_grid]],
                                uint member [[thread_index_in_threadgroup]]) {
  threadgroup float shares[kMostThreads];
  Corner corner = corner_of(group, product, 1, kSimdWidth);
  corner.column += lane_of(member);
  const bool is_inside = corner.column < product.right.count;
  const Offsets<2> offsets = operands_of(batches, picks, product, corner.batch);
  left += offsets.of[0] + corner.row * product.left.stride;
  right += offsets.of[1] + corner.column * product.right.stride;

  float sum = 0.0f;
  const int64_t depth = is_inside ? product.depth : 0;
  for (int64_t step = simd_group_of(member); step < depth; step += kMostSimdGroups) {
    sum = metal::fma(widen(left[step * product.left.depth_stride]),
                     widen(right[step * product.right.depth_stride]), sum);
  }
  shares[member] = sum;
  barrier();
  if (member >= kSimdWidth || !is_inside) return;
  for (uint other = member + kSimdWidth; other < kMostThreads; other += kSimdWidth) {
    sum += shares[other];
  }
  *target_at(result, product, corner).data = T(sum);
}

// A tile of sorted rows meets each matrix that any of them has picked.
template <typename T, typename Weight>
kernel void multiply_sorted_tiles(device const T* left [[buffer(0)]],
                                  device const Weight* right [[buffer(1)]],
                                  device T* result [[buffer(2)]],
                                  constant int64_t* batches [[buffer(3)]],
                                  constant Product& product [[buffer(4)]],
                                  device const int64_t* picks [[buffer(5)]],
                                  device const uint* order [[buffer(6)]],
                                  uint group [[threadgroup_position_in_grid]],
                                  uint member [[thread_index_in_threadgroup]]) {
  threadgroup float panels[kPanelsSize];
  threadgroup int64_t sources[kTileRows];
  const int64_t width = product.right.count, depth = product.depth;
  const Corner corner = corner_of(group, count_of(batches), width, kTileRows, kTileColumns);
  const SortedRows rows = sorted_rows(sources, batches, picks, order, corner.row, member);
  for (int64_t first = 0, end = 0; first < rows.count; first = end) {
    end = end_of_run(rows, first);
    multiply(panels, Listed<T>{left, sources + first, end - first, depth},
             lines_from(right + matrix_of(rows, first), product.right, depth, corner.column), depth,
             panels, member);
    scatter_tile(result, rows.order + first, end - first, width, corner.column, panels, member);
  }
}

// The columns of a row-major matrix as lines, which run over some of its rows.
template <typename T>
struct ColumnsOfRows {
  device const T* data;
  device const uint* rows;
  int64_t count, depth, stride;
};

template <int Count, typename T>
inline void stage(threadgroup float* panel, ColumnsOfRows<T> lines, int64_t start, uint member) {
  for (uint i = member; i < Count * kTileDepth; i += kTileThreads) {
    const uint line = i % Count, step = i / Count;
    const bool is_inside = line < lines.count && start + step < lines.depth;
    panel[line * kPanelPitch + step] =
        is_inside ? widen(lines.data[lines.rows[start + step] * lines.stride + line]) : 0.0f;
  }
}

// How many of the sorted picks are below `matrix`.
inline int64_t picks_below(device const int64_t* picks, device const uint* order, int64_t count,
                           int64_t matrix) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (picks[order[middle]] < matrix) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// For each matrix, the sum of the outer products of the rows that picked it by its number.
template <typename T>
kernel void pool_outer_products(device const T* left [[buffer(0)]],
                                device const T* right [[buffer(1)]],
                                device T* result [[buffer(2)]],
                                constant Product& product [[buffer(3)]],
                                device const int64_t* picks [[buffer(4)]],
                                device const uint* order [[buffer(5)]],
                                uint group [[threadgroup_position_in_grid]],
                                uint member [[thread_index_in_threadgroup]]) {
  threadgroup float panels[kPanelsSize];
  const Corner corner = corner_of(group, product, kTileRows, kTileColumns);
  const int64_t first = picks_below(picks, order, product.depth, corner.batch);
  const int64_t depth = picks_below(picks, order, product.depth, corner.batch + 1) - first;
  const int64_t height = product.left.count, width = product.right.count;
  multiply(
      panels,
      ColumnsOfRows<T>{left + corner.row, order + first, height - corner.row, depth, height},
      ColumnsOfRows<T>{right + corner.column, order + first, width - corner.column, depth, width},
      depth, panels, member);
  write_tile(target_at(result, product, corner), panels, member);
}
