#include <cmath>

#include "check.h"

namespace lazulite::cpu::check {
namespace {

constexpr int64_t kGroups = 3;

// The scales, the sums and then the values, all as floats.
Values narrowed(const InstructionSet& set, const Values& x, int64_t group_size, bool as_bytes) {
  const Values values(Dtype::Int16, x.count());
  Values out(Dtype::Float32, 2 * kGroups + x.count());
  set.quantized_tiles.narrow(
      {values.as<int16_t>(), out.as<float>(), out.as<float>() + kGroups, as_bytes}, x.as<float>(),
      kGroups, group_size);
  for (int64_t i = 0; i < x.count(); ++i) out.set(2 * kGroups + i, values[i]);
  return out;
}

void check_narrow(int64_t group_size, bool as_bytes) {
  const double levels = activation_levels(as_bytes);
  Values x = uniform(Dtype::Float32, kGroups * group_size, -1, 1);
  const Run run = [&](const InstructionSet& set) { return narrowed(set, x, group_size, as_bytes); };
  const std::string what = label("narrow in groups of ", group_size);

  // A product that is rounded first can become a tie, and then go to the neighbouring level.
  compare(what, run, [&](int64_t index, double) {
    return index < kGroups ? 0 : index < 2 * kGroups ? group_size / levels : 1;
  });
  // With this peak the factor is a power of two, and no product is rounded.
  for (int64_t group = 0; group < kGroups; ++group)
    x.set(group * group_size + group, -2 * levels / (levels + 1));
  compare(what + ", scaling exactly", run);
}

// Scaling by the activations' scale is the one step that NEON fuses. It is exact if `x_scales` are
// powers of two. If not, each group's term is rounded once more on one side, and each addition of
// these terms, which are positive, once on each.
void check_tiles(int64_t rows, int64_t columns, int64_t group_size, bool exact) {
  const int64_t width = reference().matrices.single.panel_width, depth = kGroups * group_size;
  const int64_t padded = (columns + width - 1) / width * width;
  const Values x = whole_numbers(Dtype::Int16, rows * depth, exact ? -32767 : 0, 32767);
  const Values panels = whole_numbers(Dtype::Int16, padded * depth, 0, 255);
  const Values scales = uniform(Dtype::Float32, padded * kGroups, exact ? -1 : 0, 1);
  const Values start = uniform(Dtype::Float32, rows * columns, 0, 1e6);
  Values x_scales = uniform(Dtype::Float32, rows * kGroups, 0.01, 1);
  for (int64_t i = 0; i < x_scales.count() && exact; ++i)
    x_scales.set(i, std::ldexp(1, random_integer(-6, 0)));

  const auto run = [&](const InstructionSet& set) {
    Values out = start;
    set.quantized_tiles.add_tiles(Matrix::dense(out.as<float>(), rows, columns),
                                  Matrix::dense(x.as<float>(), rows, depth / 2),
                                  Matrix::dense(x_scales.as<float>(), rows, kGroups),
                                  panels.as<float>(), scales.as<float>());
    return out;
  };
  const Tolerance tolerance = [](int64_t, double expected) {
    return (2 * kGroups + 1) * roundoff(Dtype::Float32) * expected;
  };
  compare(label("add_tiles of ", rows, " by ", columns, " in groups of ", group_size), run,
          exact ? nullptr : tolerance);
}

}  // namespace

void quantized_tiles() {
  for (const int64_t group_size : {16, 32, 64, 128}) {
    for (const bool as_bytes : {false, true}) check_narrow(group_size, as_bytes);
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 13}) {
      for (const int64_t columns : {1, 8, 19}) {
        for (const bool exact : {false, true}) check_tiles(rows, columns, group_size, exact);
      }
    }
  }
}

}  // namespace lazulite::cpu::check
