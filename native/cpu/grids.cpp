#include <string_view>

#include "cpu/grid_loops.h"
#include "public/extension.h"

// These primitives have neither derivatives nor GPU kernels, and are defined as an extension's are.
namespace lazulite::cpu {

#define DECLARE_GRID_LOOPS(set)      \
  namespace set {                    \
  extern const GridLoops kGridLoops; \
  }
DECLARE_GRID_LOOPS(portable)
DECLARE_GRID_LOOPS(avx2)
DECLARE_GRID_LOOPS(avx512)
DECLARE_GRID_LOOPS(neon)

namespace {

// A multiple of the lanes of every instruction set.
constexpr int64_t kBand = 16;

const GridLoops& grid_loops() {
  [[maybe_unused]] const std::string_view name = loops().name;
#ifdef LAZULITE_HAS_AVX512
  if (name.starts_with("avx512")) return avx512::kGridLoops;
#endif
#ifdef LAZULITE_HAS_X86
  if (name == "avx2") return avx2::kGridLoops;
#endif
#ifdef LAZULITE_HAS_NEON
  if (name.starts_with("neon")) return neon::kGridLoops;
#endif
  return portable::kGridLoops;
}

const args::Grid& checked_grid(const Query& query) {
  const auto& grid = query.arguments<args::Grid>();
  if (grid.group < 1 || grid.group % kSmallestGridGroup || grid.block < 1 ||
      grid.block % grid.group || grid.block > kLargestGridBlock) {
    fail(query.name, "There are no blocks of ", grid.block, " in groups of ", grid.group, ".");
  }
  if (query.input(0).rank() != 2) fail(query.name, "The weights must be a matrix.");
  return grid;
}

void require_floats(const Query& query, size_t index, const Dims& shape) {
  if (query.input(index) != Type{Dtype::Float32, shape}) {
    fail(query.name, "Argument ", index, " must be float32 of shape ", shape, ".");
  }
}

Types infer_fit(const Query& query) {
  const args::Grid& grid = checked_grid(query);
  const int64_t rows = query.input(0).size(0), columns = query.input(0).size(1);
  if (columns % grid.block) {
    fail(query.name, "Blocks of ", grid.block, " do not divide rows of ", columns, ".");
  }
  require_floats(query, 0, {rows, columns});
  require_floats(query, 1, {columns});
  require_floats(query, 2, {});
  const Type steps{Dtype::Float32, {rows, columns / grid.group}};
  const Type units{Dtype::Float32, {rows, columns / grid.block}};
  return {{Dtype::UInt8, {rows, columns}}, steps, steps, units, units};
}

Types infer_rounding(const Query& query) {
  checked_grid(query);
  const Dims& shape = query.input(0).shape;
  for (size_t i = 0; i < 4; ++i) require_floats(query, i, shape);
  require_floats(query, 4, {shape[0], shape[0]});
  if (shape[0] > kLargestGridBlock) {
    fail(query.name, "At most ", kLargestGridBlock, " columns are rounded at once.");
  }
  return {{Dtype::UInt8, shape}, {Dtype::Float32, shape}};
}

// Allocates the outputs, and gives the inputs in row-major order.
std::vector<Tensor> prepared(const Call& call) {
  std::vector<Tensor> inputs;
  for (const Tensor* input : call.inputs) inputs.push_back(row_major(*input));
  for (Tensor* output : call.outputs) output->allocate();
  return inputs;
}

// Calls `body(first, count)` for runs of whole bands of rows.
template <typename Body>
void for_bands(int64_t rows, int64_t row_work, const Body& body) {
  parallel_ranges(ceil_div(rows, kBand), kBand * row_work, [&](int64_t begin, int64_t end) {
    body(begin * kBand, std::min(end * kBand, rows) - begin * kBand);
  });
}

void run_fit(const Call& call) {
  const std::vector<Tensor> inputs = prepared(call);
  const int64_t columns = inputs[0].size(1);
  for_bands(inputs[0].size(0), 16 * columns, [&](int64_t first, int64_t rows) {
    const auto part = [&](const Tensor& matrix) {
      return matrix.as<float>() + first * matrix.size(1);
    };
    grid_loops().search(
        call.arguments<args::Grid>(),
        {rows, columns, part(inputs[0]), inputs[1].as<float>(), *inputs[2].as<float>(),
         call.output(0).as<uint8_t>() + first * columns, part(call.output(1)), part(call.output(2)),
         part(call.output(3)), part(call.output(4))});
  });
}

void run_rounding(const Call& call) {
  const std::vector<Tensor> inputs = prepared(call);
  const int64_t columns = inputs[0].size(0), stride = inputs[0].size(1);
  for_bands(stride, columns * columns, [&](int64_t first, int64_t rows) {
    const auto part = [&](const Tensor& matrix) { return matrix.as<float>() + first; };
    grid_loops().round(
        call.arguments<args::Grid>(),
        {rows, columns, stride, part(inputs[0]), part(inputs[1]), part(inputs[2]), part(inputs[3]),
         inputs[4].as<float>(), call.output(0).as<uint8_t>() + first, part(call.output(1))});
  });
}

Op fit_op, rounding_op;

}  // namespace
}  // namespace lazulite::cpu

namespace lazulite {

void ops::define_grid_primitives() {
  cpu::fit_op = define_primitive({"fit_grids", 3, cpu::infer_fit, cpu::run_fit});
  cpu::rounding_op = define_primitive({"round_columns", 5, cpu::infer_rounding, cpu::run_rounding});
}

Arrays ops::fit_grids(const Array& weights, const Array& importance, const Array& emphasis,
                      const args::Grid& grid) {
  return apply_multiple(cpu::fit_op, {weights, importance, emphasis}, make_attributes(grid));
}

Arrays ops::round_columns(const Array& weights, const Array& targets, const Array& scales,
                          const Array& biases, const Array& shares, const args::Grid& grid) {
  return apply_multiple(cpu::rounding_op, {weights, targets, scales, biases, shares},
                        make_attributes(grid));
}

}  // namespace lazulite
