#include "python/foreign.h"

#include "cpu/strided.h"
#include "graph/tracking.h"
#include "runtime/evaluator.h"
#include "runtime/file_watch.h"

namespace lazulite::python {
namespace {

bool is_double_complex(const Foreign& foreign) {
  return foreign.kind == 'c' && foreign.element_bytes == 16;
}

Dtype dtype_for(const Foreign& foreign) {
  if (is_double_complex(foreign)) return Dtype::Complex64;
  if (foreign.kind == 'B') return Dtype::BFloat16;
  for (const DtypeInfo& info : kDtypes) {
    if (info.kind == foreign.kind && info.size == foreign.element_bytes) return info.dtype;
  }
  fail("array", "The source's elements, of ", foreign.element_bytes,
       " bytes, are of no type that an array can hold.");
}

// Whether kernels can read it where it lies.
bool is_native(const Foreign& foreign) {
  const auto is_aligned = [&](int64_t bytes) { return bytes % foreign.element_bytes == 0; };
  return !foreign.is_big_endian && !is_double_complex(foreign) &&
         is_aligned(reinterpret_cast<intptr_t>(foreign.owner->data)) &&
         std::ranges::all_of(foreign.byte_strides, is_aligned);
}

Tensor view_of(const Foreign& foreign, Dtype dtype) {
  Tensor tensor({dtype, foreign.shape});
  tensor.storage = foreign.owner;
  tensor.data = foreign.owner->data;
  for (int64_t stride : foreign.byte_strides) tensor.strides.push_back(stride / size_of(dtype));
  return tensor;
}

// Copies it as bytes, which need no alignment, and then mends their order and their width.
Tensor repair(const Foreign& foreign, Dtype dtype) {
  Tensor bytes = view_of(foreign, Dtype::UInt8);
  bytes.shape.push_back(foreign.element_bytes);
  bytes.strides.push_back(1);
  const Tensor copy = Tensor::allocated(Dtype::UInt8, bytes.shape);
  cpu::copy_into(copy, bytes);

  const int64_t part_bytes = foreign.element_bytes / (is_complex(dtype) ? 2 : 1);
  const int64_t parts = copy.size() / part_bytes;
  for (int64_t i = 0; i < parts && foreign.is_big_endian; ++i) {
    std::reverse(copy.at(i * part_bytes), copy.at((i + 1) * part_bytes));
  }
  Tensor result({dtype, foreign.shape});
  if (is_double_complex(foreign)) {
    result.allocate();
    std::copy_n(copy.as<double>(), parts, result.as<float>());
  } else {
    result.share(copy, row_major_strides(result.shape));
  }
  return result;
}

// NumPy's bools, too, may be a view of any bytes.
Tensor with_raw_bools_noted(Tensor tensor) {
  if (tensor.dtype != Dtype::Bool) return tensor;
  uint8_t bits = 0;
  // Memory that stays another library's may come to hold anything.
  if (tensor.storage->give_back) {
    bits = 0xff;
  } else {
    for (uint8_t byte : std::span(tensor.as<uint8_t>(), tensor.size())) bits |= byte;
  }
  tensor.storage->has_raw_bools = bits > 1;
  return tensor;
}

Foreign describe(nb::handle source) {
  if (is_dlpack_capsule(source)) return import_dlpack(source);
  const bool has_dlpack = nb::hasattr(source, "__dlpack__");
  if (!PyObject_CheckBuffer(source.ptr())) {
    if (has_dlpack) return import_dlpack(source);
    fail<TypeError>("array", class_name(source), " offers neither the buffer protocol nor DLPack.");
  }
  try {
    return import_buffer(source);
  } catch (const nb::python_error&) {
    // The buffer protocol has no bfloat16, and NumPy's DLPack does not know ml_dtypes' one.
    const nb::object dtype = nb::getattr(source, "dtype", nb::none());
    if (std::string_view(nb::str(dtype).c_str()) == "bfloat16" && nb::hasattr(source, "flags")) {
      Foreign foreign = import_buffer(source.attr("view")("uint16"));
      foreign.kind = 'B';
      return foreign;
    }
    if (!has_dlpack || nb::hasattr(source, "flags")) throw;
  }
  return import_dlpack(source);
}

}  // namespace

Tensor dense_copy(const Tensor& source) {
  const Tensor copy = Tensor::allocated(source.dtype, source.shape);
  cpu::copy_into(copy, source);
  return with_raw_bools_noted(copy);
}

bool offers_memory(nb::handle source) {
  return PyObject_CheckBuffer(source.ptr()) || nb::hasattr(source, "__dlpack__") ||
         is_dlpack_capsule(source);
}

Tensor import_tensor(nb::handle source, std::optional<bool> copy) {
  const Foreign foreign = describe(source);
  check_shape("array", foreign.shape);
  const Dtype dtype = dtype_for(foreign);
  if (product(foreign.shape) == 0) return Tensor::allocated(dtype, foreign.shape);
  const bool can_share = is_native(foreign) && !foreign.is_read_only;
  if (can_share && copy != true) return with_raw_bools_noted(view_of(foreign, dtype));
  if (copy == false) {
    fail("array", "The source is read-only, unaligned or of another type, so it must be copied.");
  }
  return is_native(foreign) ? dense_copy(view_of(foreign, dtype)) : repair(foreign, dtype);
}

Tensor tensor_to_export(nb::handle handle) {
  const Array array = array_in(handle);
  const Tensor& tensor = evaluated(array);
  if (!tensor.storage->file && !tensor.storage->is_constant) return tensor;
  const Array copy(dense_copy(tensor));
  require_sound(*tensor.storage);
  // Another thread may have rebound the handle, and a value with a history must keep that.
  const Value& value = *array.value();
  if (array_in(handle).value() == &value && !value.is_traced()) {
    if (value.leaf) array_in(handle) = make_leaf(copy, value.leaf);
    if (!value.is_tracked) array_in(handle) = copy;
  }
  return copy.tensor();
}

void bind_foreign(nb::module_& module) {
  module.def(
      "share",
      [](nb::handle source, std::optional<bool> copy) {
        return Array(import_tensor(source, copy));
      },
      "source"_a, "copy"_a = nb::none());
  module.def(
      "map_file",
      [](int descriptor, const std::string& name) {
        Tensor bytes({Dtype::UInt8, {}});
        try {
          bytes.storage = map_file(descriptor, name);
        } catch (...) {
          raise_current_exception();
          throw nb::python_error();
        }
        bytes.data = bytes.storage->data;
        bytes.shape = {static_cast<int64_t>(bytes.storage->bytes)};
        bytes.strides = {1};
        return Array(std::move(bytes));
      },
      "descriptor"_a, "name"_a);
  module.def(
      "release_pages",
      [](const Array& mapped) {
        if (const auto& file = evaluated(mapped).storage->file) file->release_pages();
      },
      "mapped"_a);
}

}  // namespace lazulite::python
