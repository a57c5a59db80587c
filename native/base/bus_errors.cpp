#include "base/bus_errors.h"

#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

namespace lazulite {

// Entries are reused and never freed, so that the handler can walk them without a lock.
struct GuardedPages {
  std::atomic<bool> is_taken{true};
  // `end` is set last and cleared first.
  std::atomic<uintptr_t> start{0}, end{0};
  std::atomic<bool> is_lost{false};
  GuardedPages* next = nullptr;
};

namespace {

std::atomic<GuardedPages*> entries{nullptr};
struct sigaction former_action;

bool replace_with_zeros(uintptr_t address) {
  for (GuardedPages* pages = entries; pages; pages = pages->next) {
    const uintptr_t end = pages->end, start = pages->start;
    if (address < start || address >= end) continue;
    pages->is_lost = true;
    return mmap(reinterpret_cast<void*>(start), end - start, PROT_READ | PROT_WRITE,
                MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* details, void*) {
  const int former_errno = errno;
  if (!replace_with_zeros(reinterpret_cast<uintptr_t>(details->si_addr))) {
    // It is someone else's. Should the former handler pass it back, the default takes it.
    sigaction(signal, &former_action, nullptr);
    former_action = {};
    raise(signal);
  }
  errno = former_errno;
}

// For each range anew, since another library may have taken the signal over in the meantime.
void install_handler() {
  struct sigaction ours = {}, former;
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &ours, &former);
  if (former.sa_sigaction != on_bus_error) former_action = former;
}

GuardedPages* take_entry() {
  for (GuardedPages* pages = entries; pages; pages = pages->next) {
    if (!pages->is_taken.exchange(true)) return pages;
  }
  auto* pages = new GuardedPages;
  while (!entries.compare_exchange_weak(pages->next, pages)) {
  }
  return pages;
}

}  // namespace

GuardedPages* guard_pages(std::byte* start, size_t bytes) {
  install_handler();
  GuardedPages* pages = take_entry();
  pages->is_lost = false;
  pages->start = reinterpret_cast<uintptr_t>(start);
  pages->end = pages->start + bytes;
  return pages;
}

bool has_lost_pages(const GuardedPages& pages) { return pages.is_lost; }

void end_guard(GuardedPages& pages) {
  pages.end = 0;
  pages.is_taken = false;
}

}  // namespace lazulite
