#pragma once

#include "cpu/instruction_set.h"

namespace lazulite::cpu {

// With 8, products with 4-bit weights round their activations to 8 bits instead of
// 16. Returns the former setting.
int set_quantized_activation_bits(int bits);

// c = x w^T on the pool, with the activations rounded to integers.
void multiply_transposed(const Matrix& c, const Matrix& x, const Quantized& w);

}  // namespace lazulite::cpu
