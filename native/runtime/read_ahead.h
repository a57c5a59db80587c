#pragma once

#include <cstdint>

// Keeps memory busy while a thread has nothing to do. A model reads its weights in the same order
// at every step, so each thread logs what it streams, and when idle prefetches what came next the
// time before. A wrong guess wastes only that idle time: prefetching even freed memory is harmless.
namespace lazulite {

void note_read(const void* data, int64_t bytes);
// Prefetches a little. False once there is no guess, or the cache would hold no more.
bool read_ahead();

}  // namespace lazulite
