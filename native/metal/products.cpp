#include <numeric>

#include "metal/kernels.h"
#include "quant/formats.h"

namespace lazulite::metal {
namespace {

// Up to here, reading the weights once for each row beats filling a tile with padding.
constexpr int64_t kFewRows = 4;
constexpr int64_t kRowColumns = int64_t{kColumnsTogether} * kMostSimdGroups;

// The offset of the matrix that the last input of a call chooses for each row of this shape.
Tensor picks_of(const Call& call, const Dims& shape, int64_t count, int64_t stride) {
  const Tensor picks = Tensor::allocated(Dtype::Int64, {product(shape)});
  add_offsets(picks, shape, *call.inputs.back(), {call.op, 0, count, stride}, true);
  return picks;
}

// A product's operands as batches of lines. The right one need have no memory.
class Operands {
 public:
  Operands(const Call& call, Tensor a, const Tensor& b) : left(std::move(a)) {
    const bool is_gathered =
        call.op == Op::GatherMm || call.op == Op::GatherQmm || call.op == Op::GatherBlockMm;
    is_gathered ? lay_out_rows(call, b) : lay_out_matrices(call.output(), b);
    product_.right = {b.size(-1), b.stride(-1), b.stride(-2)};
    product_.depth = left.size(-1);
  }

  Tensor left;

  // Which member of a family of kernels suits them. `row` is that for one row.
  std::string kernel(const std::string& family, const char* row) const {
    return family + (order_ ? "sorted_tiles" : has_few_rows() ? row : "tiles");
  }

  // `row_width` is how many results a threadgroup of the kernel for one row computes.
  void run(Dispatch& dispatch, int64_t row_width) const {
    if (!has_matrices_) return;
    const int64_t rows = product_.left.count, columns = product_.right.count, count = batches_[0];
    const int64_t across = ceil_div(columns, kTileColumns);
    dispatch.table(batches_).value(product_);
    if (order_) {
      dispatch.read(*picks_).read(*order_);
      dispatch.run_groups(ceil_div(count, kTileRows) * across, kTileThreads);
    } else if (has_few_rows()) {
      dispatch.read(picks_ ? &*picks_ : nullptr);
      dispatch.run_groups(count * rows * ceil_div(columns, row_width), kMostThreads);
    } else {
      dispatch.run_groups(count * ceil_div(rows, kTileRows) * across, kTileThreads);
    }
  }

 private:
  bool has_few_rows() const { return product_.left.count <= kFewRows; }

  static Dims strides_in(const Dims& batch, const Tensor& operand, int64_t own_axes) {
    return operand
        .view(without_last(operand.shape, own_axes), without_last(operand.strides, own_axes))
        .strides_as(batch);
  }

  void lay_out_matrices(const Type& result, const Tensor& b) {
    Dims batch = without_last(result.shape, 2);
    // With one matrix on the right, the batch is just more rows.
    if (product(b.shape, 0, b.rank() - 2) == 1 && left.is_row_major()) {
      left = left.view({product(batch) * left.size(-2), left.size(-1)}, {left.size(-1), 1});
      std::ranges::fill(batch, 1);
    }
    batches_ = walk(batch, {strides_in(batch, left, 2), strides_in(batch, b, 2)});
    product_.left = {left.size(-2), left.stride(-2), left.stride(-1)};
  }

  // Each row is a product of its own, unless a matrix gets enough of them to sort them into tiles.
  void lay_out_rows(const Call& call, const Tensor& stack) {
    if (left.stride(-1) != 1) left = row_major(left);
    const Dims batch = without_last(call.output().shape, 1);
    batches_ = walk(batch, {strides_in(batch, left, 1), Dims(batch.size())});
    product_.left = {1, 0, 1};
    product_.has_picks = true;
    picks_ = picks_of(call, batch, stack.size(0), stack.stride(0));
    has_matrices_ = stack.size(0) > 0;
    if (picks_->size() > kFewRows * stack.size(0) && picks_->size() <= UINT32_MAX)
      order_ = sorting_places(*picks_);
  }

  Product product_{};
  std::vector<int64_t> batches_;
  std::optional<Tensor> picks_, order_;
  bool has_matrices_ = true;
};

static_assert(std::ranges::all_of(quant::kFormats, [](const quant::Format& format) {
  return format.group % kRunLength == 0 && kRunLength % (4 * format.planes) == 0;
}));

std::string decoder_of(const quant::Format& format) {
  return std::string("lazulite::quant::") + format.decoder;
}

// The kernels read the widest integers that divide a block. Only a view can start between two.
Tensor aligned_blocks(const Tensor& given, const quant::Format& format) {
  const Tensor blocks = row_major(given);
  if (reinterpret_cast<uintptr_t>(blocks.data) % std::gcd(format.bytes, 4) == 0) return blocks;
  const Tensor copy = Tensor::allocated(blocks.dtype, blocks.shape);
  copy_into(copy, blocks);
  return copy;
}

struct PackedWeights {
  Tensor blocks, scales, biases;
};

void multiply_packed(const Call& call, const quant::Format& format, bool transpose,
                     const PackedWeights& packed) {
  Tensor& result = call.output();
  result.allocate();
  // The weights as they would lie if they were unpacked.
  Tensor weights(Type{Dtype::UInt8, packed.blocks.shape});
  weights.shape.back() =
      weights.size(-1) * size_of(packed.blocks.dtype) / format.bytes * format.values;
  weights.strides = row_major_strides(weights.shape);
  if (transpose) weights = with_axis_last(weights, weights.rank() - 2);
  const Tensor& left = call.input(0);
  const Operands operands(call, left.stride(-1) == 1 ? left : row_major(left), weights);

  Dispatch dispatch(
      builtin(operands.kernel("multiply_packed_", transpose ? "row_along" : "row_across"),
              {result.dtype, packed.scales.dtype, decoder_of(format)}));
  dispatch.read(operands.left).read(packed.blocks).read(packed.scales).read(packed.biases);
  operands.run(dispatch.write(result), transpose ? kRowColumns : int64_t{kColumnsAcross});
}

void repack(const char* kernel, const Call& call, int64_t code_count) {
  call.output().allocate();
  Dispatch(builtin(kernel, {call.arguments<args::Bits>().bits}))
      .read(row_major(call.input(0)))
      .write(call.output())
      .value(code_count / 8)
      .run_each(code_count / 8);
}

}  // namespace

void matmul(const Call& call) {
  const Tensor& right = call.input(1);
  Tensor& result = call.output();
  result.allocate();
  const Operands operands(call, call.input(0), right);
  const bool is_along = right.stride(-2) == 1;
  Dispatch dispatch(builtin(operands.kernel("multiply_", is_along ? "row_along" : "row_across"),
                            {result.dtype, right.dtype}));
  dispatch.read(operands.left).read(right).write(result);
  operands.run(dispatch, is_along ? kRowColumns : int64_t{kSimdWidth});
}

void gather_mm(const Call& call) { matmul(call); }
void gather_qmm(const Call& call) { quantized_matmul(call); }
void gather_block_mm(const Call& call) { block_matmul(call); }

void gather_mm_backward(const Call& call) {
  Tensor& sums = call.output();
  const int64_t rows = call.input(0).size(0), height = sums.size(1), width = sums.size(2);
  if (rows > UINT32_MAX) fail(name_of(call.op), "The GPU takes fewer than 2^32 rows. Use the CPU.");
  const Tensor picks = picks_of(call, {rows}, sums.size(0), 1);
  const Tensor order = rows ? sorting_places(picks) : picks;
  sums.allocate();
  Dispatch(builtin("pool_outer_products", {sums.dtype}))
      .read(row_major(call.input(0)))
      .read(row_major(call.input(1)))
      .write(sums)
      .value(Product{{height, 1, height}, {width, 1, width}, rows, true})
      .read(picks)
      .read(order)
      .run_groups(sums.size(0) * ceil_div(height, kTileRows) * ceil_div(width, kTileColumns),
                  kTileThreads);
}

void quantized_matmul(const Call& call) {
  const auto& settings = call.arguments<args::QuantizedMatmul>();
  const Tensor& scales = call.input(2);
  const bool is_affine = call.input(3).dtype != Dtype::UInt8;
  multiply_packed(call, *quant::packed_format(settings.bits, settings.group_size, is_affine),
                  settings.transpose,
                  {row_major(call.input(1)), row_major(scales), row_major(call.input(3))});
}

void block_matmul(const Call& call) {
  const auto& settings = call.arguments<args::BlockMatmul>();
  const quant::Format& format = *quant::gguf_format(settings.type);
  const Tensor blocks = aligned_blocks(call.input(1), format);
  // They also fill the slots of the scales and the biases, which are not read.
  multiply_packed(call, format, settings.transpose, {blocks, blocks, blocks});
}

void expand_blocks(const Call& call) {
  const quant::Format& format = *quant::gguf_format(call.arguments<args::Blocks>().type);
  Tensor& result = call.output();
  result.allocate();
  Dispatch(builtin("expand_packed", {decoder_of(format)}))
      .read(aligned_blocks(call.input(0), format))
      .write(result)
      .value(result.size())
      .run_each(result.size() / kRunLength);
}

void pack_bits(const Call& call) { repack("pack_codes", call, call.input(0).size()); }
void unpack_bits(const Call& call) { repack("unpack_codes", call, call.output().size()); }

void convolution(const Call& call) {
  constexpr int64_t kFewFilters = 4;
  const auto& geometry = call.arguments<args::Convolution>();
  const Tensor input = row_major(call.input(0)), weight = row_major(call.input(1));
  Tensor& result = call.output();
  result.allocate();
  std::vector<ConvolutionAxis> axes;
  for (int64_t i = 0; i < input.rank() - 2; ++i) {
    axes.push_back({input.size(i + 1), weight.size(i + 1), result.size(i + 1), geometry.stride[i],
                    geometry.padding_low[i], geometry.kernel_dilation[i],
                    geometry.input_dilation[i]});
  }
  const Convolution sizes{.axis_count = input.rank() - 2,
                          .is_flipped = geometry.flip,
                          .pixels = product(result.shape, 0, result.rank() - 1),
                          .taps = product(weight.shape, 1, weight.rank() - 1),
                          .groups = geometry.groups,
                          .channels = weight.size(-1),
                          .filters = weight.size(0) / geometry.groups};

  const bool is_direct = sizes.filters <= kFewFilters;
  Dispatch dispatch(builtin(is_direct ? "convolve_directly" : "convolve_tiles", {result.dtype}));
  dispatch.read(input).read(weight).write(result).table(axes).value(sizes);
  if (is_direct) return dispatch.run_each(result.size());
  const int64_t tiles = ceil_div(sizes.pixels, kTileRows) * ceil_div(sizes.filters, kTileColumns);
  dispatch.run_groups(sizes.groups * tiles, kTileThreads);
}

}  // namespace lazulite::metal
