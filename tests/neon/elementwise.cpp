#include <algorithm>
#include <cmath>
#include <numeric>

#include "check.h"

namespace lazulite::cpu::check {
namespace {

struct Elementwise {
  Op op;
  const char* name;
  Typing typing;
};

constexpr Elementwise kOps[] = {
#define ELEMENTWISE(id, name, arity, typing, docstring) {Op::id, name, Typing::typing},
#include "graph/elementwise.def"
#undef ELEMENTWISE
};

// Roots and quotients are correctly rounded, and logaddexp has a tolerance of its own.
bool is_polynomial(const Elementwise& row) {
  constexpr Op kOthers[] = {Op::Sqrt, Op::Rsqrt, Op::Divide, Op::LogAddExp};
  return (row.typing == Typing::Inexact || row.typing == Typing::Floating) &&
         std::ranges::count(kOthers, row.op) == 0;
}

// Each side's polynomials are within 4 ulps of the truth. They share the error of the fit, and
// differ in their roundings alone, so they must be that near each other too.
constexpr double kUlps = 4;

Tolerance tolerance_of(const Elementwise& row, Dtype dtype) {
  // In float64, only erfinv starts from one of them.
  if ((dtype == Dtype::Float32 && is_polynomial(row)) ||
      (dtype == Dtype::Float64 && row.op == Op::Erfinv)) {
    return [dtype](int64_t, double expected) { return kUlps * ulp(dtype, expected); };
  }
  // The larger operand may cancel the logarithm, which is below 1, but not its error.
  if (dtype == Dtype::Float32 && row.op == Op::LogAddExp) {
    return [dtype](int64_t, double expected) {
      return kUlps * ulp(dtype, 0.5) + ulp(dtype, expected);
    };
  }
  return {};
}

void check_op(const Elementwise& row, const Values& a, const Values& b) {
  const Dtype dtype = a.dtype(), result = result_type(row.typing, dtype);
  const int64_t count = a.count();
  const Values condition = awkward(Dtype::Bool, count);
  const std::string what = label(row.name, " of ", count, " ", dtype);
  const auto run = [&](const InstructionSet& set, int64_t run_length) {
    const Loop loop = set.elementwise.op(row.op, dtype);
    Values out(result, count);
    for (int64_t i = 0; i < count; i += run_length) {
      const auto at = [i](const Values& values) {
        return values.data() + i * size_of(values.dtype());
      };
      if (row.op == Op::Where) {
        loop(at(out), run_length, at(condition), at(a), at(b));
      } else {
        loop(at(out), run_length, at(a), at(b));
      }
    }
    return out;
  };
  const Tolerance tolerance = tolerance_of(row, dtype);
  compare(what, [&](const InstructionSet& set) { return run(set, count); }, tolerance);
  if (!tolerance) return;
  // Fusion relies on an element getting the same bits in any lane and in a loop's tail.
  for (const InstructionSet* set : candidates())
    expect(label(set->name, ", ", what, " one by one"), run(*set, 1), run(*set, count));
}

void check_ops(Dtype dtype) {
  for (const int64_t count : kLengths) {
    // A huge angle sends a whole run to the standard library, so one input has none.
    const Values tame = uniform(dtype, count, -9, 9);
    const Values a = awkward(dtype, count), b = awkward(dtype, count);
    for (const Elementwise& row : kOps) {
      if (!admits(row.typing, dtype)) continue;
      check_op(row, a, b);
      if (is_floating(dtype)) check_op(row, tame, b);
    }
  }
}

void check_cast(const Values& in, Dtype to) {
  compare(label("cast of ", in.count(), " ", in.dtype(), " to ", to),
          [&](const InstructionSet& set) {
            Values out(to, in.count());
            set.elementwise.cast(in.dtype(), to)(out.data(), in.count(), in.data());
            return out;
          });
}

// Widens every value of a half type, and narrows every tie between two and the floats beside it.
void check_all_halves(Dtype half) {
  constexpr int64_t kCount = 1 << 16;
  Values all(half, kCount), ties(Dtype::Float32, 3 * kCount);
  std::iota(all.as<uint16_t>(), all.as<uint16_t>() + kCount, 0);
  for (int64_t i = 0; i < kCount; ++i) {
    const float tie = (all[i] + all[(i + 1) % kCount]) / 2;
    ties.set(3 * i, std::nextafter(tie, -INFINITY));
    ties.set(3 * i + 1, tie);
    ties.set(3 * i + 2, std::nextafter(tie, INFINITY));
  }
  check_cast(all, Dtype::Float32);
  check_cast(ties, half);
}

void check_threefry(int64_t count) {
  const Values seeds = whole_numbers(Dtype::UInt32, 3, 0, UINT32_MAX);
  compare(label("threefry of ", count), [&](const InstructionSet& set) {
    Values out(Dtype::UInt32, 2 * count);
    set.elementwise.threefry(out.as<uint32_t>(), out.as<uint32_t>() + count, count,
                             seeds.as<uint32_t>(), seeds.as<uint32_t>()[2], UINT32_MAX - 9);
    return out;
  });
}

}  // namespace

void elementwise() {
  for (const DtypeInfo& from : kDtypes) {
    if (is_half(from.dtype)) {
      check_all_halves(from.dtype);
    } else {
      check_ops(from.dtype);
    }
    for (const int64_t count : kLengths) {
      const Values in = awkward(from.dtype, count);
      for (const DtypeInfo& to : kDtypes) check_cast(in, to.dtype);
    }
  }
  for (const int64_t count : kLengths) check_threefry(count);
}

}  // namespace lazulite::cpu::check
