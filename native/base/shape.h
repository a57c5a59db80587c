#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/small_vector.h"

namespace lazulite {

// Sizes, strides (counted in elements) or axes.
using Dims = SmallVector<int64_t, 5>;

inline constexpr int64_t kMaxRank = 64;

std::string to_text(const Dims& dims);

inline int64_t rank_of(const Dims& shape) { return static_cast<int64_t>(shape.size()); }

inline int64_t product(const Dims& shape, size_t first, size_t last) {
  int64_t count = 1;
  for (size_t axis = first; axis < last; ++axis) count *= shape[axis];
  return count;
}
inline int64_t product(const Dims& shape) { return product(shape, 0, shape.size()); }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The size, a multiple of `unit`, of equal blocks of at most `largest` that cover `total`.
inline int64_t even_block(int64_t total, int64_t largest, int64_t unit) {
  const int64_t units = ceil_div(total, unit);
  return ceil_div(units, ceil_div(units, std::max<int64_t>(largest / unit, 1))) * unit;
}

inline Dims without_last(const Dims& dims, size_t count) {
  return Dims(dims.begin(), dims.end() - count);
}

// Refuses negative sizes, and shapes whose byte offsets could overflow.
void check_shape(std::string_view op, const Dims& shape);

// Counts a negative axis from the end, and refuses one outside the rank.
int64_t resolve_axis(std::string_view op, int64_t axis, int64_t rank);
// The same for several axes, which must differ.
Dims resolve_axes(std::string_view op, const Dims& axes, int64_t rank);

Dims broadcast_shapes(std::string_view op, const Dims& a, const Dims& b);
bool broadcasts_to(const Dims& from, const Dims& to);

Dims row_major_strides(const Dims& shape);

// The elements that one axis of a slice picks.
struct Range {
  int64_t start;
  int64_t count;
};
// Clamps the bounds as Python does.
Range resolve_slice(int64_t size, int64_t start, int64_t stop, int64_t step);

}  // namespace lazulite
