#include "threads.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "base/half.h"

// A threadgroup's threads are fibers, which switch only where they wait for each other.
namespace emulator {
namespace {

constexpr size_t kSimdWidth = 32;
constexpr size_t kThreadgroupMemory = 32 << 10;
constexpr size_t kStackBytes = 128 << 10;

enum class State { Runnable, Shuffle, Sum, Largest, Product, Barrier, Done };

// swapcontext would make a system call for each switch, so it only starts a fiber.
using Context = void* [5];

// Other fibers run inside these, so their callers must not assume which registers they leave alone.
[[gnu::noipa, noreturn]] void resume(Context context) { __builtin_longjmp(context, 1); }
[[gnu::noipa]] void switch_context(Context from, Context to) {
  if (__builtin_setjmp(from) == 0) resume(to);
}

struct Fiber {
  Context context;
  bool has_stack = false;
  State state;
  int site;
  ThreadAttributes place;
  // What it brings to a SIMD operation, and takes from it.
  unsigned word, source_lane;
  float real;
  float* sums;
  const float *a, *b;
};

Fiber fibers[kMostThreads];
Fiber* current;
Context scheduler;
const Launch* running;
std::string fault;
std::vector<void*> shared_variables;
size_t shared_bytes;

void wait_in(State state, int site) {
  current->state = state;
  current->site = site;
  switch_context(current->context, scheduler);
}

// The fiber is never resumed: the next launch starts it afresh.
void stop_kernel(std::string reason) {
  fault = std::move(reason);
  wait_in(State::Done, 0);
}

void serve() {
  while (true) {
    running->entry(current->place);
    wait_in(State::Done, 0);
  }
}

[[gnu::noipa]] void start(Fiber& fiber) {
  static auto* const stacks =
      static_cast<char*>(mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  static ucontext_t fresh;
  const size_t index = &fiber - fibers;
  getcontext(&fresh);
  // Staggered, so that the tops of the stacks do not share a set of the cache.
  fresh.uc_stack = {stacks + index * kStackBytes, 0, kStackBytes - index % 64 * 576};
  makecontext(&fresh, serve, 0);
  fiber.has_stack = true;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&fresh);
}

void run(Fiber& fiber) {
  current = &fiber;
  if (fiber.has_stack) return switch_context(scheduler, fiber.context);
  start(fiber);
}

void multiply(std::span<Fiber> lanes) {
  float a[64], b[64];
  for (size_t i = 0; i < 64; ++i) {
    a[i] = lanes[i / 2].a[i % 2];
    b[i] = lanes[i / 2].b[i % 2];
  }
  for (size_t i = 0; i < 64; ++i) {
    float& sum = lanes[i / 2].sums[i % 2];
    for (size_t k = 0; k < 8; ++k) sum = std::fma(a[i / 8 * 8 + k], b[k * 8 + i % 8], sum);
  }
}

// Lanes that have ended, or that a small threadgroup lacks, take no part.
void combine(std::span<Fiber> lanes, State operation) {
  const auto is_active = [&](size_t lane) {
    return lane < lanes.size() && lanes[lane].state == operation;
  };
  if (operation == State::Shuffle) {
    unsigned words[kSimdWidth];
    for (size_t i = 0; i < lanes.size(); ++i) {
      words[i] = is_active(lanes[i].source_lane) ? lanes[lanes[i].source_lane].word : ~0u;
    }
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i].word = words[i];
    return;
  }
  const bool adds = operation == State::Sum;
  float values[kSimdWidth];
  for (size_t i = 0; i < kSimdWidth; ++i) {
    values[i] = is_active(i) ? lanes[i].real : adds ? -0.0f : -INFINITY;
  }
  for (size_t half = kSimdWidth / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) {
      values[i] = adds ? values[i] + values[i + half] : std::fmax(values[i], values[i + half]);
    }
  }
  for (Fiber& lane : lanes) lane.real = values[0];
}

// Runs a SIMD group until all of its lanes have ended or wait at a barrier.
void advance(std::span<Fiber> lanes, bool is_reversed) {
  while (true) {
    const Fiber* first = nullptr;
    size_t waiting = 0;
    for (size_t i = 0; i < lanes.size(); ++i) {
      Fiber& lane = lanes[is_reversed ? lanes.size() - 1 - i : i];
      if (lane.state == State::Runnable) run(lane);
      if (!fault.empty()) return;
      if (lane.state == State::Done) continue;
      if (!first) first = &lane;
      ++waiting;
      if (lane.state != first->state || lane.site != first->site) {
        fault = "the lanes of a SIMD group diverge, to lines " + std::to_string(first->site) +
                " and " + std::to_string(lane.site);
        return;
      }
    }
    if (!first || first->state == State::Barrier) return;
    if (first->state != State::Product) {
      combine(lanes, first->state);
    } else if (waiting == kSimdWidth) {
      multiply(lanes);
    } else {
      fault = "a matrix product needs a whole SIMD group";
      return;
    }
    for (Fiber& lane : lanes) {
      if (lane.state != State::Done) lane.state = State::Runnable;
    }
  }
}

std::span<Fiber> form_team(const Launch& launch, const unsigned* counts, size_t group_number) {
  ThreadAttributes place{};
  unsigned size = 1;
  for (size_t axis = 0; axis < 3; ++axis) {
    const size_t position = group_number % counts[axis];
    group_number /= counts[axis];
    place.threadgroup_position_in_grid[axis] = position;
    place.threadgroups_per_grid[axis] = counts[axis];
    place.threads_per_grid[axis] = launch.threads[axis];
    size *= place.threads_per_threadgroup[axis] =
        std::min(launch.group[axis], launch.threads[axis] - position * launch.group[axis]);
  }
  place.threads_per_simdgroup[0] = kSimdWidth;
  place.simdgroups_per_threadgroup[0] = (size + kSimdWidth - 1) / kSimdWidth;
  for (unsigned member = 0; member < size; ++member) {
    for (unsigned axis = 0, rest = member; axis < 3;
         rest /= place.threads_per_threadgroup[axis++]) {
      place.thread_position_in_threadgroup[axis] = rest % place.threads_per_threadgroup[axis];
      place.thread_position_in_grid[axis] =
          place.threadgroup_position_in_grid[axis] * launch.group[axis] +
          place.thread_position_in_threadgroup[axis];
    }
    place.thread_index_in_threadgroup[0] = member;
    place.thread_index_in_simdgroup[0] = member % kSimdWidth;
    place.simdgroup_index_in_threadgroup[0] = member / kSimdWidth;
    fibers[member].place = place;
  }
  return {fibers, size};
}

void run_team(std::span<Fiber> team, bool is_reversed) {
  shared_variables.clear();
  shared_bytes = 0;
  const size_t simd_groups = (team.size() + kSimdWidth - 1) / kSimdWidth;
  while (true) {
    for (Fiber& fiber : team) fiber.state = State::Runnable;
    for (size_t i = 0; i < simd_groups && fault.empty(); ++i) {
      const size_t first = (is_reversed ? simd_groups - 1 - i : i) * kSimdWidth;
      advance(team.subspan(first, std::min(kSimdWidth, team.size() - first)), is_reversed);
    }
    const auto is_elsewhere = [&](const Fiber& fiber) {
      return fiber.state != team[0].state || fiber.site != team[0].site;
    };
    if (fault.empty() && std::ranges::any_of(team, is_elsewhere)) {
      fault = "only some of a threadgroup's threads reach a barrier";
    }
    if (!fault.empty() || team[0].state == State::Done) return;
  }
}

}  // namespace

std::string run_threads(const Launch& launch, bool is_reversed) {
  running = &launch;
  unsigned counts[3];
  size_t total = 1;
  for (size_t axis = 0; axis < 3; ++axis) {
    total *= counts[axis] = (launch.threads[axis] + launch.group[axis] - 1) / launch.group[axis];
  }
  for (size_t i = 0; i < total && fault.empty(); ++i) {
    run_team(form_team(launch, counts, is_reversed ? total - 1 - i : i), is_reversed);
  }
  if (!fault.empty()) {
    for (Fiber& fiber : fibers) fiber.has_stack = false;
  }
  return std::exchange(fault, {});
}

}  // namespace emulator

namespace target {

using namespace emulator;

void* argument(int slot, size_t alignment, size_t size, bool is_written) {
  const Binding& binding = running->bindings[slot];
  const auto refuse = [slot](const char* reason) {
    stop_kernel("buffer " + std::to_string(slot) + reason);
  };
  if (!binding.data) refuse(" is not bound");
  if (reinterpret_cast<size_t>(binding.data) % alignment != 0) refuse(" is misaligned");
  if (binding.is_inline && is_written) refuse(" is written, but was given as bytes");
  if (size > binding.bytes || (binding.is_inline && size != 0 && size != binding.bytes)) {
    refuse(" does not have the size of its parameter");
  }
  return binding.data;
}

// Threadgroup memory starts undefined, which here is NaN.
void share(void* variable, size_t bytes) {
  if (std::ranges::count(shared_variables, variable) > 0) return;
  shared_variables.push_back(variable);
  std::memset(variable, 0xff, bytes);
  shared_bytes += (bytes + 15) / 16 * 16;
  if (shared_bytes > kThreadgroupMemory) stop_kernel("it has over 32 KB of threadgroup memory");
}

unsigned short to_half(float x) { return lazulite::Float16(x).bits; }
unsigned short to_bfloat(float x) { return lazulite::BFloat16(x).bits; }
float from_half(unsigned short bits) { return float(std::bit_cast<lazulite::Float16>(bits)); }

unsigned lane() { return current->place.thread_index_in_simdgroup[0]; }
void barrier(int site) { wait_in(State::Barrier, site); }

unsigned shuffle(unsigned x, unsigned lane, int site) {
  current->word = x;
  current->source_lane = lane;
  wait_in(State::Shuffle, site);
  return current->word;
}

float sum(float x, int site) {
  current->real = x;
  wait_in(State::Sum, site);
  return current->real;
}

float largest(float x, int site) {
  current->real = x;
  wait_in(State::Largest, site);
  return current->real;
}

void add_product(float* sums, const float* a, const float* b, int site) {
  current->sums = sums;
  current->a = a;
  current->b = b;
  wait_in(State::Product, site);
}

}  // namespace target
