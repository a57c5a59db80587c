#pragma once

#include "cpu/instruction_set.h"
#include "ops/grids.h"

namespace lazulite::cpu {

inline constexpr int64_t kLargestGridBlock = 256, kSmallestGridGroup = 16;

// Some rows of the arguments and the results of `ops::fit_grids`. All are row-major.
struct GridSearch {
  int64_t rows, columns;
  const float *weights, *importance;
  float emphasis;
  uint8_t* codes;
  float *steps, *bias_steps, *units, *bias_units;
};

// The same for `ops::round_columns`. A column has `rows` elements, and the next is `stride` away.
struct ColumnRounding {
  int64_t rows, columns, stride;
  const float *weights, *targets, *scales, *biases, *shares;
  uint8_t* codes;
  float* errors;
};

struct GridLoops {
  void (*search)(const args::Grid& grid, const GridSearch& search);
  void (*round)(const args::Grid& grid, const ColumnRounding& rounding);
};

}  // namespace lazulite::cpu
