#include "runtime/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/errors.h"
#include "runtime/interrupt.h"
#include "runtime/read_ahead.h"
#include "runtime/usable_cores.h"

namespace lazulite {
namespace {

constexpr int kMaxThreads = 1024;
// Long enough to bridge the gaps between one model's kernels, short enough to idle at no cost.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Spins politely: a thread that shares its core with the one it waits for must let that one run.
template <typename Condition>
bool spin_briefly(Condition is_met) {
  while (!is_met() && read_ahead()) {
  }
  for (int spin = 0; spin < 256; ++spin) {
    if (is_met()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

// The caller works too, and waits only for tasks that a worker has claimed, so a worker that the
// system has set aside delays nothing that it has not begun.
class Pool {
 public:
  explicit Pool(int worker_count) {
    // Signals are for the program's own threads, and a new thread inherits this mask.
    sigset_t all, former;
    sigfillset(&all);
    sigdelset(&all, SIGBUS);  // Blocked, it would end the process; see base/bus_errors.h.
    pthread_sigmask(SIG_SETMASK, &all, &former);
    try {
      for (int i = 0; i < worker_count; ++i) workers_.emplace_back([this] { serve(); });
    } catch (const std::exception&) {
      // The work gets done with the threads that the system would give.
    }
    pthread_sigmask(SIG_SETMASK, &former, nullptr);
  }

  ~Pool() {
    stopping_ = true;
    wake_sleepers();
    for (std::thread& worker : workers_) worker.join();
  }

  void run(int64_t count, void (*run_task)(const void*, int64_t), const void* body) {
    InterruptWatch* const watch = InterruptWatch::current();
    job_ = {run_task, body, count, watch};
    failed_.store(false, std::memory_order_relaxed);
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_ = count;
    if (sleepers_ > 0) wake_sleepers();
    work();
    while (!spin_briefly([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
      if (watch && watch->should_stop()) fail_job(std::make_exception_ptr(Interrupted()));
    }
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  struct Job {
    void (*run_task)(const void*, int64_t);
    const void* body;
    int64_t count;
    InterruptWatch* watch;
  };

  bool is_needed() const { return unclaimed_ > 0 || stopping_; }

  void wake_sleepers() {
    {
      std::lock_guard guard(mutex_);
    }
    wake_.notify_all();
  }

  void fail_job(std::exception_ptr error) {
    std::lock_guard guard(mutex_);
    if (!error_) error_ = std::move(error);
    failed_.store(true, std::memory_order_relaxed);
  }

  void run_claimed(int64_t index) {
    if (failed_.load(std::memory_order_relaxed)) return;
    InterruptWatch::current() = job_.watch;
    try {
      stop_if_interrupted();
      job_.run_task(job_.body, index);
    } catch (...) {
      fail_job(std::current_exception());
    }
  }

  // The job is read only after a claim, since it cannot be replaced until that task is finished.
  void work() {
    int64_t left = unclaimed_.load(std::memory_order_relaxed);
    while (left > 0) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
      run_claimed(job_.count - left);
      unfinished_.fetch_sub(1, std::memory_order_release);
      left = unclaimed_.load(std::memory_order_relaxed);
    }
  }

  void serve() {
    while (!stopping_) {
      work();
      const auto give_up = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin_briefly([this] { return is_needed(); })) {
        if (std::chrono::steady_clock::now() < give_up) continue;
        std::unique_lock guard(mutex_);
        ++sleepers_;
        if (!is_needed()) wake_.wait(guard);
        --sleepers_;
        break;
      }
    }
  }

  alignas(64) std::atomic<int64_t> unclaimed_{0};
  Job job_{};
  std::atomic<bool> failed_{false};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr error_;
  std::vector<std::thread> workers_;
};

std::atomic<int> chosen_count{0};
std::atomic<bool> pool_is_busy{false};
// Made on first use and never destroyed at exit. A forked child has no workers and abandons it.
Pool* pool = nullptr;

void forget_pool() {
  pool = nullptr;
  pool_is_busy = false;
}

}  // namespace

int thread_count() {
  static const int usable = usable_cores();
  const int chosen = chosen_count.load(std::memory_order_relaxed);
  return chosen > 0 ? chosen : usable;
}

void set_thread_count(int count) {
  if (count < 1 || count > kMaxThreads) {
    fail("set_num_threads", "The count must be from 1 to ", kMaxThreads, ", not ", count, ".");
  }
  if (count != thread_count()) delete std::exchange(pool, nullptr);
  chosen_count = count;
}

void detail::run_on_pool(int64_t count, void (*run)(const void*, int64_t), const void* body) {
  if (thread_count() == 1 || pool_is_busy.load(std::memory_order_relaxed) ||
      pool_is_busy.exchange(true, std::memory_order_acquire)) {
    for (int64_t i = 0; i < count; ++i) {
      stop_if_interrupted();
      run(body, i);
    }
    return;
  }
  struct Release {
    ~Release() { pool_is_busy.store(false, std::memory_order_release); }
  } release;
  if (!pool) {
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, forget_pool);
    pool = new Pool(thread_count() - 1);
  }
  pool->run(count, run, body);
}

}  // namespace lazulite
