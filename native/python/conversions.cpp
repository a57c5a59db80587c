#include "base/system_limits.h"
#include "cpu/strided.h"
#include "python/bindings.h"
#include "runtime/evaluator.h"
#include "runtime/file_watch.h"
#include "runtime/refusals.h"

// Python's numbers and lists, into arrays and out of them.
namespace lazulite::python {
namespace {

// A Python number, exactly.
struct Number {
  // The dtype that it takes on its own.
  Dtype natural;
  __int128 integer = 0;
  std::complex<double> inexact;

  template <typename T>
  T as() const {
    if (is_complex(natural)) {
      return is_complex(dtype_of<T>) || dtype_of<T> == Dtype::Bool ? convert<T>(Complex64(inexact))
                                                                   : convert<T>(inexact.real());
    }
    if (is_floating(natural)) return convert<T>(inexact.real());
    return integer < 0 ? convert<T>(static_cast<int64_t>(integer))
                       : convert<T>(static_cast<uint64_t>(integer));
  }
};

bool is_builtin_number(nb::handle value) {
  return PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()) || PyComplex_Check(value.ptr());
}

// Told by its bases, so that NumPy need not be imported.
bool is_numpy_number(nb::handle value) {
  for (const PyTypeObject* type = Py_TYPE(value.ptr()); type; type = type->tp_base) {
    const std::string_view name = type->tp_name;
    if (name == "numpy.number" || name == "numpy.bool" || name == "numpy.bool_") return true;
  }
  return false;
}

Number read_integer(PyObject* value, std::optional<Dtype> target) {
  int overflow = 0;
  const long long narrow = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow == 0) {
    return {narrow == static_cast<int32_t>(narrow) ? Dtype::Int32 : Dtype::Int64, narrow, {}};
  }
  const unsigned long long wide = PyLong_AsUnsignedLongLong(value);
  if (!PyErr_Occurred()) return {Dtype::UInt64, wide, {}};
  PyErr_Clear();
  if (!target || !is_inexact(*target))
    fail<Unsupported>("array", "An integer does not fit in 64 bits.");
  return {Dtype::Float32, 0, PyFloat_AS_DOUBLE(checked(PyNumber_Float(value)).ptr())};
}

Number read_number(nb::handle number, std::optional<Dtype> target) {
  PyObject* value = number.ptr();
  if (PyFloat_Check(value)) return {Dtype::Float32, 0, PyFloat_AS_DOUBLE(value)};
  if (PyBool_Check(value)) return {Dtype::Bool, value == Py_True, {}};
  if (PyLong_Check(value)) return read_integer(value, target);
  if (PyComplex_Check(value)) {
    return {Dtype::Complex64, 0, {PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value)}};
  }
  const nb::object item = number.attr("item")();
  return read_number(is_builtin_number(item) ? item : checked(PyNumber_Float(value)), target);
}

Array from_numbers(std::span<const Number> numbers, Dims shape, Dtype dtype) {
  Tensor tensor = Tensor::allocated(dtype, std::move(shape));
  dispatch(dtype, [&]<typename T>() {
    for (size_t i = 0; i < numbers.size(); ++i) tensor.as<T>()[i] = numbers[i].as<T>();
  });
  return Array(std::move(tensor));
}

Array weak_scalar(nb::handle value, Dtype like) {
  const Number number = read_number(value, like);
  const bool adapts = is_integer(number.natural)    ? like != Dtype::Bool
                      : is_floating(number.natural) ? is_inexact(like)
                                                    : number.natural == Dtype::Bool;
  if (adapts && is_integer(like)) {
    const __int128 span = __int128{1} << (8 * size_of(like));
    const __int128 lowest = kind_of(like) == 'u' ? 0 : -span / 2;
    if (number.integer < lowest || number.integer >= lowest + span) {
      fail("array", "Converting ", nb::str(value).c_str(), " to ", like, " would overflow.");
    }
  }
  return from_numbers({&number, 1}, {}, adapts ? like : number.natural);
}

// For loops that hold the GIL throughout, by the number of the turn.
void check_signals_now_and_then(int64_t turn) {
  if (turn % 4096 == 0 && PyErr_CheckSignals() != 0) throw nb::python_error();
}

class NestedReader {
 public:
  explicit NestedReader(std::optional<Dtype> dtype) : dtype_(dtype) {}

  Array read(nb::handle sequence) {
    for (nb::handle first = sequence; is_sequence(first); first = item_of(first, 0)) {
      shape_.push_back(size_of_sequence(first));
      check_shape("array", shape_);
      if (shape_.back() == 0) break;
    }
    // Lists that repeat one row can stand for far more than they hold.
    require_memory("array", static_cast<double>(product(shape_)) * sizeof(Number));
    if (!collect(sequence, 0)) return stack(sequence);
    return from_numbers(numbers_, shape_, dtype_ ? *dtype_ : natural_dtype());
  }

 private:
  static int64_t size_of_sequence(nb::handle sequence) {
    return PySequence_Fast_GET_SIZE(sequence.ptr());
  }
  static nb::handle item_of(nb::handle sequence, int64_t index) {
    return PySequence_Fast_GET_ITEM(sequence.ptr(), index);
  }

  Dtype natural_dtype() const {
    Dtype dtype = Dtype::Bool;
    bool fit_unsigned = true;
    for (const Number& number : numbers_) {
      dtype = promote(dtype, number.natural);
      fit_unsigned &= !is_inexact(number.natural) && number.integer >= 0;
    }
    if (numbers_.empty()) return Dtype::Float32;
    // Integers past int64 would otherwise turn small ones beside them into floats.
    return is_inexact(dtype) && fit_unsigned ? Dtype::UInt64 : dtype;
  }

  [[noreturn]] static void refuse_ragged() {
    fail("array", "The nested sequences are ragged: their lengths or depths differ.");
  }

  // False if it meets something other than a number.
  bool collect(nb::handle value, size_t depth) {
    if (!is_sequence(value)) {
      if (!is_number(value)) return false;
      if (depth != shape_.size()) refuse_ragged();
      numbers_.push_back(read_number(value, dtype_));
      return true;
    }
    if (depth == shape_.size()) refuse_ragged();
    for (int64_t i = 0;; ++i) {
      check_signals_now_and_then(i);
      if (size_of_sequence(value) != shape_[depth]) refuse_ragged();
      if (i == shape_[depth]) return true;
      if (!collect(nb::borrow(item_of(value, i)), depth + 1)) return false;
    }
  }

  // Arrays inside stay lazy, and keep their gradients.
  Array stack(nb::handle sequence) const {
    const RecursionGuard guard;
    Arrays rows;
    for (nb::handle item : nb::tuple(sequence)) {
      rows.push_back(ops::expand_dims(make_array(item, dtype_), {0}));
      if (rows.back().shape() != rows[0].shape()) refuse_ragged();
    }
    return ops::concatenate(std::move(rows), 0);
  }

  const std::optional<Dtype> dtype_;
  Dims shape_;
  std::vector<Number> numbers_;
};

Array copy_of(const Tensor& source, Dtype dtype) {
  const Tensor copy = Tensor::allocated(dtype, source.shape);
  if (source.dtype == dtype) {
    cpu::copy_into(copy, source);
  } else {
    cpu::cast_into(copy, cpu::row_major(source));
  }
  return Array(copy);
}

template <typename T>
PyObject* to_python(T value) {
  if constexpr (std::is_same_v<T, Complex64>) {
    return PyComplex_FromDoubles(value.real(), value.imag());
  } else if constexpr (std::is_unsigned_v<T>) {
    return PyLong_FromUnsignedLongLong(value);
  } else if constexpr (std::is_integral_v<T>) {
    return PyLong_FromLongLong(value);
  } else {
    return PyFloat_FromDouble(convert<double>(value));
  }
}

nb::object to_list(const Tensor& tensor, int64_t axis, int64_t offset) {
  if (axis == tensor.rank()) {
    if (tensor.dtype == Dtype::Bool) return nb::bool_(tensor.as<uint8_t>()[offset] != 0);
    return checked(
        dispatch(tensor.dtype, [&]<typename T>() { return to_python(tensor.as<T>()[offset]); }));
  }
  nb::object list = checked(PyList_New(tensor.shape[axis]));
  for (int64_t i = 0; i < tensor.shape[axis]; ++i) {
    check_signals_now_and_then(i);
    nb::object item = to_list(tensor, axis + 1, offset + i * tensor.strides[axis]);
    PyList_SET_ITEM(list.ptr(), i, item.release().ptr());
  }
  return list;
}

// The least that Python needs for it: small integers and truth values are shared.
double bytes_as_lists(const Type& type) {
  double bytes = 0, count = 1;
  for (int64_t size : type.shape) {
    bytes += count * (sizeof(PyListObject) + static_cast<double>(size) * sizeof(PyObject*));
    count *= size;
  }
  return bytes + (is_inexact(type.dtype) ? count * sizeof(PyFloatObject) : 0);
}

// `depth` is how many leading axes are left out.
nb::object checked_items(const Array& array, int64_t depth) {
  nb::object items = to_list(evaluated(array), depth, 0);
  // A mapped file may have been overwritten while it was being read.
  require_sound(*array.tensor().storage);
  return items;
}

nb::object all_items(const Array& array) {
  require_memory("tolist", bytes_as_lists(array.type()));
  return checked_items(array, 0);
}

bool read_size(PyObject* value, Dims& dims) {
  const Py_ssize_t size = PyNumber_AsSsize_t(value, nullptr);
  dims.push_back(size);
  if (size != -1 || !PyErr_Occurred()) return true;
  PyErr_Clear();
  return false;
}

}  // namespace

bool is_number(nb::handle value) {
  return is_builtin_number(value) || (!is_array(value) && is_numpy_number(value));
}

bool is_operand(nb::handle value) {
  return is_array(value) || is_number(value) || offers_memory(value) ||
         nb::hasattr(value, "__mlx_array__");
}

Array make_array(nb::handle value, std::optional<Dtype> dtype) {
  if (is_array(value)) return ops::cast(array_in(value), dtype.value_or(array_in(value).dtype()));
  if (is_builtin_number(value)) {
    const Number number = read_number(value, dtype);
    return from_numbers({&number, 1}, {}, dtype.value_or(number.natural));
  }
  if (is_sequence(value)) return NestedReader(dtype).read(value);
  if (offers_memory(value)) {
    const Tensor source = import_tensor(value, std::nullopt);
    // Its bytes may be other than 0 and 1, which only an op knows how to convert.
    if (source.dtype == Dtype::Bool) {
      return ops::cast(Array(dense_copy(source)), dtype.value_or(Dtype::Bool));
    }
    const Dtype target =
        dtype.value_or(source.dtype == Dtype::Float64 ? Dtype::Float32 : source.dtype);
    const bool is_own_copy = source.dtype == target && source.storage->is_exclusive();
    return is_own_copy ? Array(source) : copy_of(source, target);
  }
  if (nb::hasattr(value, "__mlx_array__")) {
    const nb::object converted = value.attr("__mlx_array__")();
    if (is_array(converted)) return make_array(converted, dtype);
  }
  if (value.is_none()) fail<ArgumentError>("array", "Cannot make an array from None.");
  fail<ArgumentError>("array", "Cannot make an array from a value of type ", class_name(value),
                      ".");
}

Array as_array(nb::handle value, std::optional<Dtype> like) {
  if (is_array(value)) return array_in(value);
  if (like && is_number(value)) return weak_scalar(value, *like);
  const Array array = make_array(value, std::nullopt);
  // Beside float64, data must not be rounded to float32 on its way in.
  const bool was_rounded = like == Dtype::Float64 && array.dtype() == Dtype::Float32;
  return was_rounded ? make_array(value, like) : array;
}

nb::object only_item(const Array& array) {
  if (array.size() != 1) {
    fail("item", "Only an array of one element is a Python scalar, but the shape is ",
         array.shape(), ".");
  }
  // The handle may be rebound while the GIL is released.
  const Array held = array;
  return checked_items(held, held.rank());
}

nb::object shape_tuple(const Dims& shape) {
  nb::object tuple = checked(PyTuple_New(shape.size()));
  for (size_t i = 0; i < shape.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, checked(PyLong_FromLongLong(shape[i])).release().ptr());
  }
  return tuple;
}

bool read_dims(nb::handle object, Dims& dims) noexcept {
  if (!is_sequence(object) && PyIndex_Check(object.ptr())) {
    if (read_size(object.ptr(), dims)) return true;
    dims.clear();
  }
  if (!PySequence_Check(object.ptr())) return false;
  const nb::object items = nb::steal(PySequence_Tuple(object.ptr()));
  if (!items) PyErr_Clear();
  for (Py_ssize_t i = 0; items && i < PyTuple_GET_SIZE(items.ptr()); ++i) {
    if (!read_size(PyTuple_GET_ITEM(items.ptr(), i), dims)) return false;
  }
  return items.is_valid();
}

void bind_conversions(nb::module_& module) {
  module.def("as_array", &as_array, "value"_a.none(), "like"_a = nb::none());
  add_array_method("item", &only_item,
                   "The one element as a Python number. It evaluates the array.");
  add_array_method("tolist", &all_items,
                   "The elements as nested lists of Python numbers. It evaluates the array.");
}

}  // namespace lazulite::python
