#pragma once

#include <span>

#include "cpu/instruction_set.h"
#include "runtime/backend.h"

namespace lazulite::cpu {

// With 8, products with 4-bit weights round their activations to 8 bits instead of 16. Returns the
// former setting.
int set_quantized_activation_bits(int bits);

// c = x w^T, for an `x` that is given apart.
struct QuantizedProduct {
  Matrix c;
  Quantized w;
};

// On the pool, with the activations rounded to integers. At most Backend::kMostTogether.
void multiply_transposed(std::span<const QuantizedProduct> products, const Matrix& x);

// Runs the calls of `Backend::run_together` as one, or does nothing and returns false.
bool try_products_together(std::span<const Call> calls);

}  // namespace lazulite::cpu
