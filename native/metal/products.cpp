#include <numeric>

#include "metal/kernels.h"
#include "quant/formats.h"

namespace lazulite::metal {
namespace {

// Up to here, reading the weights once for each row beats filling a tile with padding.
constexpr int64_t kFewRows = 4;
constexpr int64_t kRowColumns = int64_t{kColumnsTogether} * kMostSimdGroups;

// A product's operands as batches of lines. The right one need have no memory.
struct Operands {
  Tensor left;
  Product product;
  std::vector<int64_t> batches;

  Operands(const Type& result, Tensor a, const Tensor& b) : left(std::move(a)) {
    Dims batch = without_last(result.shape, 2);
    // With one matrix on the right, the batch is just more rows.
    if (lazulite::product(b.shape, 0, b.rank() - 2) == 1 && left.is_row_major()) {
      const int64_t rows = lazulite::product(batch) * left.size(-2);
      left = left.view({rows, left.size(-1)}, {left.size(-1), 1});
      std::ranges::fill(batch, 1);
    }
    const auto batch_strides = [&](const Tensor& operand) {
      return operand.view(without_last(operand.shape, 2), without_last(operand.strides, 2))
          .strides_as(batch);
    };
    batches = walk(batch, {batch_strides(left), batch_strides(b)});
    product = {{left.size(-2), left.stride(-2), left.stride(-1)},
               {b.size(-1), b.stride(-1), b.stride(-2)},
               left.size(-1)};
  }

  bool has_few_rows() const { return product.left.count <= kFewRows; }

  void run_tiles(Dispatch& dispatch) const { run(dispatch, kTileRows, kTileColumns, kTileThreads); }
  void run_rows(Dispatch& dispatch, int64_t width) const { run(dispatch, 1, width, kMostThreads); }

 private:
  void run(Dispatch& dispatch, int64_t height, int64_t width, int64_t threads) const {
    const int64_t pieces =
        ceil_div(product.left.count, height) * ceil_div(product.right.count, width);
    dispatch.table(batches).value(product).run_groups(batches[0] * pieces, threads);
  }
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
  const Operands operands(result, left.stride(-1) == 1 ? left : row_major(left), weights);

  const char* row_kernel = transpose ? "multiply_packed_row_along" : "multiply_packed_row_across";
  Dispatch dispatch(builtin(operands.has_few_rows() ? row_kernel : "multiply_packed_tiles",
                            {result.dtype, packed.scales.dtype, decoder_of(format)}));
  dispatch.read(operands.left).read(packed.blocks).read(packed.scales).read(packed.biases);
  dispatch.write(result);
  if (!operands.has_few_rows()) return operands.run_tiles(dispatch);
  operands.run_rows(dispatch, transpose ? kRowColumns : int64_t{kColumnsAcross});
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
  const Operands operands(result, call.input(0), right);
  const bool is_along = right.stride(-2) == 1;
  const char* row_kernel = is_along ? "multiply_row_along" : "multiply_row_across";
  Dispatch dispatch(builtin(operands.has_few_rows() ? row_kernel : "multiply_tiles",
                            {result.dtype, right.dtype}));
  dispatch.read(operands.left).read(right).write(result);
  if (!operands.has_few_rows()) return operands.run_tiles(dispatch);
  operands.run_rows(dispatch, is_along ? kRowColumns : int64_t{kSimdWidth});
}

void quantized_matmul(const Call& call) {
  const auto& settings = call.arguments<args::QuantizedMatmul>();
  const Tensor& scales = call.input(2);
  const bool is_affine = scales.dtype != Dtype::UInt8;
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
