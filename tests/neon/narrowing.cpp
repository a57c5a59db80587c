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
    return index < kGroups ? 0 : index < 2 * kGroups ? group_size : 1;
  });
  // With this peak the factor is a power of two, and no product is rounded.
  for (int64_t group = 0; group < kGroups; ++group)
    x.set(group * group_size + group, -2 * levels / (levels + 1));
  compare(what + ", scaling exactly", run);
}

}  // namespace

void narrowing() {
  for (const int64_t group_size : {16, 32, 64, 128}) {
    for (const bool as_bytes : {false, true}) check_narrow(group_size, as_bytes);
  }
}

}  // namespace lazulite::cpu::check
