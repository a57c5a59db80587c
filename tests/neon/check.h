#pragma once

#include <functional>
#include <span>

#include "base/errors.h"
#include "cpu/instruction_set.h"

// Both sides of a comparison have the same source and the same number of lanes. NEON differs only
// in fusing multiply-adds and in the order in which it adds up a vector's lanes, so every other
// result must have the same bits.
namespace lazulite::cpu::check {

// Elements of any dtype. Behind them lies a margin, which a loop may read but must not write.
class Values {
 public:
  Values(Dtype dtype, int64_t count);

  Dtype dtype() const { return dtype_; }
  int64_t count() const { return count_; }
  std::byte* data() const { return bytes_.data(); }
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }
  // Of a complex number, both use the real part.
  double operator[](int64_t index) const;
  void set(int64_t index, double value);
  bool margin_is_intact() const;

 private:
  Dtype dtype_;
  int64_t count_;
  mutable std::vector<std::byte> bytes_;
};

// All draw from one seeded generator.
int64_t random_integer(int64_t low, int64_t high);
Values uniform(Dtype dtype, int64_t count, double low, double high);
Values whole_numbers(Dtype dtype, int64_t count, int64_t low, int64_t high);
// A mix of ordinary numbers, limits, infinities, NaN and random bits.
Values awkward(Dtype dtype, int64_t count);

// The most that one rounding changes a result, relative to its size.
constexpr double roundoff(Dtype dtype) { return dtype == Dtype::Float64 ? 0x1p-53 : 0x1p-24; }
// The distance from `value` to the next float32 or float64 of greater size.
double ulp(Dtype dtype, double value);

// How far an element may be from the expected one. Without it, the bits must be equal. In either
// case any NaN matches any other.
using Tolerance = std::function<double(int64_t index, double expected)>;
using Run = std::function<Values(const InstructionSet&)>;

// The NEON sets that this CPU runs.
std::span<const InstructionSet* const> candidates();
const InstructionSet& reference();

void expect(const std::string& what, const Values& actual, const Values& expected,
            const Tolerance& tolerance = {});
// Expects of each candidate what the reference gives.
void compare(const std::string& what, const Run& run, const Tolerance& tolerance = {});

template <typename... Parts>
std::string label(const Parts&... parts) {
  std::string text;
  (append_text(text, parts), ...);
  return text;
}

// Around the widths of a vector and of the unrolled loops, and past the loops' blocks.
inline constexpr int64_t kLengths[] = {1, 2, 3, 4, 5, 8, 15, 16, 17, 33, 64, 67, 259, 2083};

void elementwise();
void reductions();
void matrices();
void rows();
void attention();
void recurrences();
void quantized();
void narrowing();

}  // namespace lazulite::cpu::check
