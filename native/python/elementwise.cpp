#include "python/bindings.h"
#include "runtime/refusals.h"

namespace lazulite::python {
namespace {

// Squaring by multiplication is exact where `pow` is, and many times quicker.
bool is_squaring(Op op, std::span<const nb::handle> operands) {
  if (op != Op::Power || !is_array(operands[0]) || !is_inexact(array_in(operands[0]).dtype()))
    return false;
  PyObject* exponent = operands[1].ptr();
  int overflow;
  return PyFloat_CheckExact(exponent)  ? PyFloat_AS_DOUBLE(exponent) == 2
         : PyLong_CheckExact(exponent) ? PyLong_AsLongAndOverflow(exponent, &overflow) == 2
                                       : false;
}

bool is_bitwise(Op op) {
  return primitive(op).typing == Typing::Bits || primitive(op).typing == Typing::Integer;
}

// Converts `value`, whose partner in the op is `other`.
Array operand(Op op, nb::handle value, nb::handle other) {
  if (is_array(value)) return array_in(value);
  if (!is_operand(value)) {
    fail<ArgumentError>(name_of(op), "Expected an array or a number, but received ",
                        class_name(value), ".");
  }
  if (!other || is_number(other) || !is_operand(other)) return as_array(value, std::nullopt);
  if (!is_number(value) && !is_array(other)) return as_array(value, std::nullopt);
  const Dtype like =
      is_array(other) ? array_in(other).dtype() : as_array(other, std::nullopt).dtype();
  // An op that casts integers to float32 takes any number beside them.
  const Dtype operands = operand_type(primitive(op).typing, like);
  return as_array(value, is_inexact(operands) ? operands : like);
}

template <typename... Operands>
nb::object make_function(Op op, const char* parameters, const auto&... names) {
  const Primitive& row = primitive(op);
  const std::string signature = std::string("def ") + row.name + "(" + parameters +
                                ", *, stream: StreamOrDevice = None) -> array";
  return nb::cpp_function(
      [op](Operands... operands, nb::handle stream) {
        const StreamScope scope(stream_in(stream));
        const nb::handle all[] = {operands...};
        return apply_to_objects(op, all);
      },
      nb::name(row.name), names..., nb::kw_only(), "stream"_a = nb::none(),
      nb::sig(signature.c_str()), row.docstring);
}

nb::object function_for(Op op) {
  using Operand = nb::handle;
  switch (primitive(op).arity) {
    case 1:
      return make_function<Operand>(op, "a: ScalarOrArray", "a"_a);
    case 2:
      return make_function<Operand, Operand>(op, "a: ScalarOrArray, b: ScalarOrArray", "a"_a,
                                             "b"_a);
    default:
      return make_function<Operand, Operand, Operand>(
          op, "condition: ScalarOrArray, x: ScalarOrArray, y: ScalarOrArray", "condition"_a, "x"_a,
          "y"_a);
  }
}

nb::dict elementwise_table() {
  nb::dict rows;
#define ELEMENTWISE(id, name, arity, typing, docstring) rows[name] = nb::make_tuple(arity, #typing);
#include "graph/elementwise.def"
#undef ELEMENTWISE
  return rows;
}

}  // namespace

Array apply_to_objects(Op op, std::span<const nb::handle> operands) {
  if (is_squaring(op, operands)) return ops::elementwise(Op::Square, {array_in(operands[0])});
  Arrays arrays;
  // Only the last two promote together: a third is `where`'s condition.
  if (operands.size() != 2) arrays.push_back(operand(op, operands[0], {}));
  if (operands.size() >= 2) {
    const std::span<const nb::handle> pair = operands.last(2);
    arrays.push_back(operand(op, pair[0], pair[1]));
    arrays.push_back(operand(op, pair[1], pair[0]));
  }
  if (arrays.size() == 2 && is_bitwise(op)) {
    const Dtype common = promote(arrays[0].dtype(), arrays[1].dtype());
    if (is_inexact(common)) fail<Unsupported>(name_of(op), "Not supported for ", common, ".");
  }
  return ops::elementwise(op, std::move(arrays));
}

void bind_elementwise(nb::module_& module) {
  nb::dict functions;
  for (size_t id = 0; id < primitives().size(); ++id) {
    const Primitive& row = primitives()[id];
    if (row.docstring) functions[row.name] = function_for(static_cast<Op>(id));
  }
  module.attr("elementwise_ops") = functions;
  module.def("elementwise_table", &elementwise_table);
}

}  // namespace lazulite::python
