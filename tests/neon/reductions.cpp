#include <algorithm>
#include <cmath>

#include "check.h"

namespace lazulite::cpu::check {
namespace {

struct Combination {
  Op op;
  const char* name;
};

constexpr Combination kCombinations[] = {{Op::Add, "sum"},
                                         {Op::Multiply, "product"},
                                         {Op::Maximum, "maximum"},
                                         {Op::Minimum, "minimum"},
                                         {Op::LogAddExp, "logaddexp"}};

// `in` is a matrix of `length` rows of `width` elements. Folds read it as its transpose's shape.
void check_combination(const Combination& combination, const Values& in, int64_t length,
                       int64_t width) {
  const Op op = combination.op;
  const Dtype dtype = in.dtype();
  const std::string what = label(combination.name, " of ", length, " by ", width, " ", dtype);
  const auto scan = [&](const InstructionSet& set) {
    Values out(dtype, in.count());
    set.reductions.scan(op, dtype)(out.data(), in.data(), length, width, width);
    return out;
  };
  if (op == Op::LogAddExp && dtype == Dtype::Float32) {
    // A step may differ as the elementwise op does, and magnifies no earlier difference.
    return compare("scan, " + what, scan, [&](int64_t index, double expected) {
      return (index / width) * (4 * ulp(dtype, 0.5) + ulp(dtype, expected));
    });
  }
  if (op != Op::LogAddExp || is_inexact(dtype)) compare("scan, " + what, scan);
  if (op == Op::LogAddExp) return;

  compare("fold, " + what, [&](const InstructionSet& set) {
    Values out(dtype, width);
    set.reductions.fold(op, dtype)(out.data(), in.data(), width, length);
    return out;
  });

  const Values start = uniform(dtype, length, 0, 3);
  const Values offsets = whole_numbers(Dtype::Int64, in.count(), 0, length - 1);
  compare("scatter, " + what, [&](const InstructionSet& set) {
    Values out = start;
    set.reductions.scatter(op, dtype)(out.data(), in.data(), offsets.as<int64_t>(), in.count());
    return out;
  });

  if (op != Op::Maximum && op != Op::Minimum) return;
  compare("search, " + what, [&](const InstructionSet& set) {
    Values out(Dtype::UInt32, width);
    set.reductions.search(op, dtype)(out.as<uint32_t>(), in.data(), length, width, width);
    return out;
  });
}

void check_shape(Dtype dtype, int64_t length, int64_t width) {
  // Awkward floats soon make a total NaN, while these keep even a long product finite.
  const Values tame = uniform(dtype, length * width, 0.5, 1.55);
  const Values wild = awkward(dtype, length * width);
  for (const Combination& combination : kCombinations) {
    check_combination(combination, wild, length, width);
    if (is_inexact(dtype)) check_combination(combination, tame, length, width);
  }
}

}  // namespace

void reductions() {
  for (const DtypeInfo& info : kDtypes) {
    if (is_half(info.dtype)) continue;
    for (const int64_t length : kLengths) {
      check_shape(info.dtype, length, 1);
      check_shape(info.dtype, 5, std::min(length, ReductionLoops::kMaxWidth));
    }
  }
}

}  // namespace lazulite::cpu::check
