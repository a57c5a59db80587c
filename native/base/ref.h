#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace lazulite {

// The base of everything that `Ref` owns. A subclass may hide `destroy` to recycle its objects.
class Counted {
 public:
  Counted() = default;
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;

  uint32_t use_count() const { return count_.load(std::memory_order_acquire); }

  template <typename T>
  static void destroy(T* object) {
    delete object;
  }

 private:
  template <typename>
  friend class Ref;
  mutable std::atomic<uint32_t> count_{0};
};

// A shared pointer with its count inside the object.
template <typename T>
class Ref {
 public:
  Ref() = default;
  explicit Ref(T* object) : object_(object) {
    if (object_) object_->count_.fetch_add(1, std::memory_order_relaxed);
  }
  Ref(const Ref& other) : Ref(other.object_) {}
  Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  ~Ref() { reset(); }

  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }

  void reset() {
    T* object = std::exchange(object_, nullptr);
    if (object && object->count_.fetch_sub(1, std::memory_order_acq_rel) == 1) T::destroy(object);
  }

  T* get() const { return object_; }
  T* operator->() const { return object_; }
  T& operator*() const { return *object_; }
  explicit operator bool() const { return object_ != nullptr; }
  bool operator==(const Ref& other) const = default;

 private:
  T* object_ = nullptr;
};

}  // namespace lazulite
