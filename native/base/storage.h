#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/ref.h"

namespace lazulite {

// A block of memory, shared by every tensor that views it and by every export of those.
struct Storage : Counted {
  std::byte* data = nullptr;
  size_t bytes = 0;

  // Set for memory that is not the allocator's: a mapped file, or another library's buffer.
  std::function<void()> give_back;

  // The allocator's bookkeeping.
  int size_class = 0;
  Storage* next_cached = nullptr;

  // Whether the one holder may overwrite it. An export holds a reference, and so pins it.
  bool is_exclusive() const { return !give_back && use_count() == 1; }

  static void destroy(Storage* storage);
};

// Memory aligned to 64 bytes, from the cache where possible. Throws OutOfMemory.
Ref<Storage> allocate(size_t bytes);

// Memory of another owner, who gets it back when the last reference goes.
Ref<Storage> borrow(void* data, size_t bytes, std::function<void()> give_back);

// A whole file, mapped copy-on-write.
Ref<Storage> map_file(int descriptor);

struct MemoryCounters {
  size_t active;
  size_t peak;
  size_t cached;
  size_t limit;
};
MemoryCounters memory_counters();
void reset_peak_memory();
void clear_cache();
// Both return the former limit. Past the memory limit nothing is cached, but nothing is refused.
size_t set_memory_limit(size_t bytes);
size_t set_cache_limit(size_t bytes);

// Counts what an update copied because its target could not be donated.
void count_copied_bytes(size_t bytes);
size_t copied_bytes();

// A kernel's uninitialised working memory.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : storage_(allocate(count * sizeof(T))) {}
  T* data() const { return reinterpret_cast<T*>(storage_->data); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  Ref<Storage> storage_;
};

}  // namespace lazulite
