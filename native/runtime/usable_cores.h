#pragma once

namespace lazulite {

// How many threads of this process can compute at once without sharing a core.
int usable_cores();

}  // namespace lazulite
