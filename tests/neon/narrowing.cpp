#include <algorithm>
#include <cmath>

#include "quantized.h"

// The rounding of activations. Each set lays them out in its own way, so they are read back through
// a product with the identity.
namespace lazulite::cpu::check {
namespace {

constexpr int64_t kRows = 3;

struct Identity {
  explicit Identity(const quant::Format& format)
      : format(format),
        codes(whole_numbers(Dtype::UInt8, format.values * format.bytes, 0, 0)),
        ones(whole_numbers(Dtype::Float32, format.values, 1, 1)),
        zeros(whole_numbers(Dtype::Float32, format.values, 0, 0)) {
    for (int64_t i = 0; i < format.values; ++i) {
      const int64_t bit = i * 8 * format.bytes / format.values;
      codes.set(i * format.bytes + bit / 8, 1 << bit % 8);
    }
  }

  Quantized view() const {
    return {&format,
            format.values,
            format.values,
            codes.as<uint8_t>(),
            ones.as<uint8_t>(),
            zeros.as<uint8_t>(),
            Dtype::Float32};
  }

  const quant::Format& format;
  Values codes, ones, zeros;
};

void check_rounding(const quant::Format& format, int64_t bits) {
  const Identity identity(format);
  const double levels = activation_levels(format, bits);
  Values x = uniform(Dtype::Float32, kRows * format.values, -1, 1);
  const Run run = product(x, identity.view(), bits, 1);
  const std::string what = label("rounding to ", bits, " bits for ", format.decoder);

  for (const InstructionSet* set : candidates()) {
    expect(label(set->name, ", ", what), run(*set), x,
           [&](int64_t, double) { return 0.5 / levels + 4 * roundoff(Dtype::Float32); });
  }
  // With this peak the factor is a power of two, and no product is rounded before its time.
  for (int64_t row = 0; row < kRows; ++row)
    x.set(row * format.values + row, -2 * levels / (levels + 1));
  compare(what + ", scaling exactly", run);

  std::fill_n(x.as<float>(), format.values, 0.0f);
  x.set(format.values + 5, NAN);
  x.set(2 * format.values + 6, -INFINITY);
  // A block's scale carries NaN or infinity to every result of its row, as one or the other.
  Values spoiled = whole_numbers(Dtype::Float32, x.count(), 0, 0);
  std::fill(spoiled.as<float>() + format.values, spoiled.as<float>() + x.count(), NAN);
  for (const InstructionSet* set : candidates()) {
    const Values out = run(*set);
    std::ranges::replace_if(
        std::span(out.as<float>(), out.count()), [](float y) { return std::isinf(y); }, NAN);
    expect(label(set->name, ", ", what, ", with zeros, NaN and infinity"), out, spoiled);
  }
}

}  // namespace

void narrowing() {
  for (const int64_t code_bits : {2, 3, 4, 8}) {
    for (const int64_t group_size : {32, 64, 128}) {
      for (const int64_t bits : {8, 16})
        check_rounding(*quant::packed_format(code_bits, group_size, true), bits);
    }
  }
}

}  // namespace lazulite::cpu::check
