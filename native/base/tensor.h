#pragma once

#include "base/dtype.h"
#include "base/shape.h"
#include "base/storage.h"

namespace lazulite {

// What is known of an array before it is computed.
struct Type {
  Dtype dtype = Dtype::Float32;
  Dims shape;

  int64_t rank() const { return rank_of(shape); }
  int64_t size() const { return product(shape); }
  int64_t bytes() const { return size() * size_of(dtype); }
  // The size of one axis; a negative axis counts from the end.
  int64_t size(int64_t axis) const { return shape[axis < 0 ? axis + rank() : axis]; }
  bool operator==(const Type&) const = default;
};

// Elements in memory: all that a kernel sees. Strides may be negative or zero.
struct Tensor : Type {
  Ref<Storage> storage;
  std::byte* data = nullptr;
  Dims strides;

  Tensor() = default;
  explicit Tensor(Type type) : Type(std::move(type)) {}

  static Tensor allocated(Dtype dtype, Dims shape) {
    Tensor tensor({dtype, std::move(shape)});
    tensor.allocate();
    return tensor;
  }

  // Gives it fresh row-major memory.
  void allocate() {
    storage = lazulite::allocate(bytes());
    data = storage->data;
    strides = row_major_strides(shape);
  }

  // Makes it a view of `source`, starting `offset` of the source's elements in.
  void share(const Tensor& source, Dims new_strides, int64_t offset = 0) {
    storage = source.storage;
    data = source.at(offset);
    strides = std::move(new_strides);
  }
  void share(const Tensor& source) { share(source, source.strides); }

  Tensor view(Dims new_shape, Dims new_strides, int64_t offset = 0) const {
    Tensor result({dtype, std::move(new_shape)});
    result.share(*this, std::move(new_strides), offset);
    return result;
  }

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
  std::byte* at(int64_t offset) const { return data + offset * size_of(dtype); }
  int64_t stride(int64_t axis) const { return strides[axis < 0 ? axis + rank() : axis]; }

  bool is_row_major() const {
    int64_t expected = 1;
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (shape[axis] != 1 && strides[axis] != expected) return size() == 0;
      expected *= shape[axis];
    }
    return true;
  }

  // The strides that read it as if it were broadcast to `target`.
  Dims strides_as(const Dims& target) const {
    Dims result(target.size(), 0);
    const size_t added = target.size() - shape.size();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != 1) result[added + axis] = strides[axis];
    }
    return result;
  }
  Tensor broadcast_to(const Dims& target) const { return view(target, strides_as(target)); }
};

}  // namespace lazulite
