#pragma once

#include "python/bindings.h"

namespace lazulite::python {

// Another library's array, as the buffer protocol or DLPack describes it.
struct Foreign {
  // Holds the memory for us.
  Ref<Storage> owner;
  // NumPy's letter, or 'B' for bfloat16.
  char kind = 0;
  int64_t element_bytes = 0;
  Dims shape;
  Dims byte_strides;
  bool is_read_only = false;
  bool is_big_endian = false;
};

// Evaluates the handle's array. Where another library must not have its memory, which is a mapped
// file's or a plan's constant, the handle first gets a copy.
Tensor tensor_to_export(nb::handle handle);

Foreign import_buffer(nb::handle source);
bool is_dlpack_capsule(nb::handle source);
Foreign import_dlpack(nb::handle source);

// Strides in bytes for elements in row-major order.
inline Dims dense_byte_strides(const Foreign& foreign) {
  Dims strides = row_major_strides(foreign.shape);
  for (int64_t& stride : strides) stride *= foreign.element_bytes;
  return strides;
}

}  // namespace lazulite::python
