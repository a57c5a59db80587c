#pragma once

#include <cstddef>

// Reading a mapped page that its file no longer has raises SIGBUS, which ends the process. In a
// guarded range, such a page reads as zeros instead, and the loss is noted.
namespace lazulite {

struct GuardedPages;

GuardedPages* guard_pages(std::byte* start, size_t bytes);
bool has_lost_pages(const GuardedPages& pages);
// Call it before the range is unmapped.
void end_guard(GuardedPages& pages);

}  // namespace lazulite
