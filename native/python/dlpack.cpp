#include "cpu/strided.h"
#include "python/foreign.h"

// DLPack 1.0 and its unversioned forerunner, both ways. The structs follow its C ABI.
namespace lazulite::python {
namespace {

constexpr int32_t kCpuDevice = 1;
constexpr uint64_t kReadOnlyFlag = 1;
constexpr uint64_t kIsCopiedFlag = 2;
// The kind, as in `Foreign`, of each type code. Code 3 is an opaque handle.
constexpr std::string_view kKinds = "iuf-Bcb";

struct Description {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char* kName = "dltensor";
  static constexpr const char* kUsedName = "used_dltensor";

  Description tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr const char* kUsedName = "used_dltensor_versioned";

  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Description tensor;
};

template <typename Managed>
nb::object make_capsule(Tensor source, bool is_copy) {
  struct Export {
    Managed managed{};
    Tensor tensor;
  };
  auto exported = std::make_unique<Export>();
  Tensor& tensor = exported->tensor = std::move(source);
  Managed& managed = exported->managed;
  const char kind = tensor.dtype == Dtype::BFloat16 ? 'B' : kind_of(tensor.dtype);
  managed.tensor = {tensor.data,
                    kCpuDevice,
                    0,
                    static_cast<int32_t>(tensor.rank()),
                    static_cast<uint8_t>(kKinds.find(kind)),
                    static_cast<uint8_t>(8 * size_of(tensor.dtype)),
                    1,
                    tensor.shape.data(),
                    tensor.strides.data(),
                    0};
  managed.context = exported.get();
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->context); };
  if constexpr (std::is_same_v<Managed, Versioned>) {
    managed.major = 1;
    managed.flags = is_copy ? kIsCopiedFlag : 0;
  }

  // A consumer renames the capsule, and then calls the deleter itself.
  nb::object capsule = checked(PyCapsule_New(&managed, Managed::kName, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, Managed::kName)) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  }));
  exported.release();
  return capsule;
}

nb::object export_dlpack(nb::handle self, nb::handle, std::optional<Dims> max_version,
                         std::optional<Dims> device, std::optional<bool> copy) {
  if (!is_array(self)) fail<TypeError>("dlpack", "Expected an array.");
  if (device && *device != Dims{kCpuDevice, 0}) {
    fail<BufferError>("dlpack", "Arrays can be exported only to the CPU.");
  }
  const Tensor source = tensor_to_export(self);
  Tensor tensor = source;
  // PyTorch aborts the process on a negative stride.
  const bool is_reversed =
      std::ranges::any_of(tensor.strides, [](int64_t stride) { return stride < 0; });
  const bool is_copy = copy.value_or(is_reversed);
  if (is_copy) {
    tensor.allocate();
    cpu::copy_into(tensor, source);
  }
  const bool knows_versions = max_version && !max_version->empty() && (*max_version)[0] >= 1;
  return knows_versions ? make_capsule<Versioned>(std::move(tensor), is_copy)
                        : make_capsule<Unversioned>(std::move(tensor), is_copy);
}

template <typename Managed>
Foreign consume(nb::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  if (!managed) throw nb::python_error();
  Foreign foreign;
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1)
      fail<BufferError>("dlpack", "Version ", managed->major, " is unknown.");
    foreign.is_read_only = managed->flags & kReadOnlyFlag;
  }
  const Description& tensor = managed->tensor;
  if (tensor.device_type != kCpuDevice) {
    fail("dlpack", "The source is on another device. Move it to the CPU first.");
  }
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  foreign.owner = borrow(static_cast<std::byte*>(tensor.data) + tensor.byte_offset, 0, [managed] {
    if (managed->deleter) with_gil_if_alive([&] { managed->deleter(managed); });
  });

  foreign.kind = tensor.code < kKinds.size() && tensor.lanes == 1 ? kKinds[tensor.code] : '-';
  foreign.element_bytes = tensor.bits / 8;
  foreign.shape = Dims(tensor.shape, tensor.shape + tensor.rank);
  foreign.byte_strides = dense_byte_strides(foreign);
  for (int32_t axis = 0; axis < tensor.rank && tensor.strides; ++axis) {
    foreign.byte_strides[axis] = tensor.strides[axis] * foreign.element_bytes;
  }
  return foreign;
}

nb::object capsule_of(nb::handle source) {
  try {
    return source.attr("__dlpack__")("max_version"_a = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return source.attr("__dlpack__")();
}

}  // namespace

bool is_dlpack_capsule(nb::handle source) {
  return PyCapsule_IsValid(source.ptr(), Versioned::kName) ||
         PyCapsule_IsValid(source.ptr(), Unversioned::kName);
}

Foreign import_dlpack(nb::handle source) {
  const nb::object capsule = is_dlpack_capsule(source) ? nb::borrow(source) : capsule_of(source);
  return PyCapsule_IsValid(capsule.ptr(), Versioned::kName) ? consume<Versioned>(capsule)
                                                            : consume<Unversioned>(capsule);
}

void bind_dlpack(nb::module_&) {
  add_array_method("__dlpack__", &export_dlpack, nb::kw_only(), "stream"_a = nb::none(),
                   "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none());
  add_array_method("__dlpack_device__", [](const Array&) { return nb::make_tuple(kCpuDevice, 0); });
}

}  // namespace lazulite::python
