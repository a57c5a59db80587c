#include <numbers>

#include "cpu/rows.h"

namespace lazulite::cpu {
namespace {

// Whole turns are taken off in double precision, so that a late position is as exact as an early
// one.
template <typename T>
void fill_rotations(T* cosines, T* sines, double position, const double* frequencies,
                    int64_t pairs) {
  constexpr double kTurn = 2 * std::numbers::pi;
  constexpr double kRoundingShift = 0x1.8p52;
  for (int64_t i = 0; i < pairs; ++i) {
    const double angle = position * frequencies[i];
    const double turns = (angle * (1 / kTurn) + kRoundingShift) - kRoundingShift;
    sines[i] = static_cast<T>(std::is_same_v<T, double> ? angle : angle - turns * kTurn);
  }
  loops().elementwise.op(Op::Cos, dtype_of<T>)(cosines, pairs, sines);
  loops().elementwise.op(Op::Sin, dtype_of<T>)(sines, pairs, sines);
}

// Pair i is (first[i * Step], second[i * Step]).
template <int Step, typename T>
void rotate(T* first, T* second, const T* cosines, const T* sines, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const T x = first[i * Step], y = second[i * Step];
    first[i * Step] = x * cosines[i] - y * sines[i];
    second[i * Step] = x * sines[i] + y * cosines[i];
  }
}

template <typename T>
void rotate_in_place(const Tensor& x, const Tensor& positions, const Tensor& frequencies,
                     const args::Rope& rope) {
  const int64_t pairs = rope.dims / 2, steps = x.size(-2),
                heads = product(x.shape, 1, x.rank() - 2);
  // All heads of one step share its angles.
  parallel_ranges(x.size(0) * steps, (2 * heads + 4) * x.size(-1), [&](int64_t begin, int64_t end) {
    const RowAccess<T> rows(x);
    const Scratch<T> table(2 * pairs);
    T *cosines = &table[0], *sines = &table[pairs];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sequence = task / steps, step = task % steps;
      const double start = positions.as<int64_t>()[positions.size() == 1 ? 0 : sequence];
      fill_rotations(cosines, sines, (start + step) * rope.scale, frequencies.as<double>(), pairs);
      for (int64_t head = 0; head < heads; ++head) {
        const int64_t row = (sequence * heads + head) * steps + step;
        rows.read(row);
        T* values = rows.target(row);
        if (rope.traditional) {
          rotate<2>(values, values + 1, cosines, sines, pairs);
        } else {
          rotate<1>(values, values + pairs, cosines, sines, pairs);
        }
        rows.write(row);
      }
    }
  });
}

}  // namespace

void rope(const Call& call) {
  const Tensor positions = as_indices(call.input(1));
  const Tensor frequencies = row_major(call.input(2), Dtype::Float64);
  Tensor& result = call.output();
  result.allocate();
  copy_into(result, call.input(0));
  dispatch_real(result.dtype, [&]<typename T>() {
    rotate_in_place<T>(result, positions, frequencies, call.arguments<args::Rope>());
  });
}

}  // namespace lazulite::cpu
