#pragma once

#include "cpu/instruction_set.h"

namespace lazulite::cpu {

// c = x w^T on the pool, with the codes packed into panels a block at a time.
void multiply_many_rows(const Matrix& c, const Matrix& x, const Quantized& w);

}  // namespace lazulite::cpu
