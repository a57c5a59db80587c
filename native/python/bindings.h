#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "ops/ops.h"

// What the files of the Python module share.
namespace lazulite::python {

namespace nb = nanobind;
using namespace nb::literals;

void bind_dtypes(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_array(nb::module_& module);
void bind_conversions(nb::module_& module);
void bind_foreign(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_indexing(nb::module_& module);
void bind_elementwise(nb::module_& module);
void bind_builders(nb::module_& module);
void bind_host(nb::module_& module);
void bind_transforms(nb::module_& module);
void bind_trees(nb::module_& module);
void bind_tracking(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_extension(nb::module_& module);
void bind_metal(nb::module_& module);

// Errors.

struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};
// Python sees it as both a TypeError and a ValueError.
struct ArgumentError : TypeError {
  using TypeError::TypeError;
};
struct BufferError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Turns the exception being handled into Python's.
void raise_current_exception() noexcept;

// Runs the body of a slot of the C API, which reports failure by value.
template <typename Result, typename Body>
Result guarded(Result failure, Body body) noexcept {
  try {
    return body();
  } catch (...) {
    raise_current_exception();
    return failure;
  }
}

// Owns a new reference from the C API, or throws the error that the call set.
inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline bool is_sequence(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

inline const char* class_name(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

// Raises RecursionError for a container that is nested too deeply, or holds itself.
struct RecursionGuard {
  RecursionGuard() {
    if (Py_EnterRecursiveCall(" while reading nested containers")) throw nb::python_error();
  }
  ~RecursionGuard() { Py_LeaveRecursiveCall(); }
};

// Runs `work` with the GIL from any thread, unless the interpreter is gone.
template <typename Work>
void with_gil_if_alive(Work work) {
  if (!Py_IsInitialized()) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  work();
  PyGILState_Release(state);
}

// Attributes that hold a Python object. Any thread may drop the last reference to them.
template <typename Base>
struct Holding final : Base {
  explicit Holding(nb::handle held) : object(held.inc_ref()) {}
  ~Holding() override {
    with_gil_if_alive([this] { object.dec_ref(); });
  }
  const nb::handle object;
};

// Arrays. The type is written against the C API, since it is made and dropped for every op.

struct ArrayObject {
  PyObject ob_base;
  Array array;
  PyObject* weak_references;
};

extern PyTypeObject* array_type;

inline bool is_array(nb::handle object) { return PyObject_TypeCheck(object.ptr(), array_type); }
inline Array& array_in(nb::handle object) {
  return reinterpret_cast<ArrayObject*>(object.ptr())->array;
}
// A new handle, or null with an error set.
PyObject* wrap(Array array) noexcept;
// Rebinds a handle, as `+=` does. For a leaf's value, lazulite.autograd decides what that means.
void update_handle(nb::handle handle, Array updated);

template <typename Function, typename... Extra>
void add_array_method(const char* name, Function function, const Extra&... extra) {
  nb::cpp_function_def(std::move(function), nb::scope(reinterpret_cast<PyObject*>(array_type)),
                       nb::name(name), nb::is_method(), extra...);
}

// Conversions.

nb::handle dtype_object(Dtype dtype);
std::optional<Dtype> dtype_in(nb::handle object);
nb::object shape_tuple(const Dims& shape);
// An integer or a sequence of them.
bool read_dims(nb::handle object, Dims& dims) noexcept;
// What a `stream=` argument names, if anything.
std::optional<Stream> stream_in(nb::handle object);
Op op_named(std::string_view name);

// What `array(value, dtype)` makes.
Array make_array(nb::handle value, std::optional<Dtype> dtype);
// The same, but numbers are weak: they take the dtype `like` where it is of their kind or above.
Array as_array(nb::handle value, std::optional<Dtype> like);
bool is_number(nb::handle value);
// Whether an op takes it: an array, a number, or another library's array.
bool is_operand(nb::handle value);
Array apply_to_objects(Op op, std::span<const nb::handle> operands);
nb::object only_item(const Array& array);

// Exchange with other libraries.

bool offers_memory(nb::handle source);
// Row-major, in memory of its own.
Tensor dense_copy(const Tensor& source);
// See `share` in _native.pyi.
Tensor import_tensor(nb::handle source, std::optional<bool> copy);
int export_buffer(PyObject* self, Py_buffer* view, int flags) noexcept;
void release_buffer(PyObject* self, Py_buffer* view) noexcept;

// Indexing.

PyObject* get_item(PyObject* self, PyObject* index) noexcept;
int set_item(PyObject* self, PyObject* index, PyObject* value) noexcept;

// The arrays in nested lists, tuples and dicts.
void collect_arrays(nb::handle tree, Arrays& arrays);

}  // namespace lazulite::python

namespace nanobind::detail {

template <>
struct type_caster<lazulite::Array> {
  NB_TYPE_CASTER(lazulite::Array, const_name("array"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (!lazulite::python::is_array(source)) return false;
    value = lazulite::python::array_in(source);
    return true;
  }
  static handle from_cpp(lazulite::Array array, rv_policy, cleanup_list*) noexcept {
    return lazulite::python::wrap(std::move(array));
  }
};

template <>
struct type_caster<lazulite::Arrays> {
  NB_TYPE_CASTER(lazulite::Arrays, const_name("list[array]"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (!lazulite::python::is_sequence(source)) return false;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(source.ptr()); ++i) {
      const handle item = PySequence_Fast_GET_ITEM(source.ptr(), i);
      if (!lazulite::python::is_array(item)) return false;
      value.push_back(lazulite::python::array_in(item));
    }
    return true;
  }
  static handle from_cpp(const lazulite::Arrays& arrays, rv_policy, cleanup_list*) noexcept {
    object result = steal(PyList_New(arrays.size()));
    for (size_t i = 0; result && i < arrays.size(); ++i) {
      PyObject* item = lazulite::python::wrap(arrays[i]);
      if (!item) return handle();
      PyList_SET_ITEM(result.ptr(), i, item);
    }
    return result.release();
  }
};

template <>
struct type_caster<lazulite::Dims> {
  NB_TYPE_CASTER(lazulite::Dims, const_name("Sequence[int]"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    return lazulite::python::read_dims(source, value);
  }
  static handle from_cpp(const lazulite::Dims& dims, rv_policy, cleanup_list*) noexcept {
    return lazulite::python::guarded(handle(),
                                     [&] { return lazulite::python::shape_tuple(dims).release(); });
  }
};

template <>
struct type_caster<lazulite::Dtype> {
  NB_TYPE_CASTER(lazulite::Dtype, const_name("Dtype"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    const std::optional<lazulite::Dtype> dtype = lazulite::python::dtype_in(source);
    value = dtype.value_or(lazulite::Dtype::Bool);
    return dtype.has_value();
  }
  static handle from_cpp(lazulite::Dtype dtype, rv_policy, cleanup_list*) noexcept {
    return lazulite::python::dtype_object(dtype).inc_ref();
  }
};

}  // namespace nanobind::detail
