#pragma once

#include "cpu/instruction_set.h"
#include "graph/arguments.h"
#include "runtime/backend.h"
#include "runtime/thread_pool.h"

namespace lazulite::cpu {

#define PRIMITIVE(id, name, arity, kind, family) void family(const Call& call);
#include "graph/primitives.def"
#undef PRIMITIVE

// The only path for elementwise ops: a lone op is a program of one instruction.
void interpret(const Program& program, const Call& call);

// Makes the output a row-major tensor with the first input's values: that input, if it can be
// donated. Nothing may fail after it.
Tensor& start_update(const Call& call);

}  // namespace lazulite::cpu
