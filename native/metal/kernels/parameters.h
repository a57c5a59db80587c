#pragma once

// The arguments that the host passes by value. Both sides compile this file, so they agree on the
// layout. Strides are counted in elements.

enum : int32_t {
  kSimdWidth = 32,
  // No kernel asks for more: every Apple GPU allows this many, whatever registers it needs.
  kMostThreads = 256,
  kMostSimdGroups = kMostThreads / kSimdWidth,

  kTileRows = 32,
  kTileColumns = 64,
  kTileDepth = 32,
  kTileThreads = 128,

  // The results that one SIMD group computes in a product of one row.
  kColumnsTogether = 4,
  // The quantized weights that a thread decodes at a time. Every format's groups are whole runs.
  kRunLength = 16,
  // The results that one threadgroup computes when one row meets quantized weights as they lie.
  kColumnsAcross = 128,
  kSortBlock = 1024,
};

// Indices of any integer dtype are read through this, which spares a kernel for each.
struct IndexType {
  int32_t bytes, is_signed;
};

struct IndexList {
  IndexType type;
  int64_t stride;
};

struct IndexedAxis {
  IndexType type;
  int64_t size, stride, is_first;
};

struct BlockAxis {
  int64_t size, block_size, stride;
};

struct Block {
  IndexList starts;
  int64_t axis_count, is_in_source;
};

struct Transposition {
  int64_t rows, columns, column_stride;
};

// A row-major (outer, length, inner) array, whose middle axis is cut into chunks.
struct Fold {
  int64_t outer, length, inner, chunk, chunk_count;
};

struct Scan {
  int64_t outer, length, inner, is_reversed, is_inclusive;
};

struct Ordering {
  int64_t rows, length, run;
};

struct Progression {
  int64_t count, start, step;
};

struct Norm {
  int64_t rows, width, rows_per_group;
  float eps;
  int32_t is_centered, has_weight, has_bias;
};

// A number with twice a float's digits, as an unevaluated sum.
struct TwoFloats {
  float high, low;
};

struct Rotation {
  IndexList positions;
  TwoFloats turns_per_radian;
  int64_t rows, rows_per_sequence, steps, width, stride, pairs, is_traditional;
};

// An operand of a product, as lines that run along the summed axis.
struct Lines {
  int64_t count, stride, depth_stride;
};

struct Product {
  Lines left, right;
  int64_t depth, has_picks;
};

struct ConvolutionAxis {
  int64_t input_size, tap_count, output_size, stride, padding, tap_dilation, input_dilation;
};

// Channels and filters are those of one group.
struct Convolution {
  int64_t axis_count, is_flipped, pixels, taps, groups, channels, filters;
};

struct HeadStrides {
  int64_t sequence, head, step, feature;
};

enum : int32_t { kNoMask, kBooleanMask, kAdditiveMask };

struct Attention {
  int64_t heads, group, steps, keys, width, value_width, window, sink_stride;
  HeadStrides q, k, v, cotangent, mask;
  IndexList lengths;
  float scale, softcap;
  int32_t is_causal, mask_kind, has_sinks, has_lengths;
};

// The strides of `k` and `v` count slots as steps, and those of `q` count tokens.
struct PagedAttention {
  int64_t heads, group, width, value_width, window, sink_stride;
  int64_t row_count, pages_per_row, page_count, page_shift;
  // How many features the first of a key's two runs of codes has, or 0 if it has one run.
  int64_t lead;
  HeadStrides q, k, v;
  float scale, softcap;
  int32_t has_sinks;
};

// Each key head serves `group` heads, whose states are `features` by `width`.
struct Recurrence {
  int64_t steps, heads, group, features, width;
  HeadStrides q, k, v, decay, rate;
  int32_t has_rate, decays_by_feature;
};

struct CausalConvolution {
  int64_t sequences, steps, channels, taps;
};

// Which kind of index paged attention found out of range.
enum : int32_t { kBadRow, kBadPosition, kBadPage };

// What attention's backward pass keeps of one query's softmax.
struct QuerySummary {
  float shift, reciprocal, expected;
};
