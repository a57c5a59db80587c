#include "graph/lock.h"

#include <mutex>

namespace lazulite {
namespace {

// On the heap, so that a forked child can abandon one that other threads were waiting for.
std::mutex* mutex = new std::mutex;
thread_local int depth = 0;

}  // namespace

Embedder& embedder() {
  static Embedder hooks;
  return hooks;
}

void GraphLock::acquire() {
  if (depth == 0 && !mutex->try_lock()) embedder().without_lock([] { mutex->lock(); });
  ++depth;
}

void GraphLock::release() {
  if (--depth == 0) mutex->unlock();
}

void GraphLock::release_in_child() {
  mutex = new std::mutex;
  if (--depth > 0) mutex->lock();
}

}  // namespace lazulite
