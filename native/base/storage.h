#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>

#include "base/mapped_file.h"
#include "base/ref.h"

namespace lazulite {

// What a GPU, which runs behind the CPU, keeps on a block of memory that it has been given.
struct GpuUse {
  virtual ~GpuUse() = default;
  // Waits until the CPU may read the block, or also write it. Throws `failure`, if there is one.
  virtual void wait(bool to_write) = 0;

  // Why the work that was to fill the block did not.
  std::exception_ptr failure;
};

struct Slab;

// A block of memory, shared by every tensor that views it and by every export of those.
struct Storage : Counted {
  std::byte* data = nullptr;
  size_t bytes = 0;

  // Set for memory that is not the allocator's: a mapped file, or another library's buffer.
  std::function<void()> give_back;

  // The allocator's bookkeeping.
  int size_class = 0;
  Storage* next_cached = nullptr;
  Slab* slab = nullptr;

  // Owned, and kept while the block is cached.
  std::atomic<GpuUse*> gpu{nullptr};
  // How many of the references only keep it alive for work that the GPU has not finished.
  std::atomic<uint32_t> gpu_holds{0};

  // A bool in it may be any byte; see runtime/raw_bools.h.
  std::atomic<bool> has_raw_bools{false};
  // A plan returns it from every call, so an export must not write to it.
  std::atomic<bool> is_constant{false};
  // The file whose pages it is, or those from which it was computed; see runtime/file_watch.h.
  Ref<const MappedFile> file;
  Ref<FileReads> reads;

  // Whether the one holder may overwrite it. An export holds a reference, and so pins it.
  bool is_exclusive() const {
    // A hold ends before its reference does, so reading in this order errs on the safe side.
    const uint32_t references = use_count();
    return !give_back && references == 1 + gpu_holds.load(std::memory_order_acquire);
  }

  void wait_for_gpu(bool to_write = false) const {
    if (GpuUse* use = gpu.load(std::memory_order_acquire)) use->wait(to_write);
  }

  static void destroy(Storage* storage);
};

// Memory aligned to 64 bytes, from the cache where possible. Throws OutOfMemory.
Ref<Storage> allocate(size_t bytes);

// A GPU takes whole pages of mapped memory. From now on, small blocks are cut from such pages.
void allocate_for_gpu();
// The pages in which a block lies: itself or its slab. Null if it is not known to have any.
Storage* pages_around(Storage& storage);
// The bytes that it has room for, which stay the same when it is reused.
size_t capacity_of(const Storage& storage);

// Memory of another owner, who gets it back when the last reference goes.
Ref<Storage> borrow(void* data, size_t bytes, std::function<void()> give_back);

// A whole file, which errors call by `name`.
Ref<Storage> map_file(int descriptor, std::string name);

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
