#include <bit>

#include "metal/kernels.h"
#include "runtime/refusals.h"

namespace lazulite::metal {
namespace {

constexpr int64_t kFewSteps = 4;

HeadStrides head_strides(const Dims& strides) {
  return {strides[0], strides[1], strides[2], strides[3]};
}

int64_t pieces(int64_t width, int64_t piece) {
  return std::max<int64_t>(ceil_div(width, piece), 1);
}

// With the arguments that every attention kernel starts with.
Dispatch over_heads(Pipeline& pipeline, const Call& call) {
  const Tensor &q = call.input(0), &k = call.input(1), &v = call.input(2);
  const auto& given = call.arguments<args::Attention>();
  const auto [mask, sinks, lengths] = given.optionals<Tensor>(call.inputs);
  Attention settings{};
  settings.heads = q.size(1);
  settings.group = q.size(1) / k.size(1);
  settings.steps = q.size(2);
  settings.keys = k.size(2);
  settings.width = q.size(3);
  settings.value_width = v.size(3);
  settings.window = given.window;
  settings.scale = static_cast<float>(given.scale);
  settings.softcap = static_cast<float>(given.softcap);
  settings.is_causal = given.causal;
  settings.has_sinks = given.has_sinks;
  settings.has_lengths = given.has_length;
  settings.q = head_strides(q.strides);
  settings.k = head_strides(k.strides);
  settings.v = head_strides(v.strides);
  if (call.op == Op::AttentionBackward) settings.cotangent = head_strides(call.input(3).strides);
  if (mask) {
    settings.mask = head_strides(mask->strides_as(q.shape));
    settings.mask_kind = mask->dtype == Dtype::Bool ? kBooleanMask : kAdditiveMask;
  }
  if (sinks) settings.sink_stride = sinks->stride(0);
  if (lengths) settings.lengths = index_list(*lengths);

  Dispatch dispatch(pipeline);
  dispatch.read(q).read(k).read(v).read(mask).read(sinks).read(lengths).value(settings);
  dispatch.fault([keys = k.size(2)](int64_t length, uint32_t) { refuse_length(length, keys); });
  return dispatch;
}

void run_over_tiles(Dispatch& dispatch, const Type& steps) {
  dispatch.run_groups(steps.size(0) * steps.size(1) * ceil_div(steps.size(2), kTileRows),
                      kTileThreads);
}

}  // namespace

void attention(const Call& call) {
  const Tensor& q = call.input(0);
  Tensor& result = call.output();
  result.allocate();
  const int64_t widest = std::max(q.size(3), result.size(3));
  if (q.size(2) <= kFewSteps && widest <= kMostThreads) {
    return over_heads(builtin("attend_row", {q.dtype, pieces(widest, kSimdWidth)}), call)
        .write(result)
        .run_groups(product(q.shape, 0, 3), kMostThreads);
  }
  Pipeline& kernel = builtin("attend_tiles", {q.dtype, pieces(result.size(3), kTileColumns)});
  run_over_tiles(over_heads(kernel, call).write(result), q);
}

void attention_backward(const Call& call) {
  const Tensor &q = call.input(0), &v = call.input(2), &cotangent = call.input(3);
  for (Tensor* output : call.outputs) output->allocate();
  const Tensor summaries =
      Tensor::allocated(Dtype::UInt8, {product(q.shape, 0, 3), sizeof(QuerySummary)});
  const int64_t tiles = pieces(q.size(3), kTileColumns);
  const int64_t value_tiles = pieces(v.size(3), kTileColumns);

  Dispatch queries = over_heads(builtin("query_gradients", {q.dtype, tiles}), call);
  run_over_tiles(queries.read(cotangent).write(summaries).write(call.output(0)), q);
  Dispatch keys = over_heads(builtin("key_gradients", {q.dtype, tiles, value_tiles}), call);
  run_over_tiles(keys.read(cotangent).read(summaries).write(call.output(1)).write(call.output(2)),
                 v);
}

void paged_attention(const Call& call) {
  const Tensor &q = call.input(0), &k = call.input(1), &v = call.input(2), &pages = call.input(3);
  const auto& given = call.arguments<args::PagedAttention>();
  const Tensor* const sinks = given.has_sinks ? &call.input(6) : nullptr;
  PagedAttention settings{};
  settings.heads = q.size(1);
  settings.group = q.size(1) / k.size(0);
  settings.width = q.size(2);
  settings.value_width = call.output().size(2);
  const bool has_two_runs = k.size(2) - settings.width > v.size(2) - settings.value_width;
  if (has_two_runs) settings.lead = settings.width - settings.value_width;
  settings.window = given.window;
  settings.row_count = pages.size(0);
  settings.pages_per_row = pages.size(1);
  settings.page_count = k.size(1) / given.page_size;
  settings.page_shift = std::countr_zero<uint64_t>(given.page_size);
  settings.q = {0, q.stride(1), q.stride(0), q.stride(2)};
  settings.k = {0, k.stride(0), k.stride(1), k.stride(2)};
  settings.v = {0, v.stride(0), v.stride(1), v.stride(2)};
  settings.scale = static_cast<float>(given.scale);
  settings.softcap = static_cast<float>(given.softcap);
  settings.has_sinks = given.has_sinks;
  if (sinks) settings.sink_stride = sinks->stride(0);
  const auto refuse = [settings](int64_t index, uint32_t which) {
    if (which == kBadRow) refuse_paging("row", index, settings.row_count);
    if (which == kBadPage) refuse_paging("page", index, settings.page_count);
    refuse_paging("position", index, settings.pages_per_row << settings.page_shift);
  };

  const Tensor table = row_major(pages);
  const Tensor rows = row_major(call.input(4)), positions = row_major(call.input(5));
  Tensor& result = call.output();
  result.allocate();
  const int64_t widest = std::max(settings.width, settings.value_width);
  Dispatch dispatch(builtin("attend_pages", {q.dtype, k.dtype, pieces(widest, kSimdWidth)}));
  dispatch.read(q).read(k).read(v).read(table).read(rows).read(positions).read(sinks);
  dispatch.value(settings).fault(refuse).write(result);
  dispatch.run_groups(q.size(0) * q.size(1), kMostThreads);
}

}  // namespace lazulite::metal
