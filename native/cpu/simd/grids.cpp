#include <cmath>
#include <limits>

#include "cpu/grid_loops.h"
#include "cpu/simd/vector.h"
#include "quant/formats.h"

// Each lane works on a row of its own, so no step crosses lanes.
namespace lazulite::cpu::LAZULITE_ISA {
namespace {

using Reals = Vector<float>;
using Integers = Vector<int32_t>;
constexpr int kRows = kLanes<float>;
constexpr int kMostGroups = kLargestGridBlock / kSmallestGridGroup;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

Reals least(Reals a, Reals b) { return a < b ? a : b; }
Reals most(Reals a, Reals b) { return a > b ? a : b; }
Reals magnitude(Reals a) { return most(a, -a); }
Reals larger_in_size(Reals a, Reals b) { return magnitude(a) > magnitude(b) ? a : b; }
Reals quotient(Reals a, Reals b) { return magnitude(b) > 1e-30f ? a / b : Reals{}; }

// A NaN becomes `low`.
Reals nearest_between(Reals a, float low, float high) {
  constexpr float kNoFraction = 0x1.8p23f;
  return least(most(a, splat(low)), splat(high)) + kNoFraction - kNoFraction;
}

Reals rounded_to(Dtype precision, Reals a) {
  for (int lane = 0; lane < kRows; ++lane) {
    if (precision == Dtype::Float16) a[lane] = static_cast<float>(Float16(a[lane]));
    if (precision == Dtype::BFloat16) a[lane] = static_cast<float>(BFloat16(a[lane]));
  }
  return a;
}

struct EvenLevels {
  float lowest, highest;

  Reals nearest(Reals a) const { return nearest_between(a, lowest, highest); }
  Integers code(Reals a) const { return __builtin_convertvector(nearest(a) - lowest, Integers); }
};

struct UnevenLevels {
  static constexpr float lowest = -127, highest = 113;
  // Where each of quant::kUnevenLevels becomes the nearest.
  alignas(16) static constexpr uint8_t kStarts[16] = {0,   13,  35,  54,  71,  86,  100, 112,
                                                      124, 135, 147, 160, 174, 189, 207, 229};

  static Integers entry(const uint8_t (&table)[16], Integers place) {
    return as_lanes<int32_t>(look_up(table, as_lanes<uint8_t>(place))) & 255;
  }
  Integers code(Reals a) const {
    const Integers byte =
        __builtin_convertvector(least(most(a + 128.25f, Reals{}), splat(255.f)), Integers);
    Integers code{};
    LAZULITE_UNROLL
    for (int bit = 8; bit; bit /= 2) code = byte >= entry(kStarts, code + bit) ? code + bit : code;
    return code;
  }
  Reals nearest(Reals a) const {
    return __builtin_convertvector(entry(quant::kUnevenLevels, code(a)) - 128, Reals);
  }
};

// A scale and a bias, or the two numbers that stand for them, and the error that they leave.
struct Choice {
  Reals scale{}, bias{}, error = splat(kInfinity);

  void consider(const Choice& other) {
    const auto wins = other.error < error;
    scale = wins ? other.scale : scale;
    bias = wins ? other.bias : bias;
    error = wins ? other.error : error;
  }
};

// The weighted sums from which x is regressed on a level q and a constant c.
struct Sums {
  Reals qq{}, qc{}, cc{}, qx{}, cx{};

  // The errors lack the sum of the squares of x.
  Choice through_zero() const {
    const Reals scale = quotient(qx, qq);
    return {scale, Reals{}, -scale * qx};
  }
  Choice with_bias() const {
    const Reals mean_level = quotient(qc, cc), mean = quotient(cx, cc);
    const Reals variance = qq - mean_level * qc, covariance = qx - mean_level * cx;
    const Reals scale = variance > 1e-5f * qq ? covariance / variance : Reals{};
    return {scale, mean - scale * mean_level, -scale * covariance - mean * cx};
  }
};

// A group of weights `x`, and what their squared errors count for.
template <typename Levels>
struct Group {
  Levels levels;
  const Reals *x, *importance;
  int64_t size;

  // For the levels nearest under this scale and bias. With `kFromBias`, x counts from the bias,
  // which keeps the sums accurate in a group far from zero.
  template <bool kFromBias>
  Sums sums(Reals scale, Reals bias) const {
    const Reals inverse = quotient(splat(1.f), scale);
    Sums sums;
    for (int64_t i = 0; i < size; ++i) {
      const Reals above = x[i] - bias, q = levels.nearest(above * inverse);
      const Reals weighted = importance[i] * q, value = kFromBias ? above : x[i];
      sums.qq = multiply_add(weighted, q, sums.qq);
      sums.qx = multiply_add(weighted, value, sums.qx);
      sums.qc += weighted;
      sums.cc += importance[i];
      sums.cx = multiply_add(importance[i], value, sums.cx);
    }
    return sums;
  }

  Reals error(Reals scale, Reals bias) const {
    const Reals inverse = quotient(splat(1.f), scale);
    Reals total{};
    for (int64_t i = 0; i < size; ++i) {
      const Reals above = x[i] - bias;
      const Reals miss = multiply_add(levels.nearest(above * inverse), -scale, above);
      total = multiply_add(importance[i] * miss, miss, total);
    }
    return total;
  }

  // Puts the peak near either end of the levels, and refits the scale to the codes that result.
  Choice best_scale() const {
    Reals peak{};
    for (int64_t i = 0; i < size; ++i) peak = larger_in_size(x[i], peak);
    const float span = levels.highest - levels.lowest;
    const bool is_even = std::is_same_v<Levels, EvenLevels>, is_fine = is_even && span > 127;
    const float stride = is_even ? std::max(0.2f, span / 100) : 4;
    Choice best;
    for (const float end : {levels.lowest, levels.highest}) {
      for (int i = is_fine ? -2 : -7; i <= (is_fine ? 0 : 6); ++i) {
        const float reach = end + std::copysign(is_fine ? 1 : stride, end) * i;
        best.consider(sums<false>(peak / reach, Reals{}).through_zero());
      }
      if (is_fine) break;
    }
    best.consider(sums<false>(best.scale, Reals{}).through_zero());
    return best;
  }

  // Lets each end of the range overhang the levels or fall short of them, and refits likewise.
  Choice best_scale_and_bias(bool may_be_positive) const {
    Reals low = may_be_positive ? x[0] : Reals{}, high = x[0];
    for (int64_t i = 0; i < size; ++i) low = least(low, x[i]), high = most(high, x[i]);
    const Reals exact = (high - low) / levels.highest;
    Choice best{exact, low, error(exact, low)};
    const auto refit = [&](Reals scale, Reals bias) {
      Choice fitted = sums<true>(scale, bias).with_bias();
      fitted.bias = may_be_positive ? fitted.bias + bias : least(fitted.bias + bias, Reals{});
      fitted.error = error(fitted.scale, fitted.bias);
      best.consider(fitted);
    };
    static constexpr float kOverhangs[] = {0, -0.4f, 0.35f, 0.75f};
    const std::span overhangs(kOverhangs, levels.highest > 127 ? 2 : 4);
    for (const float below : overhangs) {
      for (const float above : overhangs) {
        const Reals scale = (high - low) / (levels.highest + below + above);
        refit(scale, low + scale * below);
      }
    }
    for (int i = 0; i < 2; ++i) refit(best.scale, best.bias);
    return best;
  }
};

// One block of each of the rows in the lanes.
template <typename Levels>
class Block {
 public:
  Block(const args::Grid& grid, Levels levels)
      : grid_(grid), levels_(levels), groups_(grid.block / grid.group) {}

  void quantize(const GridSearch& job, int64_t row, int64_t column) {
    const Reals size = read(job, row, column);
    units_ = {};
    groups_ == 1 ? fit_alone() : fit_steps();
    // Weights that are too large or not finite make the unit NaN, which the caller looks for.
    units_.scale += 0 * stored(size);
    write(job, row, column);
  }

 private:
  Group<Levels> group(int64_t index) const {
    return {levels_, x_ + index * grid_.group, importance_ + index * grid_.group, grid_.group};
  }
  Reals stored(Reals unit) const { return rounded_to(grid_.precision, unit); }

  // Returns the root mean square. Lanes past the last row repeat it.
  Reals read(const GridSearch& job, int64_t row, int64_t column) {
    Reals energy{};
    for (int64_t i = 0; i < grid_.block; i += kRows) {
      Reals square[kRows];
      for (int lane = 0; lane < kRows; ++lane) {
        square[lane] =
            load(job.weights + std::min(row + lane, job.rows - 1) * job.columns + column + i);
      }
      transpose(square);
      for (int j = 0; j < kRows; ++j) x_[i + j] = square[j], energy += square[j] * square[j];
    }
    for (int lane = 0; lane < kRows; ++lane) energy[lane] = std::sqrt(energy[lane] / grid_.block);
    const Reals emphasis = quotient(splat(job.emphasis), energy);
    for (int64_t i = 0; i < grid_.block; ++i) {
      importance_[i] = job.importance[column + i] * (1 + emphasis * magnitude(x_[i]));
    }
    return energy;
  }

  void fit_alone() {
    const Group<Levels> all = group(0);
    steps_[0] = {splat(1.f), splat(1.f)};
    if (!grid_.has_bias) {
      units_.scale = stored(all.best_scale().scale);
      return;
    }
    // The bias makes up for the rounding of the scale, where that is better.
    const Choice ideal = all.best_scale_and_bias(true);
    const Reals scale = stored(ideal.scale), shift = (ideal.scale - scale) * levels_.highest;
    units_ = {scale, stored(ideal.bias)};
    for (const float share : {0.f, 0.5f, 1.f}) {
      const Reals bias = stored(ideal.bias + share * shift);
      units_.consider({scale, bias, all.error(scale, bias)});
    }
  }

  // The largest scale and bias take the last steps. Then units and steps are refitted in turn.
  void fit_steps() {
    Choice ideal[kMostGroups], peak;
    for (int64_t g = 0; g < groups_; ++g) {
      ideal[g] = grid_.has_bias ? group(g).best_scale_and_bias(false) : group(g).best_scale();
      peak.scale = larger_in_size(ideal[g].scale, peak.scale);
      peak.bias = least(ideal[g].bias, peak.bias);
    }
    const float last = grid_.has_bias ? grid_.highest_step : grid_.lowest_step;
    units_ = {stored(peak.scale / last), stored(peak.bias / last)};
    std::fill_n(steps_, groups_, Choice{});
    try_units(ideal, peak.scale / last, peak.bias / last);
    const float nearer = last - std::copysign(0.5f, last);
    try_units(ideal, peak.scale / nearer, peak.bias / nearer);
    const Choice refitted = units_for_steps();
    for (int64_t g = 0; g < groups_; ++g) ideal[g] = chosen(g);
    try_units(ideal, refitted.scale, refitted.bias);
  }

  // Gives each group the best of the steps around its `ideal`, and keeps the result if it wins.
  void try_units(const Choice* ideal, Reals unit, Reals bias_unit) {
    Choice units{stored(unit), stored(bias_unit), Reals{}}, steps[kMostGroups];
    const float lowest = grid_.lowest_step, highest = grid_.highest_step;
    for (int64_t g = 0; g < groups_; ++g) {
      for (const float change : {0.f, -1.f, 1.f}) {
        const Reals step =
            nearest_between(quotient(ideal[g].scale, units.scale) + change, lowest, highest);
        const Reals scale = step * units.scale;
        if (!grid_.has_bias) {
          steps[g].consider({step, Reals{}, group(g).error(scale, Reals{})});
          continue;
        }
        const Reals centred = ideal[g].bias + (ideal[g].scale - scale) * (levels_.highest / 2);
        for (const float side : {-0.5f, 0.5f}) {
          const Reals bias_step = nearest_between(quotient(centred, units.bias) + side, 0, highest);
          steps[g].consider({step, bias_step, group(g).error(scale, bias_step * units.bias)});
        }
      }
      units.error += steps[g].error;
    }
    for (int64_t g = 0; g < groups_; ++g) {
      steps_[g].error = units_.error, steps[g].error = units.error;
      steps_[g].consider(steps[g]);
    }
    units_.consider(units);
  }

  // Least squares, with the steps and the codes as they are.
  Choice units_for_steps() const {
    Sums all;
    for (int64_t g = 0; g < groups_; ++g) {
      const Sums own = group(g).template sums<false>(chosen(g).scale, chosen(g).bias);
      const Reals step = steps_[g].scale, bias_step = steps_[g].bias;
      all.qq += own.qq * step * step, all.qx += own.qx * step;
      all.qc += own.qc * step * bias_step;
      all.cc += own.cc * bias_step * bias_step, all.cx += own.cx * bias_step;
    }
    return grid_.has_bias ? all.with_bias() : all.through_zero();
  }

  Choice chosen(int64_t g) const {
    return {steps_[g].scale * units_.scale, steps_[g].bias * units_.bias};
  }

  void write(const GridSearch& job, int64_t row, int64_t column) const {
    const int lanes = std::min<int64_t>(kRows, job.rows - row);
    const auto scatter = [&](auto* to, auto values, int64_t place, int64_t sharers) {
      const int64_t stride = job.columns / sharers;
      to += row * stride + place / sharers;
      for (int lane = 0; lane < lanes; ++lane) to[lane * stride] = values[lane];
    };
    scatter(job.units, units_.scale, column, grid_.block);
    scatter(job.bias_units, units_.bias, column, grid_.block);
    for (int64_t g = 0; g < groups_; ++g) {
      const int64_t first = g * grid_.group;
      scatter(job.steps, steps_[g].scale, column + first, grid_.group);
      scatter(job.bias_steps, steps_[g].bias, column + first, grid_.group);
      const Reals inverse = quotient(splat(1.f), chosen(g).scale), bias = chosen(g).bias;
      for (int64_t i = first; i < first + grid_.group; i += 4) {
        Integers quads{};
        for (int j = 0; j < 4; ++j) quads |= levels_.code((x_[i + j] - bias) * inverse) << 8 * j;
        for (int lane = 0; lane < lanes; ++lane) {
          const int32_t quad = quads[lane];
          std::memcpy(job.codes + (row + lane) * job.columns + column + i, &quad, sizeof quad);
        }
      }
    }
  }

  const args::Grid& grid_;
  const Levels levels_;
  const int64_t groups_;
  Reals x_[kLargestGridBlock], importance_[kLargestGridBlock];
  Choice units_, steps_[kMostGroups];
};

template <typename Function>
void dispatch_levels(const args::Grid& grid, Function function) {
  if (grid.is_uneven) return function(UnevenLevels{});
  function(EvenLevels{static_cast<float>(grid.lowest), static_cast<float>(grid.highest)});
}

void search(const args::Grid& grid, const GridSearch& job) {
  dispatch_levels(grid, [&](auto levels) {
    Block block(grid, levels);
    for (int64_t row = 0; row < job.rows; row += kRows) {
      for (int64_t column = 0; column < job.columns; column += grid.block) {
        block.quantize(job, row, column);
      }
    }
  });
}

void round_columns(const args::Grid& grid, const ColumnRounding& job) {
  dispatch_levels(grid, [&](auto levels) {
    for (int64_t row = 0; row < job.rows; row += kRows) {
      const int lanes = std::min<int64_t>(kRows, job.rows - row);
      Reals errors[kLargestGridBlock];
      for (int64_t i = 0; i < job.columns; ++i) {
        const int64_t place = i * job.stride + row;
        const auto part = [&](const float* from) {
          if (lanes == kRows) return load(from + place);
          Reals some{};
          std::memcpy(&some, from + place, lanes * sizeof(float));
          return some;
        };
        const Reals scale = part(job.scales), bias = part(job.biases);
        Reals target = part(job.targets) - bias;
        for (int64_t j = 0; j < i; ++j) {
          target = multiply_add(splat(job.shares[i * job.columns + j]), errors[j], target);
        }
        const Reals ideal = quotient(target, scale);
        const Integers codes = levels.code(ideal);
        errors[i] = part(job.weights) - (levels.nearest(ideal) * scale + bias);
        for (int lane = 0; lane < lanes; ++lane) {
          job.codes[place + lane] = codes[lane], job.errors[place + lane] = errors[i][lane];
        }
      }
    }
  });
}

}  // namespace

extern const GridLoops kGridLoops;
constinit const GridLoops kGridLoops{search, round_columns};

}  // namespace lazulite::cpu::LAZULITE_ISA
