#include <algorithm>
#include <cmath>

#include "check.h"

namespace lazulite::cpu::check {
namespace {

constexpr int64_t kRows = 11;

struct Weights {
  Weights(int64_t columns, int64_t group_size, int64_t bits, Dtype scale_dtype)
      : columns(columns),
        group_size(group_size),
        bits(bits),
        codes(whole_numbers(Dtype::UInt8, kRows * columns / 8 * bits, 0, 255)),
        scales(factors(scale_dtype)),
        biases(factors(scale_dtype)) {}

  // Bytes are the scales of minifloats, which these keep at 1 or below.
  Values factors(Dtype dtype) const {
    const int64_t count = kRows * columns / group_size;
    if (dtype != Dtype::UInt8) return uniform(dtype, count, -1, 1);
    return group_size == 16 ? whole_numbers(dtype, count, 0, 56)
                            : whole_numbers(dtype, count, 120, 127);
  }

  Quantized view() const {
    const Values& offsets = scales.dtype() == Dtype::UInt8 ? scales : biases;
    return {codes.as<uint8_t>(), scales.data(), offsets.data(), scales.dtype(), kRows, columns,
            group_size,          bits};
  }
  std::string text() const {
    return label(columns, " columns of ", bits, " bits in groups of ", group_size, " with ",
                 scales.dtype());
  }
  // No less than the size of any weight in that place's group.
  double bound(int64_t row, int64_t column) const {
    if (scales.dtype() == Dtype::UInt8) return 18;
    const int64_t group = (row * columns + column) / group_size;
    return std::fabs(scales[group]) * ((1 << bits) - 1) + std::fabs(biases[group]);
  }

  int64_t columns, group_size, bits;
  Values codes, scales, biases;
};

void check_unpack(int64_t bits, int64_t count) {
  const Values packed = whole_numbers(Dtype::UInt8, count / 8 * bits, 0, 255);
  compare(label("unpack of ", count, " codes of ", bits, " bits"), [&](const InstructionSet& set) {
    Values codes(Dtype::UInt8, count);
    set.quantized.unpack(codes.as<uint8_t>(), packed.as<uint8_t>(), count, bits);
    return codes;
  });
}

void check_dequantize(const Weights& w, int64_t first) {
  const int64_t count = std::min(w.columns - first, QuantizedLoops::kMaxRun);
  compare("dequantize of " + w.text(), [&](const InstructionSet& set) {
    Values out(Dtype::Float32, count);
    set.quantized.dequantize(out.as<float>(), w.view(), kRows - 1, first, count);
    return out;
  });
}

enum class Kernel { FewRows, Tiles };

// x times the transpose of `w`. Each set prepares the activations in a layout of its own.
Run product(Kernel kernel, const Values& x, const Weights& w, bool as_bytes) {
  return [kernel, &x, &w, as_bytes](const InstructionSet& set) {
    const bool in_tiles = kernel == Kernel::Tiles;
    const auto prepare = in_tiles ? set.quantized_tiles.prepare : set.quantized.prepare;
    const int64_t rows = x.count() / w.columns, padded = Activations::padded(w.columns);
    const int64_t groups = w.columns / w.group_size + 16;
    const Values values(Dtype::Int16, rows * padded), statistics(Dtype::Float32, 2 * rows * groups);
    std::vector<Activations> prepared;
    for (int64_t i = 0; i < rows; ++i) {
      float* scales = statistics.as<float>() + 2 * i * groups;
      prepared.push_back({values.as<int16_t>() + i * padded, scales, scales + groups, as_bytes});
      prepare(prepared.back(), x.as<float>() + i * w.columns, w.view());
    }
    Values out(Dtype::Float32, rows * kRows);
    const Matrix c = Matrix::dense(out.as<float>(), rows, kRows);
    const Values scratch(Dtype::Int32, QuantizedLoops::scratch_size(w.columns / w.group_size));
    const auto multiply = [&](int64_t first, int64_t count) {
      const Matrix part = c.column_block(first, count);
      if (in_tiles) return set.quantized_tiles.multiply(part, prepared.data(), w.view(), first);
      set.quantized.dot_rows(part, prepared.data(), w.view(), first, scratch.as<int32_t>());
    };
    multiply(0, 1);
    multiply(1, kRows);
    return out;
  };
}

// Whole numbers with a peak of `levels` in each group, which rounding leaves as they are.
Values exact_activations(int64_t rows, const Weights& w, int64_t levels) {
  Values x = whole_numbers(Dtype::Float32, rows * w.columns, -levels, levels);
  for (int64_t at = 0; at < x.count(); at += w.group_size)
    x.set(at + random_integer(0, w.group_size - 1), random_integer(0, 1) ? levels : -levels);
  return x;
}

// On either side a term is rounded once for each group that follows it, of which there is at most
// one in 16 columns, and a few times in scaling. If they are not exact, the activations may also
// round to neighbouring levels, here of at most `level`.
Tolerance product_tolerance(const Values& x, const Weights& w, double level) {
  return [&x, &w, level](int64_t index, double) {
    const double rounding = 2 * (w.columns / 16 + 5) * roundoff(Dtype::Float32);
    double tolerance = 0;
    for (int64_t k = 0; k < w.columns; ++k) {
      tolerance += w.bound(index % kRows, k) *
                   (rounding * std::fabs(x[index / kRows * w.columns + k]) + level);
    }
    return tolerance;
  };
}

// With no biases, and four neighbouring activations in a row, one lane of one step is not zero. Its
// integer sum is then scaled by one multiplication, and the lowest bit of each activation shows.
void check_single_lanes(Weights w, bool as_bytes) {
  const int64_t levels = activation_levels(as_bytes);
  for (int64_t i = 0; i < w.biases.count(); ++i) w.biases.set(i, 0);
  const int64_t rows = std::min<int64_t>(w.columns, 256) / 4;
  Values x = whole_numbers(Dtype::Float32, rows * w.columns, 0, 0);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = (row + 1) * w.columns - 4 * (row + 1), peak = random_integer(0, 3);
    for (int64_t k = 0; k < 4; ++k)
      x.set(first + k, k != peak ? random_integer(-levels, levels) : row % 2 ? levels : -levels);
  }
  compare("dot_rows in single lanes of " + w.text(), product(Kernel::FewRows, x, w, as_bytes));
}

void check_products(Kernel kernel, int64_t rows, const Weights& w, bool as_bytes) {
  const int64_t levels = activation_levels(as_bytes);
  const std::string what = label(kernel == Kernel::Tiles ? "tiles of " : "dot_rows of ", w.text(),
                                 ", to ", levels, " levels");
  const Values exact = exact_activations(rows, w, levels),
               any = uniform(Dtype::Float32, rows * w.columns, -1, 1);
  compare(what, product(kernel, exact, w, as_bytes), product_tolerance(exact, w, 0));
  compare(what + ", rounding", product(kernel, any, w, as_bytes),
          product_tolerance(any, w, 1.0 / levels));
  // Splitting the activations into bytes loses nothing, so the NEON sets agree in every bit.
  if (candidates().size() == 2) {
    const Run run = product(kernel, any, w, as_bytes);
    expect("both NEON sets, " + what, run(*candidates()[0]), run(*candidates()[1]));
  }
}

void check_kernels(const Weights& w, bool as_bytes) {
  check_products(Kernel::FewRows, random_integer(1, 3), w, as_bytes);
  check_products(Kernel::Tiles, random_integer(1, 13), w, as_bytes);
  const Values x = uniform(Dtype::Float32, 3 * w.columns, -1, 1);
  for (const InstructionSet* set : candidates()) {
    expect(label(set->name, ", both kernels of ", w.text()),
           product(Kernel::FewRows, x, w, as_bytes)(*set),
           product(Kernel::Tiles, x, w, as_bytes)(*set));
  }
  if (w.scales.dtype() == Dtype::Float32) check_single_lanes(w, as_bytes);
}

}  // namespace

void quantized() {
  for (int64_t bits = 1; bits <= 8; ++bits) {
    for (const int64_t sets_of_eight : kLengths) check_unpack(bits, 8 * sets_of_eight);
  }
  for (const int64_t group_size : {16, 32}) {
    for (const int64_t groups : {1, 2, 4, 7, 11}) {
      const Weights w(groups * group_size, group_size, 4, Dtype::UInt8);
      check_dequantize(w, 8);
      check_kernels(w, false);
    }
  }
  for (const int64_t bits : {2, 3, 4, 5, 6, 8}) {
    for (const int64_t group_size : {16, 32, 64, 128}) {
      for (const Dtype scale_dtype : {Dtype::Float32, Dtype::Float16, Dtype::BFloat16}) {
        for (const int64_t groups : {1, 2, 4, 7, 11}) {
          const Weights w(groups * group_size, group_size, bits, scale_dtype);
          check_dequantize(w, 0);
          check_dequantize(w, 8);
          check_kernels(w, false);
          if (bits == 4) check_kernels(w, true);
        }
      }
    }
  }
}

}  // namespace lazulite::cpu::check
