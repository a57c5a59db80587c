#include "cpu/strided.h"
#include "python/foreign.h"

// Python's buffer protocol, both ways.
namespace lazulite::python {
namespace {

static_assert(sizeof(Py_ssize_t) == sizeof(int64_t));

// By dtype. The struct module has no letter for bfloat16, and no consumer will misread this one.
constexpr const char* kFormats[kDtypeCount] = {"?", "B", "H", "I",        "Q", "b", "h",
                                               "i", "q", "e", "bfloat16", "f", "d", "Zf"};

char kind_of_format(std::string_view format) {
  const auto is_one_of = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format[0]) != letters.npos;
  };
  if (format == "?") return 'b';
  if (is_one_of("BHILQNc")) return 'u';
  if (is_one_of("bhilqn")) return 'i';
  if (is_one_of("efd")) return 'f';
  if (format == "Zf" || format == "Zd") return 'c';
  if (format == "bfloat16") return 'B';
  fail("array", "Cannot make an array from elements of the format '", format, "'.");
}

// Pins the storage, whatever becomes of the handle.
struct Export {
  Tensor tensor;
  Dims byte_strides;
};

}  // namespace

Foreign import_buffer(nb::handle source) {
  const auto view = std::make_shared<Py_buffer>();
  if (PyObject_GetBuffer(source.ptr(), view.get(), PyBUF_RECORDS_RO) != 0) throw nb::python_error();
  Foreign foreign;
  foreign.owner = borrow(view->buf, view->len,
                         [view] { with_gil_if_alive([&] { PyBuffer_Release(view.get()); }); });

  std::string_view format = view->format ? view->format : "B";
  foreign.is_big_endian = format.starts_with('>') || format.starts_with('!');
  if (format.find_first_of("@=<>!") == 0) format.remove_prefix(1);
  foreign.kind = kind_of_format(format);
  foreign.element_bytes = view->itemsize;
  foreign.is_read_only = view->readonly;
  foreign.shape = Dims(view->shape, view->shape + view->ndim);
  foreign.byte_strides =
      view->strides ? Dims(view->strides, view->strides + view->ndim) : dense_byte_strides(foreign);
  return foreign;
}

int export_buffer(PyObject* self, Py_buffer* view, int flags) noexcept {
  view->obj = nullptr;
  return guarded(-1, [&] {
    const auto wants = [flags](int request) { return (flags & request) == request; };
    auto exported = std::make_unique<Export>(Export{tensor_to_export(self), {}});
    Tensor& tensor = exported->tensor;
    const bool wants_dense =
        !wants(PyBUF_STRIDES) || wants(PyBUF_C_CONTIGUOUS) || wants(PyBUF_ANY_CONTIGUOUS);
    const bool is_copy = wants_dense && !tensor.is_row_major();
    if ((is_copy && wants(PyBUF_WRITABLE)) || (wants(PyBUF_F_CONTIGUOUS) && tensor.rank() > 1)) {
      fail<BufferError>("buffer",
                        "The array does not have the contiguous layout that was asked for.");
    }
    if (wants_dense || wants(PyBUF_F_CONTIGUOUS)) tensor = cpu::row_major(tensor);
    for (int64_t stride : tensor.strides)
      exported->byte_strides.push_back(stride * size_of(tensor.dtype));

    const auto sizes = [](Dims& dims) { return reinterpret_cast<Py_ssize_t*>(dims.data()); };
    *view = {};
    view->buf = tensor.data;
    view->len = tensor.bytes();
    view->itemsize = size_of(tensor.dtype);
    view->readonly = is_copy;
    view->ndim = wants(PyBUF_ND) ? static_cast<int>(tensor.rank()) : 1;
    if (wants(PyBUF_FORMAT))
      view->format = const_cast<char*>(kFormats[static_cast<int>(tensor.dtype)]);
    if (wants(PyBUF_ND)) view->shape = sizes(tensor.shape);
    if (wants(PyBUF_STRIDES)) view->strides = sizes(exported->byte_strides);
    view->internal = exported.release();
    view->obj = Py_NewRef(self);
    return 0;
  });
}

void release_buffer(PyObject*, Py_buffer* view) noexcept {
  delete static_cast<Export*>(view->internal);
}

}  // namespace lazulite::python
