#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <new>
#include <utility>

namespace lazulite {

// A vector that holds its first `Inline` items in place, so that small work allocates nothing.
template <typename T, size_t Inline>
class SmallVector {
 public:
  using value_type = T;

  SmallVector() {}
  explicit SmallVector(size_t count, const T& item = T()) { resize(count, item); }
  SmallVector(std::initializer_list<T> items) { append(items.begin(), items.end()); }
  template <std::input_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    append(first, last);
  }
  SmallVector(const SmallVector& other) { append(other.begin(), other.end()); }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  ~SmallVector() { reset(); }

  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) {
      clear();
      append(other.begin(), other.end());
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) {
      reset();
      take(other);
    }
    return *this;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return items_; }
  const T* data() const { return items_; }
  T* begin() { return items_; }
  const T* begin() const { return items_; }
  T* end() { return items_ + size_; }
  const T* end() const { return items_ + size_; }
  T& operator[](size_t index) { return items_[index]; }
  const T& operator[](size_t index) const { return items_[index]; }
  T& back() { return items_[size_ - 1]; }
  const T& back() const { return items_[size_ - 1]; }

  void push_back(T item) {
    reserve(size_ + 1);
    new (items_ + size_++) T(std::move(item));
  }
  template <typename... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    reserve(size_ + 1);
    new (items_ + size_) T(std::forward<Arguments>(arguments)...);
    return items_[size_++];
  }
  void pop_back() { items_[--size_].~T(); }
  void clear() {
    while (size_ > 0) pop_back();
  }
  void resize(size_t count, const T& item = T()) {
    while (size_ > count) pop_back();
    reserve(count);
    while (size_ < count) new (items_ + size_++) T(item);
  }
  template <typename Iterator>
  void append(Iterator first, Iterator last) {
    for (; first != last; ++first) emplace_back(*first);
  }
  void insert(size_t index, T item) {
    push_back(std::move(item));
    std::rotate(begin() + index, end() - 1, end());
  }
  void erase(size_t index) {
    std::move(begin() + index + 1, end(), begin() + index);
    pop_back();
  }
  void reserve(size_t count) {
    if (count > capacity_) [[unlikely]]
      grow(std::max(count, 2 * capacity_));
  }
  bool contains(const T& item) const { return std::find(begin(), end(), item) != end(); }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    if (a.size_ != b.size_) return false;
    for (size_t i = 0; i < a.size_; ++i) {
      if (!(a[i] == b[i])) return false;
    }
    return true;
  }

 private:
  T* inline_items() { return reinterpret_cast<T*>(inline_bytes_); }

  [[gnu::noinline]] void grow(size_t capacity) {
    T* items = std::allocator<T>().allocate(capacity);
    std::uninitialized_move(begin(), end(), items);
    const size_t size = size_;
    reset();
    items_ = items;
    size_ = size;
    capacity_ = capacity;
  }

  void reset() {
    clear();
    if (items_ != inline_items()) std::allocator<T>().deallocate(items_, capacity_);
    items_ = inline_items();
    capacity_ = Inline;
  }

  void take(SmallVector& other) {
    if (other.items_ == other.inline_items()) {
      for (T& item : other) new (items_ + size_++) T(std::move(item));
      other.clear();
    } else {
      items_ = std::exchange(other.items_, other.inline_items());
      size_ = std::exchange(other.size_, 0);
      capacity_ = std::exchange(other.capacity_, Inline);
    }
  }

  T* items_ = inline_items();
  size_t size_ = 0;
  size_t capacity_ = Inline;
  alignas(T) std::byte inline_bytes_[Inline * sizeof(T)];
};

}  // namespace lazulite
