#include "python/bindings.h"

#include <structmember.h>

#include "graph/tracking.h"

namespace lazulite::python {

PyTypeObject* array_type = nullptr;

namespace {

constexpr PyObject* kFailure = nullptr;

PyObject* allocate_handle(PyTypeObject* type, Array array) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self) new (&array_in(self)) Array(std::move(array));
  return self;
}

// A handle is never without a value, even if `__init__` is not called.
PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
  return guarded(kFailure, [&] {
    static const Array* empty = new Array(Tensor::allocated(Dtype::Float32, {0}));
    return allocate_handle(type, *empty);
  });
}

int initialize(PyObject* self, PyObject* arguments, PyObject* keywords) {
  static const char* names[] = {"val", "dtype", nullptr};
  PyObject* value = nullptr;
  PyObject* given = Py_None;
  if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O|O:array", const_cast<char**>(names),
                                   &value, &given)) {
    return -1;
  }
  return guarded(-1, [&] {
    const std::optional<Dtype> dtype = dtype_in(given);
    if (!dtype && given != Py_None) {
      fail<TypeError>("array", "dtype must be one of lazulite.core's, not ", class_name(given),
                      ".");
    }
    Array made = make_array(value, dtype);
    const bool is_shared = is_array(value) && made.value() == array_in(value).value();
    if (made.value()->is_tracked && thread_tracking().no_grad_since) made = detached(made);
    // In memory of its own, so that writes through a NumPy view of the one miss the other.
    array_in(self) = is_shared ? ops::copy(made) : made;
    return 0;
  });
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  if (reinterpret_cast<ArrayObject*>(self)->weak_references) PyObject_ClearWeakRefs(self);
  array_in(self).~Array();
  type->tp_free(self);
  Py_DECREF(type);
}

// Operators.

Array combine(Op op, nb::handle a, nb::handle b) {
  if (op == Op::Matmul) {
    if (is_number(a) || is_number(b)) {
      fail<ArgumentError>("matmul", "Expected two arrays: use * for a scalar.");
    }
    return ops::matmul(as_array(a, std::nullopt), as_array(b, std::nullopt));
  }
  const nb::handle operands[] = {a, b};
  return apply_to_objects(op, operands);
}

// Another library's number type gets its turn. For anything else, the op explains its refusal.
bool defers_to(PyObject* other) {
  const PyNumberMethods* methods = Py_TYPE(other)->tp_as_number;
  return !is_operand(other) && methods &&
         (methods->nb_add || methods->nb_multiply || methods->nb_matrix_multiply);
}

template <Op op>
PyObject* binary(PyObject* a, PyObject* b) {
  return guarded(kFailure, [&] {
    return defers_to(a) || defers_to(b) ? Py_NewRef(Py_NotImplemented) : wrap(combine(op, a, b));
  });
}

template <Op op>
PyObject* in_place(PyObject* self, PyObject* other) {
  return guarded(kFailure, [&] {
    if (defers_to(other)) return Py_NewRef(Py_NotImplemented);
    if (op == Op::Divide && !is_inexact(array_in(self).dtype())) {
      fail("divide", "In-place division needs a floating array, not ", array_in(self).dtype(), ".");
    }
    update_handle(self, combine(op, self, other));
    return Py_NewRef(self);
  });
}

template <binaryfunc operation>
PyObject* without_modulus(PyObject* a, PyObject* b, PyObject* modulus) {
  return modulus == Py_None ? operation(a, b) : Py_NewRef(Py_NotImplemented);
}

template <Op op>
PyObject* unary(PyObject* self) {
  return guarded(kFailure, [&] { return wrap(ops::elementwise(op, {array_in(self)})); });
}

PyObject* positive(PyObject* self) { return wrap(array_in(self)); }

PyObject* compare(PyObject* self, PyObject* other, int relation) {
  // In the order of Py_LT to Py_GE.
  constexpr Op kOps[] = {Op::Less,     Op::LessEqual, Op::Equal,
                         Op::NotEqual, Op::Greater,   Op::GreaterEqual};
  return guarded(kFailure, [&] {
    const bool is_equality = relation == Py_EQ || relation == Py_NE;
    if (is_equality ? !is_operand(other) : defers_to(other)) return Py_NewRef(Py_NotImplemented);
    return wrap(combine(kOps[relation], self, other));
  });
}

// Python's own types.

int to_bool(PyObject* self) {
  return guarded(-1, [&] { return PyObject_IsTrue(only_item(array_in(self)).ptr()); });
}

template <unaryfunc conversion>
PyObject* to_number(PyObject* self) {
  return guarded(kFailure, [&] { return conversion(only_item(array_in(self)).ptr()); });
}

PyObject* to_index(PyObject* self) {
  if (array_in(self).rank() == 0 && is_integer(array_in(self).dtype())) {
    return to_number<PyNumber_Long>(self);
  }
  PyErr_SetString(PyExc_TypeError, "Only a 0-dimensional integer array can serve as an integer.");
  return nullptr;
}

// Python may write a size into the graph, which then does not hold for other shapes.
const Type& read_sizes(const Array& a) {
  if (Trace* trace = a.value()->trace.get()) {
    trace->shape_was_read.store(true, std::memory_order_relaxed);
  }
  return a.type();
}

Py_ssize_t length(PyObject* self) {
  if (array_in(self).rank() > 0) return read_sizes(array_in(self)).shape[0];
  PyErr_SetString(PyExc_TypeError, "A 0-dimensional array has no length.");
  return -1;
}

PyObject* sequence_item(PyObject* self, Py_ssize_t index) {
  return guarded(kFailure, [&] { return get_item(self, nb::int_(index).ptr()); });
}

template <auto read>
PyGetSetDef property(const char* name, const char* docstring) {
  const getter get = [](PyObject* self, void*) {
    return guarded(kFailure, [&] { return nb::cast(read(array_in(self))).release().ptr(); });
  };
  return {name, get, nullptr, docstring, nullptr};
}

const Dims& shape_of(const Array& a) { return read_sizes(a).shape; }
int64_t rank_of_array(const Array& a) { return a.rank(); }
int64_t element_count(const Array& a) { return read_sizes(a).size(); }
Dtype dtype_of_array(const Array& a) { return a.dtype(); }
int64_t element_bytes(const Array& a) { return size_of(a.dtype()); }
int64_t total_bytes(const Array& a) { return read_sizes(a).bytes(); }

PyGetSetDef properties[] = {
    property<shape_of>("shape", "The size of each axis."),
    property<rank_of_array>("ndim", "The number of axes."),
    property<element_count>("size", "The number of elements."),
    property<dtype_of_array>("dtype", "The type of the elements."),
    property<element_bytes>("itemsize", "Bytes in one element."),
    property<total_bytes>("nbytes", "Bytes in all the elements."),
    property<ops::reverse_axes>("T", "The array with its axes reversed."),
    {},
};

PyMemberDef members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(ArrayObject, weak_references), READONLY, nullptr},
    {},
};

constexpr const char* kDocstring =
    "array(val, dtype=None)\n--\n\n"
    "A lazy n-dimensional array, copied from a number, nested lists or another library's array.\n\n"
    "Without a dtype, Python's floats and float64 data become float32, and its ints int32.";

template <typename Pointer>
PyType_Slot slot(int id, Pointer* pointer) {
  return {id, (void*)pointer};
}

#define OPERATOR(name, op) \
  slot(Py_nb_##name, binary<Op::op>), slot(Py_nb_inplace_##name, in_place<Op::op>)

PyTypeObject* make_array_type() {
  PyType_Slot slots[] = {
      slot(Py_tp_doc, kDocstring),
      slot(Py_tp_new, create),
      slot(Py_tp_init, initialize),
      slot(Py_tp_dealloc, destroy),
      slot(Py_tp_getset, properties),
      slot(Py_tp_members, members),
      slot(Py_tp_hash, PyBaseObject_Type.tp_hash),
      slot(Py_tp_richcompare, compare),
      OPERATOR(add, Add),
      OPERATOR(subtract, Subtract),
      OPERATOR(multiply, Multiply),
      OPERATOR(true_divide, Divide),
      OPERATOR(floor_divide, FloorDivide),
      OPERATOR(remainder, Remainder),
      OPERATOR(matrix_multiply, Matmul),
      OPERATOR(and, BitwiseAnd),
      OPERATOR(or, BitwiseOr),
      OPERATOR(xor, BitwiseXor),
      OPERATOR(lshift, LeftShift),
      OPERATOR(rshift, RightShift),
      slot(Py_nb_power, without_modulus<binary<Op::Power>>),
      slot(Py_nb_inplace_power, without_modulus<in_place<Op::Power>>),
      slot(Py_nb_negative, unary<Op::Negative>),
      slot(Py_nb_absolute, unary<Op::Abs>),
      slot(Py_nb_invert, unary<Op::BitwiseInvert>),
      slot(Py_nb_positive, positive),
      slot(Py_nb_bool, to_bool),
      slot(Py_nb_int, to_number<PyNumber_Long>),
      slot(Py_nb_float, to_number<PyNumber_Float>),
      slot(Py_nb_index, to_index),
      slot(Py_sq_length, length),
      slot(Py_sq_item, sequence_item),
      slot(Py_mp_subscript, get_item),
      slot(Py_mp_ass_subscript, set_item),
      slot(Py_bf_getbuffer, export_buffer),
      slot(Py_bf_releasebuffer, release_buffer),
      {},
  };
  PyType_Spec spec{"lazulite.core.array", sizeof(ArrayObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
}

// Sizes or axes, given one by one or as one sequence.
Dims spread_dims(const char* op, const nb::args& arguments) {
  Dims dims;
  if (!read_dims(arguments.size() == 1 ? nb::handle(arguments[0]) : nb::handle(arguments), dims)) {
    fail<TypeError>(op, "Expected integers, but received ", nb::repr(arguments).c_str(), ".");
  }
  return dims;
}

}  // namespace

PyObject* wrap(Array array) noexcept { return allocate_handle(array_type, std::move(array)); }

void bind_array(nb::module_& module) {
  array_type = make_array_type();
  module.attr("array") = nb::handle(reinterpret_cast<PyObject*>(array_type));

  add_array_method(
      "astype",
      [](const Array& self, Dtype dtype, nb::handle stream) {
        const StreamScope scope(stream_in(stream));
        return ops::cast(self, dtype);
      },
      "dtype"_a, "stream"_a = nb::none(), "The array with its elements converted to `dtype`.");
  add_array_method(
      "reshape",
      [](const Array& self, nb::args shape, nb::handle stream) {
        const StreamScope scope(stream_in(stream));
        return ops::reshape(self, spread_dims("reshape", shape));
      },
      "shape"_a, "stream"_a = nb::none(),
      "The same elements in another shape. One size may be -1.");
  add_array_method(
      "transpose",
      [](const Array& self, nb::args axes, nb::handle stream) {
        const StreamScope scope(stream_in(stream));
        if (axes.size() == 0) return ops::reverse_axes(self);
        return ops::transpose(self, spread_dims("transpose", axes));
      },
      "axes"_a, "stream"_a = nb::none(), "The array with its axes in this order, or reversed.");
  add_array_method(
      "swapaxes",
      [](const Array& self, int64_t first, int64_t second, nb::handle stream) {
        const StreamScope scope(stream_in(stream));
        return ops::swapaxes(self, first, second);
      },
      "axis1"_a, "axis2"_a, nb::kw_only(), "stream"_a = nb::none(),
      "The array with two axes exchanged.");

  module.def(
      "rebind",
      [](nb::handle handle, const Array& value) {
        if (!is_array(handle)) fail<TypeError>("rebind", "Expected an array.");
        array_in(handle) = value;
      },
      "handle"_a, "value"_a);
}

}  // namespace lazulite::python
