#include "ops/ops.h"

namespace lazulite {
namespace {

Dtype common_dtype(std::span<const Array> arrays) {
  Dtype dtype = Dtype::Bool;
  for (const Array& array : arrays) dtype = promote(dtype, array.dtype());
  return dtype;
}

void cast_all(std::span<Array> arrays, Dtype dtype) {
  for (Array& array : arrays) {
    if (array.dtype() != dtype) array = ops::cast(array, dtype);
  }
}

}  // namespace

Array ops::cast(const Array& a, Dtype dtype) {
  return a.dtype() == dtype ? a : apply(Op::Cast, {a}, args::ToDtype{dtype});
}

Array ops::copy(const Array& a) { return apply(Op::Copy, {a}); }

Arrays ops::promoted(Arrays arrays) {
  cast_all(arrays, common_dtype(arrays));
  return arrays;
}

Array ops::elementwise(Op op, Arrays operands) {
  std::span<Array> values = operands;
  if (op == Op::Where) {
    cast_all(values.first(1), Dtype::Bool);
    values = values.subspan(1);
  }
  cast_all(values, operand_type(primitive(op).typing, common_dtype(values)));
  return apply(op, std::move(operands));
}

Types infer::cast(const Query& query) {
  return {{query.arguments<args::ToDtype>().dtype, query.input(0).shape}};
}

Types infer::elementwise(const Query& query) {
  const Typing typing = primitive(query.op).typing;
  const Dtype dtype = query.inputs.back()->dtype;
  if (!admits(typing, dtype)) fail(query.name, "Not supported for ", dtype, ".");
  Types types;
  Type& result = types.emplace_back(query.input(0));
  result.dtype = result_type(typing, dtype);
  for (const Type* input : query.inputs.subspan(1)) {
    if (input->rank() > 0 && input->shape != result.shape) {
      result.shape = broadcast_shapes(query.name, result.shape, input->shape);
    }
  }
  return types;
}

}  // namespace lazulite
