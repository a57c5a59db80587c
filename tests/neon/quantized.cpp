#include "quantized.h"

#include <algorithm>
#include <cmath>

#include "base/shape.h"

namespace lazulite::cpu::check {

Run product(const Values& x, const Quantized& w, int64_t bits, int64_t height) {
  return [&x, w, bits, height](const InstructionSet& set) {
    const QuantizedLoops& loops = set.quantized;
    const auto multiply = height == 1 ? loops.dot_rows : loops.multiply_tiles;
    const int64_t rows = x.count() / w.columns;
    const int64_t most = height == 1 ? QuantizedLoops::kFewRows : Activations::kMostInTiles;
    const std::vector<float> padding(w.columns);
    Values out(Dtype::Float32, rows * w.rows);
    for (int64_t top = 0; top < rows; top += most) {
      const Matrix c = Matrix::dense(out.as<float>(), rows, w.rows).row_block(top, most);
      const int64_t padded = round_up(c.rows, height);
      const Values words(Dtype::Int32, padded * loops.prepared_words(w, bits));
      const Activations prepared{words.as<int32_t>(), padded, height, bits};
      for (int64_t i = 0; i < padded; ++i) {
        const float* row = i < c.rows ? x.as<float>() + (top + i) * w.columns : padding.data();
        loops.prepare(prepared, i, row, w);
      }
      // The comparison then reports a write past the end.
      if (!words.margin_is_intact()) out.data()[out.count() * sizeof(float)] = {};
      for (int64_t first = 0; first < w.rows; first += QuantizedLoops::kBand)
        multiply(c.column_block(first, QuantizedLoops::kBand), prepared, w, first);
    }
    return out;
  };
}

namespace {

// Whole bands, and a part of one.
constexpr int64_t kRows = QuantizedLoops::kBand + 3;

Values expanded(const InstructionSet& set, const Quantized& w) {
  Values out(Dtype::Float32, w.rows * w.columns);
  set.quantized.expand(Matrix::dense(out.as<float>(), w.rows, w.columns), w, 0, 0);
  return out;
}

// Of any bytes, and so with scales of any size.
struct Weights {
  Weights(const quant::Format& format, int64_t block_count, Dtype scale_dtype)
      : format(format),
        columns(block_count * format.values),
        blocks(whole_numbers(Dtype::UInt8, kRows * block_count * format.bytes, 0, 255)),
        scales(awkward(scale_dtype, format.is_gguf() ? 0 : kRows * block_count)),
        biases(awkward(scale_dtype, format.has_bias ? scales.count() : 0)) {}

  // From block `first` on.
  Quantized part(int64_t first, int64_t rows, int64_t width) const {
    const auto from = [first](const Values& factors) {
      return factors.count() ? factors.as<uint8_t>() + first * size_of(factors.dtype()) : nullptr;
    };
    return {&format,      rows,         width,         blocks.as<uint8_t>() + first * format.bytes,
            from(scales), from(biases), scales.dtype()};
  }
  Quantized view() const { return part(0, kRows, columns); }
  std::string text() const {
    return label(columns, " columns of ", format.decoder, " with ", scales.dtype());
  }

  // Draws each block again until its weights are of an ordinary size.
  void tame() {
    for (int64_t block = 0; block < kRows * columns / format.values; ++block) {
      if (scales.dtype() != Dtype::UInt8) {
        scales.set(block, random_integer(1, 1000) / 999.0);
        biases.set(block, random_integer(-1000, 1000) / 99.0);
      } else if (!format.is_gguf()) {
        scales.set(block, format.values == 16 ? random_integer(32, 64) : random_integer(120, 127));
      }
      double peak = peak_of(block);
      for (; !(peak > 0x1p-12 && peak < 0x1p12); peak = peak_of(block)) {
        for (int64_t i = 0; i < format.bytes; ++i)
          blocks.as<uint8_t>()[block * format.bytes + i] = random_integer(0, 255);
      }
      peaks.push_back(peak);
    }
  }
  double peak_of(int64_t block) const {
    const Values values = expanded(reference(), part(block, 1, format.values));
    float peak = 0;
    for (const float value : std::span(values.as<float>(), values.count()))
      peak = std::isnan(value) ? INFINITY : std::max(peak, std::fabs(value));
    return peak;
  }

  const quant::Format& format;
  int64_t columns;
  Values blocks, scales, biases;
  // Of each block, once they are tame.
  std::vector<double> peaks;
};

void check_unpack(int64_t bits, int64_t count) {
  const Values packed = whole_numbers(Dtype::UInt8, count / 8 * bits, 0, 255);
  compare(label("unpack of ", count, " codes of ", bits, " bits"), [&](const InstructionSet& set) {
    Values codes(Dtype::UInt8, count);
    set.quantized.unpack(codes.as<uint8_t>(), packed.as<uint8_t>(), count, bits);
    return codes;
  });
}

// Whole numbers with a peak of `levels` in each block, which rounding leaves as they are.
Values exact_activations(int64_t rows, const Weights& w, int64_t levels) {
  Values x = whole_numbers(Dtype::Float32, rows * w.columns, -levels, levels);
  for (int64_t at = 0; at < x.count(); at += w.format.values)
    x.set(at + random_integer(0, w.format.values - 1), random_integer(0, 1) ? levels : -levels);
  return x;
}

// On either side a term is rounded for each group that follows it in its block, and for each later
// block. Where a bias cancels part of a scaled code, each may be a few times the block's peak.
Tolerance product_tolerance(const Values& x, const Weights& w) {
  return [&x, &w](int64_t index, double) {
    const int64_t values = w.format.values, blocks = w.columns / values;
    const int64_t roundings = 2 * (values / w.format.group + blocks);
    const float* row = x.as<float>() + index / kRows * w.columns;
    double terms = 0;
    for (int64_t k = 0; k < w.columns; ++k)
      terms += w.peaks[index % kRows * blocks + k / values] * std::fabs(row[k]);
    return (w.format.has_bias ? 4 : 1) * roundings * roundoff(Dtype::Float32) * terms;
  };
}

// In each row one group is not zero, and adds up to zero if there is a bias. Its integer sum is
// then scaled by one multiplication, and the lowest bit of each activation shows.
void check_single_groups(const Weights& w, int64_t bits) {
  const int64_t levels = activation_levels(w.format, bits), size = w.format.group;
  const int64_t rows = w.format.values / size;
  Values x = whole_numbers(Dtype::Float32, rows * w.columns, 0, 0);
  for (int64_t row = 0; row < rows; ++row) {
    float* group = x.as<float>() + (row + 1) * w.columns - (row + 1) * size;
    for (int64_t k = 0; k < size; ++k) group[k] = random_integer(-levels, levels);
    group[random_integer(0, size / 2 - 1)] = row % 2 ? levels : -levels;
    for (int64_t k = 0; k < size / 2 && w.format.has_bias; ++k) group[size - 1 - k] = -group[k];
  }
  compare(label("single groups of ", w.text(), ", ", bits, " bits"), product(x, w.view(), bits, 1));
}

void check_products(const Weights& w, int64_t bits, int64_t rows) {
  const std::string what = label(rows, " rows by ", w.text(), ", ", bits, " bits");
  const Values exact = exact_activations(rows, w, activation_levels(w.format, bits));
  compare(what, product(exact, w.view(), bits, 1), product_tolerance(exact, w));

  // The integer sums are exact, so both kernels of both NEON sets agree in every bit.
  const Values any = uniform(Dtype::Float32, rows * w.columns, -1, 1);
  const Values first = product(any, w.view(), bits, 1)(*candidates()[0]);
  for (const InstructionSet* set : candidates()) {
    for (const int64_t height : kHeights) {
      if (set == candidates()[0] && height == 1) continue;
      expect(label(set->name, ", strips of ", height, ", ", what),
             product(any, w.view(), bits, height)(*set), first);
    }
  }
}

void check_format(const quant::Format& format, int64_t blocks, Dtype scale_dtype, int64_t rows) {
  Weights w(format, blocks, scale_dtype);
  compare("expand of " + w.text(),
          [&](const InstructionSet& set) { return expanded(set, w.view()); });
  w.tame();
  for (const int64_t bits : {8, 16}) {
    check_products(w, bits, rows);
    if (blocks == 1) check_single_groups(w, bits);
  }
}

}  // namespace

void quantized() {
  for (int64_t bits = 1; bits <= 8; ++bits) {
    for (const int64_t sets_of_eight : kLengths) check_unpack(bits, 8 * sets_of_eight);
  }
  for (const quant::Format& format : quant::kFormats) {
    const bool is_affine = !format.is_gguf() && format.has_bias;
    if (is_affine) {
      check_format(format, 2, Dtype::Float16, 1);
      check_format(format, 3, Dtype::BFloat16, 1);
    }
    const Dtype scale_dtype = is_affine ? Dtype::Float32 : Dtype::UInt8;
    // More than one strip, and then more columns than either kernel takes at a time.
    check_format(format, 1, scale_dtype, Activations::kHighTile + 1);
    check_format(format, 1024 / format.values + (format.values < 256 ? 3 : 1), scale_dtype, 2);
  }
}

}  // namespace lazulite::cpu::check
