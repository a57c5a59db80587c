#pragma once

#include "tiles.h"

// Products in which each row has chosen a matrix. `picks` holds the offset of each row's matrix,
// and `order` the places that sort those, which bring the rows of one matrix together.

// A pick that was out of range has been reported, and reads the first matrix.
inline int64_t offset_picked(device const int64_t* picks, int64_t row) {
  return picks[row] == nowhere() ? 0 : picks[row];
}

// Where the two operands of a product in a batch start.
inline Offsets<2> operands_of(constant int64_t* batches, device const int64_t* picks,
                              constant Product& product, int64_t batch) {
  Offsets<2> offsets = locate<2>(batches, batch);
  if (product.has_picks != 0) offsets.of[1] = offset_picked(picks, batch);
  return offsets;
}

// Contiguous rows that start at the offsets in a list.
template <typename T>
struct Listed {
  device const T* data;
  threadgroup const int64_t* offsets;
  int64_t count, depth;
};

template <int Count, typename T>
inline void stage(threadgroup float* panel, Listed<T> rows, int64_t start, uint member) {
  for (uint i = member; i < Count * kTileDepth; i += kTileThreads) {
    const uint row = i / kTileDepth, step = i % kTileDepth;
    const bool is_inside = row < rows.count && start + step < rows.depth;
    panel[row * kPanelPitch + step] =
        is_inside ? widen(rows.data[rows.offsets[row] + start + step]) : 0.0f;
  }
}

// Up to kTileRows neighbours in the sorted order.
struct SortedRows {
  device const int64_t* picks;
  device const uint* order;
  int64_t count;
};

inline int64_t matrix_of(SortedRows rows, int64_t row) {
  return offset_picked(rows.picks, rows.order[row]);
}

inline int64_t end_of_run(SortedRows rows, int64_t first) {
  int64_t end = first + 1;
  while (end < rows.count && matrix_of(rows, end) == matrix_of(rows, first)) ++end;
  return end;
}

// Also lists where each of them starts in the left operand. A product waits for that list.
inline SortedRows sorted_rows(threadgroup int64_t* sources, constant int64_t* batches,
                              device const int64_t* picks, device const uint* order, int64_t first,
                              uint member) {
  const int64_t count = lesser<int64_t>(count_of(batches) - first, kTileRows);
  if (member < count) sources[member] = locate<2>(batches, order[first + member]).of[0];
  return SortedRows{picks, order + first, count};
}

// Writes the first `count` rows of a tile to the rows of the result that `order` names.
template <typename T>
inline void scatter_tile(device T* result, device const uint* order, int64_t count, int64_t width,
                         int64_t first_column, threadgroup const float* tile, uint member) {
  for (uint i = member; i < kTileSize; i += kTileThreads) {
    const int64_t row = i / kTileColumns, column = first_column + i % kTileColumns;
    if (row < count && column < width) result[order[row] * width + column] = T(tile[i]);
  }
}
