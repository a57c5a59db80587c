#pragma once

#include "cpu/kernels.h"

// An encoder's attention: short float32 sequences, each of whose positions sees all the others.
namespace lazulite::cpu::attending {

bool is_short_self_attention(const Call& call);
void short_self_attention(const Call& call);

}  // namespace lazulite::cpu::attending
