#pragma once

#include <span>

#include "cpu/quantized_loops.h"
#include "cpu/routes.h"
#include "runtime/backend.h"

namespace lazulite::cpu {

// c = x w^T, for an `x` that is given apart.
struct QuantizedProduct {
  Matrix c;
  Quantized w;
  int64_t activation_bits;
};

// On the pool, with the activations rounded to integers. At most Backend::kMostTogether.
void multiply_transposed(std::span<const QuantizedProduct> products, const Matrix& x);

// The same, where each `w` starts a stack. No group may be higher than Activations::kMostInTiles.
void multiply_gathered(std::span<const QuantizedProduct> products, const Matrix& x,
                       const Routes& routes);

// c = x w on the pool, with `w` expanded to float a piece at a time.
void multiply_expanding(const Matrix& c, const Matrix& x, const Quantized& w);

// Runs the calls of `Backend::run_together` as one, or does nothing and returns false.
bool try_products_together(std::span<const Call> calls);

}  // namespace lazulite::cpu
