#include "ops/ops.h"

namespace lazulite {

Array ops::arange(double start, double step, int64_t count, Dtype dtype) {
  return apply(Op::Arange, {}, args::Arange{start, step, count, dtype});
}

Types infer::arange(const Query& query) {
  const auto& arguments = query.arguments<args::Arange>();
  return {{arguments.dtype, {arguments.count}}};
}

Array ops::random_bits(const Array& key, Dims shape, int64_t width) {
  return apply(Op::RandomBits, {key}, args::RandomBits{std::move(shape), width});
}

Types infer::random_bits(const Query& query) {
  const Type& key = query.input(0);
  const auto& [shape, width] = query.arguments<args::RandomBits>();
  if (key.dtype != Dtype::UInt32 || key.rank() == 0 || key.size(-1) != 2) {
    fail(query.name, "A key is two uint32 values, but received ", key.dtype, " of shape ",
         key.shape, ".");
  }
  if (width != 1 && width != 2 && width != 4) {
    fail(query.name, "The width must be 1, 2 or 4 bytes, not ", width, ".");
  }
  check_shape(query.name, shape);
  if (product(shape) * width > int64_t{4} << 32) {
    fail(query.name, "One key gives at most 16 GiB of bits. Split it, and draw in parts.");
  }
  Type result{width == 1   ? Dtype::UInt8
              : width == 2 ? Dtype::UInt16
                           : Dtype::UInt32,
              without_last(key.shape, 1)};
  result.shape.append(shape.begin(), shape.end());
  return {result};
}

}  // namespace lazulite
