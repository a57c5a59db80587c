#include "base/shape.h"

#include "base/errors.h"

namespace lazulite {

std::string to_text(const Dims& dims) {
  std::string text = "(";
  for (size_t i = 0; i < dims.size(); ++i) {
    if (i > 0) text += ", ";
    text += std::to_string(dims[i]);
  }
  return text + (dims.size() == 1 ? ",)" : ")");
}

void check_shape(std::string_view op, const Dims& shape) {
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  if (rank_of(shape) > kMaxRank) {
    fail(op, "An array may have ", kMaxRank, " axes, but this one would have ", shape.size(), ".");
  }
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 0) fail(op, "Sizes cannot be negative, but the shape is ", shape, ".");
    if (__builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) || count > kMaxElements) {
      fail(op, "The shape ", shape, " is too large: the limit is 2^56 elements.");
    }
  }
}

int64_t resolve_axis(std::string_view op, int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) {
    fail<OutOfRange>(op, "Invalid axis ", axis, " for an array with ", rank, " dimensions.");
  }
  return axis < 0 ? axis + rank : axis;
}

Dims resolve_axes(std::string_view op, const Dims& axes, int64_t rank) {
  Dims resolved;
  for (int64_t axis : axes) {
    axis = resolve_axis(op, axis, rank);
    if (resolved.contains(axis)) fail(op, "Axis ", axis, " is repeated in ", axes, ".");
    resolved.push_back(axis);
  }
  return resolved;
}

Dims broadcast_shapes(std::string_view op, const Dims& a, const Dims& b) {
  const bool a_leads = a.size() >= b.size();
  Dims shape = a_leads ? a : b;
  const Dims& shorter = a_leads ? b : a;
  int64_t* size = shape.end() - shorter.size();
  for (int64_t other : shorter) {
    if (*size == 1) {
      *size = other;
    } else if (other != 1 && other != *size) {
      fail(op, "Shapes ", a, " and ", b, " cannot be broadcast.");
    }
    ++size;
  }
  return shape;
}

bool broadcasts_to(const Dims& from, const Dims& to) {
  if (from.size() > to.size()) return false;
  return std::equal(from.begin(), from.end(), to.end() - from.size(),
                    [](int64_t size, int64_t target) { return size == 1 || size == target; });
}

Dims row_major_strides(const Dims& shape) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Range resolve_slice(int64_t size, int64_t start, int64_t stop, int64_t step) {
  const int64_t lowest = step > 0 ? 0 : -1;
  const auto clamp = [&](int64_t bound) {
    return std::clamp(bound < 0 ? bound + size : bound, lowest, size + lowest);
  };
  start = clamp(start);
  stop = clamp(stop);
  if (step > 0 ? start >= stop : start <= stop) return {0, 0};
  const int64_t last_distance = stop - start - (step > 0 ? 1 : -1);
  return {start, last_distance / step + 1};
}

}  // namespace lazulite
