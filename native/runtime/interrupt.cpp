#include "runtime/interrupt.h"

#include <time.h>

#include "graph/lock.h"

namespace lazulite {
namespace {

// The coarse clock takes a quarter of the time to read.
int64_t milliseconds_now() {
  timespec now;
#ifdef CLOCK_MONOTONIC_COARSE
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

}  // namespace

void stop_if_interrupted() {
  InterruptWatch* watch = InterruptWatch::current();
  if (watch && watch->should_stop()) throw Interrupted();
}

InterruptWatch::InterruptWatch(std::span<const Call> calls)
    : calls_(calls), outer_(std::exchange(current(), this)) {}

InterruptWatch::~InterruptWatch() { current() = outer_; }

InterruptWatch*& InterruptWatch::current() {
  thread_local InterruptWatch* watch = nullptr;
  return watch;
}

bool InterruptWatch::should_stop() {
  if (stopping_.load(std::memory_order_relaxed)) return true;
  if (std::this_thread::get_id() != launcher_) return false;
  const int64_t now = milliseconds_now();
  if (now < next_look_) return false;
  // Most kernels are over before their second look, and so never wait for the embedder's lock.
  const bool is_first = std::exchange(next_look_, now + kInterruptPeriod.count()) == 0;
  if (is_first || has_donation() || !embedder().is_interrupt_pending()) return false;
  stopping_.store(true, std::memory_order_relaxed);
  return true;
}

// A kernel that writes over its input cannot start again.
bool InterruptWatch::has_donation() const {
  for (const Call& call : calls_) {
    for (const Tensor* output : call.outputs) {
      if (std::ranges::count(call.inputs, output->storage, &Tensor::storage) > 0) return true;
    }
  }
  return false;
}

}  // namespace lazulite
