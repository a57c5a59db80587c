#include "runtime/read_ahead.h"

#include <algorithm>
#include <cstddef>
#include <memory>

namespace lazulite {
namespace {

class ReadLog {
 public:
  void add(const void* data, int64_t bytes);
  bool prefetch_more();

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

void ReadLog::add(const void* data, int64_t bytes) {
  const uint64_t hash = (reinterpret_cast<uintptr_t>(data) * 0x9e3779b97f4a7c15 >> 32) % kLogLength;
  uint64_t& last_place = last_place_by_hash_[hash];
  if (logged(expected_).data == data && fetching_ > expected_) {
    bytes_ahead_ -= logged(expected_++).bytes;
  } else {
    const uint64_t place = logged(expected_).data == data ? expected_ : last_place;
    expected_ = fetching_ = logged(place).data == data ? place + 1 : end_ + 1;
    offset_ = bytes_ahead_ = 0;
  }
  last_place = end_;
  log_[end_++ % kLogLength] = {static_cast<const std::byte*>(data), bytes};
}

bool ReadLog::prefetch_more() {
  // Half of a small second-level cache, in steps that do not delay a new task.
  constexpr int64_t kMostAhead = 256 << 10, kStep = 1024;
  if (fetching_ >= end_ || bytes_ahead_ >= kMostAhead) return false;
  const Span& span = logged(fetching_);
  const int64_t count = std::min(kStep, span.bytes - offset_);
  for (int64_t at = 0; at < count; at += 64) __builtin_prefetch(span.data + offset_ + at, 0, 2);
  bytes_ahead_ += count;
  offset_ += count;
  if (offset_ == span.bytes) {
    ++fetching_;
    offset_ = 0;
  }
  return true;
}

thread_local std::unique_ptr<ReadLog> own_log;

}  // namespace

void note_read(const void* data, int64_t bytes) {
  if (!own_log) own_log = std::make_unique<ReadLog>();
  own_log->add(data, bytes);
}

bool read_ahead() { return own_log && own_log->prefetch_more(); }

}  // namespace lazulite
