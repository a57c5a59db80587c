#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <span>
#include <thread>

#include "runtime/backend.h"

// Ctrl-C inside a kernel. The kernel is given up, the embedder's handler runs once no kernel does,
// and if that lets the evaluation go on, the kernel starts again.
namespace lazulite {

// It never leaves the evaluator.
class Interrupted : public std::exception {};

// Throws `Interrupted` if the kernel that this thread works for should stop and can. The pool calls
// it between pieces, and a kernel whose pieces may take long calls it inside them.
void stop_if_interrupted();

// For a loop whose turns are too short for that call.
class InterruptPacer {
 public:
  // `work` counts elements of a cheap op.
  void advance(int64_t work) {
    if ((work_ += work) < kWorkBetweenLooks) return;
    work_ = 0;
    stop_if_interrupted();
  }

 private:
  static constexpr int64_t kWorkBetweenLooks = 1 << 18;
  int64_t work_ = 0;
};

// Watches over one launch, on the thread that makes it.
class InterruptWatch {
 public:
  explicit InterruptWatch(std::span<const Call> calls);
  ~InterruptWatch();

  // That of the kernel which this thread works for, if any.
  static InterruptWatch*& current();

  // Only the launching thread asks the embedder, and only now and then; the others learn from it.
  bool should_stop();

 private:
  bool has_donation() const;

  const std::span<const Call> calls_;
  const std::thread::id launcher_ = std::this_thread::get_id();
  InterruptWatch* const outer_;
  int64_t next_look_ = 0;
  std::atomic<bool> stopping_{false};
};

}  // namespace lazulite
