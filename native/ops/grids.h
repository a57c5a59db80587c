#pragma once

#include "graph/array.h"
#include "graph/attributes.h"

// The search for scales and the rounding with feedback, from which conversion makes every format.
namespace lazulite {

namespace args {

// A weight is level * step * unit + bias_step * bias_unit. A group of weights shares the steps,
// which are integers, and a block of groups shares the units, which are numbers of `precision`.
struct Grid {
  int64_t group, block;
  // The levels are these integers and those between, or IQ4's. A code counts from the lowest.
  int64_t lowest, highest;
  bool is_uneven;
  // If a block is one group, its steps are 1 and its bias has either sign. Otherwise no bias is
  // positive.
  int64_t lowest_step, highest_step;
  bool has_bias;
  Dtype precision;
  LAZULITE_FIELDS(group, block, lowest, highest, is_uneven, lowest_step, highest_step, has_bias,
                  precision)
};

}  // namespace args

namespace ops {

// Call it once, before the others.
void define_grid_primitives();

// The codes, steps, bias steps, units and bias units with the least weighted squared error in the
// matrix `weights`. An error counts by its column's `importance`, and by 1 plus the scalar
// `emphasis` times the weight's size, in units of its block's root mean square.
Arrays fit_grids(const Array& weights, const Array& importance, const Array& emphasis,
                 const args::Grid& grid);

// The codes and the errors of `weights`, which like the next three has a row for each column of a
// matrix. Row i is rounded from its `targets` plus `shares[i, j]` of the error of each row j < i.
Arrays round_columns(const Array& weights, const Array& targets, const Array& scales,
                     const Array& biases, const Array& shares, const args::Grid& grid);

}  // namespace ops
}  // namespace lazulite
