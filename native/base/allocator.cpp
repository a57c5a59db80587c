#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>

#include "base/errors.h"
#include "base/sanitizers.h"
#include "base/slabs.h"
#include "base/storage.h"
#include "base/system_limits.h"

namespace lazulite {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kLargestRequest = size_t{1} << 60;
constexpr size_t kOwnPagesFrom = 128 << 10;
constexpr size_t kHugePagesFrom = 2 << 20;

// Blocks come in four sizes an octave, so that a growing array soon finds a cached one.
constexpr size_t capacity_of(int size_class) {
  return size_t(4 + size_class % 4) << (size_class / 4 + 4);
}

constexpr int size_class_of(size_t bytes) {
  if (bytes <= capacity_of(0)) return 0;
  const int shift = std::bit_width(bytes - 1) - 3;
  return 4 * (shift - 4) + static_cast<int>((bytes - 1) >> shift) - 3;
}

std::byte* take_from_system(size_t capacity) {
  void* memory = nullptr;
  if (capacity < kOwnPagesFrom) {
    if (posix_memalign(&memory, kAlignment, capacity) != 0) return nullptr;
  } else {
    memory = mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
    if (capacity >= kHugePagesFrom) madvise(memory, capacity, MADV_HUGEPAGE);
#endif
  }
  return static_cast<std::byte*>(memory);
}

bool is_on_heap(const Storage& storage) {
  return !storage.slab && capacity_of(storage.size_class) < kOwnPagesFrom;
}

class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

class Allocator {
 public:
  // It is never destroyed, since arrays may outlive static destructors.
  static Allocator& instance() {
    static Allocator* allocator = new Allocator;
    return *allocator;
  }

  Storage* allocate(size_t bytes) {
    const int size_class = size_class_of(bytes);
    std::lock_guard guard(lock_);
    Storage* storage = shelves_[size_class].first ? unshelve(size_class) : make_block(size_class);
    if (!storage) return nullptr;
    shelves_[size_class].last_use = ++clock_;
    storage->bytes = bytes;
    forbid_access(storage->data, capacity_of(size_class));
    allow_access(storage->data, bytes);
    counters_.active += bytes;
    counters_.peak = std::max(counters_.peak, counters_.active);
    most_ever_active_ = std::max(most_ever_active_, counters_.active);
    return storage;
  }

  void recycle(Storage* storage) {
    std::lock_guard guard(lock_);
    forbid_access(storage->data, storage->bytes);
    counters_.active -= storage->bytes;
    if (uses_slabs_ && is_on_heap(*storage)) return return_to_system(storage);
    counters_.cached += capacity_of(storage->size_class);
    storage->next_cached = std::exchange(shelves_[storage->size_class].first, storage);
    enforce_limits();
  }

  MemoryCounters counters() {
    std::lock_guard guard(lock_);
    return counters_;
  }

  void reset_peak() {
    std::lock_guard guard(lock_);
    counters_.peak = 0;
  }

  void clear_cache() {
    std::lock_guard guard(lock_);
    shrink_cache_to(0);
    most_ever_active_ = counters_.active;
  }

  void use_slabs() {
    std::lock_guard guard(lock_);
    if (!std::exchange(uses_slabs_, true)) shrink_cache_to(0);
  }

  size_t set_memory_limit(size_t bytes) { return set_limit(counters_.limit, bytes); }
  size_t set_cache_limit(size_t bytes) { return set_limit(cache_limit_, bytes); }

 private:
  struct Shelf {
    Storage* first = nullptr;
    uint64_t last_use = 0;
  };

  Allocator() {
    counters_.limit = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    cache_limit_ = counters_.limit / 4;
    const auto unlock = [] { instance().lock_.unlock(); };
    pthread_atfork([] { instance().lock_.lock(); }, unlock, unlock);
  }

  size_t set_limit(size_t& limit, size_t bytes) {
    std::lock_guard guard(lock_);
    const size_t former = std::exchange(limit, bytes);
    enforce_limits();
    return former;
  }

  size_t room_below(size_t total) const { return total - std::min(total, counters_.active); }

  void enforce_limits() { shrink_cache_to(std::min(cache_limit_, room_below(counters_.limit))); }

  Storage* unshelve(int size_class) {
    Storage*& first = shelves_[size_class].first;
    counters_.cached -= capacity_of(size_class);
    return std::exchange(first, first->next_cached);
  }

  Storage* make_block(int size_class) {
    const size_t capacity = capacity_of(size_class);
    // Blocks of sizes that are out of use must not pile up beyond what the program has needed.
    constexpr size_t kSlack = 32 << 20;
    const size_t footprint =
        std::min(most_ever_active_ + most_ever_active_ / 4 + kSlack, usable_memory());
    shrink_cache_to(room_below(footprint - std::min(footprint, capacity)));

    auto storage = std::make_unique<Storage>();
    storage->size_class = size_class;
    if (!give_memory(*storage)) {
      shrink_cache_to(0);
      if (!give_memory(*storage)) return nullptr;
    }
    return storage.release();
  }

  bool give_memory(Storage& storage) {
    const size_t capacity = capacity_of(storage.size_class);
    if (uses_slabs_ && capacity < kOwnPagesFrom) return slabs_.take(storage, capacity);
    storage.data = take_from_system(capacity);
    return storage.data != nullptr;
  }

  void return_to_system(Storage* storage) {
    delete storage->gpu.load();
    allow_access(storage->data, capacity_of(storage->size_class));
    if (storage->slab) {
      slabs_.give_back(*storage);
    } else if (is_on_heap(*storage)) {
      std::free(storage->data);
    } else {
      munmap(storage->data, capacity_of(storage->size_class));
    }
    delete storage;
  }

  void shrink_cache_to(size_t bytes) {
    while (counters_.cached > bytes) {
      const auto staleness = [](const Shelf& shelf) {
        return shelf.first ? shelf.last_use : ~0ull;
      };
      const int stalest = std::ranges::min_element(shelves_, {}, staleness) - shelves_;
      while (counters_.cached > bytes && shelves_[stalest].first) {
        return_to_system(unshelve(stalest));
      }
    }
  }

  SpinLock lock_;
  Shelf shelves_[size_class_of(kLargestRequest) + 1];
  MemoryCounters counters_{};
  size_t cache_limit_;
  size_t most_ever_active_ = 0;
  uint64_t clock_ = 0;
  Slabs slabs_;
#ifdef __APPLE__
  bool uses_slabs_ = true;
#else
  bool uses_slabs_ = false;
#endif
};

std::atomic<size_t> copied{0};

}  // namespace

void Storage::destroy(Storage* storage) {
  GpuUse* const gpu = storage->gpu.load(std::memory_order_relaxed);
  if (gpu) gpu->failure = nullptr;
  storage->reads.reset();
  storage->has_raw_bools.store(false, std::memory_order_relaxed);
  storage->is_constant.store(false, std::memory_order_relaxed);
  if (!storage->give_back) return Allocator::instance().recycle(storage);
  delete gpu;
  storage->give_back();
  delete storage;
}

Ref<Storage> allocate(size_t bytes) {
  if (bytes >= kHugePagesFrom) require_memory("allocate", bytes);
  Storage* storage = Allocator::instance().allocate(bytes);
  if (!storage) fail<OutOfMemory>("allocate", "Cannot allocate ", bytes, " bytes.");
  return Ref(storage);
}

void allocate_for_gpu() { Allocator::instance().use_slabs(); }

Storage* pages_around(Storage& storage) {
  if (storage.slab) return storage.slab->pages.get();
  if (!storage.give_back) return is_on_heap(storage) ? nullptr : &storage;
  return reinterpret_cast<uintptr_t>(storage.data) % getpagesize() == 0 ? &storage : nullptr;
}

size_t capacity_of(const Storage& storage) {
  return storage.give_back ? storage.bytes : capacity_of(storage.size_class);
}

Ref<Storage> borrow(void* data, size_t bytes, std::function<void()> give_back) {
  Ref storage(new Storage);
  storage->data = static_cast<std::byte*>(data);
  storage->bytes = bytes;
  storage->give_back = std::move(give_back);
  return storage;
}

MemoryCounters memory_counters() { return Allocator::instance().counters(); }
void reset_peak_memory() { Allocator::instance().reset_peak(); }
void clear_cache() { Allocator::instance().clear_cache(); }
size_t set_memory_limit(size_t bytes) { return Allocator::instance().set_memory_limit(bytes); }
size_t set_cache_limit(size_t bytes) { return Allocator::instance().set_cache_limit(bytes); }

void count_copied_bytes(size_t bytes) { copied += bytes; }
size_t copied_bytes() { return copied; }

}  // namespace lazulite
