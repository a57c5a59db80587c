#pragma once

#include <cstddef>
#include <cstdint>

namespace lazulite {

// Keeps memory busy while a thread has nothing to do. A model reads its weights in the same order
// at every step, so each thread logs what it streams, and when idle prefetches what came next the
// time before. A wrong guess wastes only that idle time: prefetching even freed memory is harmless.
class ReadAhead {
 public:
  static ReadAhead& of_this_thread();

  void note_read(const void* data, int64_t bytes);
  // Prefetches a little. False once there is no guess, or the cache would hold no more.
  bool advance();

 private:
  static constexpr uint64_t kLogLength = 8192;
  struct Span {
    const std::byte* data;
    int64_t bytes;
  };

  const Span& logged(uint64_t place) const { return log_[place % kLogLength]; }

  // Places count from the thread's first read.
  Span log_[kLogLength] = {};
  uint64_t last_place_by_hash_[kLogLength] = {};
  uint64_t end_ = 0;
  // The place whose span should be read again next, and how far prefetching has come from there.
  uint64_t expected_ = 0, fetching_ = 0;
  int64_t offset_ = 0, bytes_ahead_ = 0;
};

}  // namespace lazulite
