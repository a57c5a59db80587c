#include "check.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "runtime/interrupt.h"

// The check links the loops alone.
void lazulite::stop_if_interrupted() {}

namespace lazulite::cpu::check {
namespace {

constexpr int64_t kMarginBytes = 128;
constexpr std::byte kUnwritten{0xa5};
constexpr int kMostReports = 20;

std::mt19937_64 generator(7);
std::vector<const InstructionSet*> sets;  // best first, and so ending with the portable one
int passed = 0, failed = 0;

double random_real(double low, double high) {
  return low + (high - low) * 0x1p-53 * static_cast<double>(generator() >> 11);
}

bool matches(const Values& actual, const Values& expected, int64_t i, const Tolerance& tolerance) {
  const int64_t size = size_of(expected.dtype());
  if (std::memcmp(actual.data() + i * size, expected.data() + i * size, size) == 0) return true;
  if (std::isnan(actual[i]) && std::isnan(expected[i])) return true;
  return tolerance && std::isfinite(expected[i]) &&
         std::fabs(actual[i] - expected[i]) <= tolerance(i, expected[i]);
}

// Complex numbers as twice as many floats.
Values parts_of(const Values& values) {
  if (!is_complex(values.dtype())) return values;
  Values parts(Dtype::Float32, 2 * values.count());
  std::copy_n(values.as<float>(), parts.count(), parts.as<float>());
  return parts;
}

void report(const std::string& what, const char* fault) {
  if (++failed <= kMostReports) std::fprintf(stderr, "%s: %s\n", what.c_str(), fault);
}

}  // namespace

Values::Values(Dtype dtype, int64_t count)
    : dtype_(dtype), count_(count), bytes_(count * size_of(dtype) + kMarginBytes, kUnwritten) {}

double Values::operator[](int64_t index) const {
  return dispatch(dtype_, [&]<typename T>() { return convert<double>(as<T>()[index]); });
}

void Values::set(int64_t index, double value) {
  dispatch(dtype_, [&]<typename T>() { as<T>()[index] = convert<T>(value); });
}

bool Values::margin_is_intact() const {
  return std::count(bytes_.end() - kMarginBytes, bytes_.end(), kUnwritten) == kMarginBytes;
}

int64_t random_integer(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

Values uniform(Dtype dtype, int64_t count, double low, double high) {
  Values values(dtype, count);
  for (int64_t i = 0; i < count; ++i) {
    values.set(i, random_real(low, high));
    if (is_complex(dtype)) values.as<Complex64>()[i].imag(random_real(low, high));
  }
  return values;
}

Values whole_numbers(Dtype dtype, int64_t count, int64_t low, int64_t high) {
  Values values(dtype, count);
  for (int64_t i = 0; i < count; ++i) values.set(i, random_integer(low, high));
  return values;
}

Values awkward(Dtype dtype, int64_t count) {
  constexpr double kLimits[] = {0,      0.5,     1,        2.5,     87.3,     88.7,
                                65504,  65520,   0x1p-24,  0x1p-25, 0x1p-149, 0x1p31,
                                0x1p63, FLT_MAX, INFINITY, NAN};
  Values values(dtype, count);
  if (is_complex(dtype)) {
    std::copy_n(awkward(Dtype::Float32, 2 * count).as<float>(), 2 * count, values.as<float>());
    return values;
  }
  for (int64_t i = 0; i < count; ++i) {
    const int64_t kind = random_integer(0, 3);
    if (dtype == Dtype::Bool) {
      values.set(i, kind % 2);
    } else if (kind == 0) {
      const uint64_t bits = generator();
      std::memcpy(values.data() + i * size_of(dtype), &bits, size_of(dtype));
    } else if (kind == 1) {
      const double limit = kLimits[random_integer(0, std::size(kLimits) - 1)];
      values.set(i, random_integer(0, 1) ? limit : -limit);
    } else {
      values.set(i, kind == 2 ? random_real(-1, 1) : random_real(-40, 40));
    }
  }
  return values;
}

double ulp(Dtype dtype, double value) {
  const double smallest_normal = dtype == Dtype::Float64 ? DBL_MIN : FLT_MIN;
  return std::ldexp(2 * roundoff(dtype), std::ilogb(std::max(std::fabs(value), smallest_normal)));
}

std::span<const InstructionSet* const> candidates() { return {sets.data(), sets.size() - 1}; }

const InstructionSet& reference() { return *sets.back(); }

void expect(const std::string& what, const Values& actual, const Values& expected,
            const Tolerance& tolerance) {
  if (!actual.margin_is_intact() || !expected.margin_is_intact())
    return report(what, "wrote past the end");
  const Values got = parts_of(actual), wanted = parts_of(expected);
  for (int64_t i = 0; i < wanted.count(); ++i) {
    if (matches(got, wanted, i, tolerance)) continue;
    char fault[128];
    std::snprintf(fault, sizeof fault, "element %d is %.17g, not %.17g", int(i), got[i], wanted[i]);
    return report(what, fault);
  }
  ++passed;
}

void compare(const std::string& what, const Run& run, const Tolerance& tolerance) {
  const Values expected = run(reference());
  for (const InstructionSet* set : candidates())
    expect(label(set->name, ", ", what), run(*set), expected, tolerance);
}

}  // namespace lazulite::cpu::check

// The arguments name the instruction sets that this CPU must offer, best first.
int main(int count, char** arguments) {
  using namespace lazulite::cpu;
  const std::vector<std::string> names(arguments + 1, arguments + count);
  if (available_instruction_sets() == names && loops().name == names.front()) {
    for (const std::string& name : names) {
      select_instruction_set(name);
      check::sets.push_back(&loops());
    }
    check::elementwise();
    check::reductions();
    check::matrices();
    check::rows();
    check::attention();
    check::recurrences();
    check::quantized();
    check::narrowing();
  } else {
    check::report(loops().name, "is the best of other instruction sets than those expected");
  }
  std::printf("%d passed, %d failed\n", check::passed, check::failed);
  return check::failed != 0;
}
