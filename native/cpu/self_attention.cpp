#include "cpu/self_attention.h"

#include "cpu/attention_loops.h"
#include "cpu/gemm.h"
#include "runtime/interrupt.h"
#include "runtime/thread_pool.h"

namespace lazulite::cpu::attending {
namespace {

// Past this many, a head's keys and values should be taken in chunks that stay in the cache.
constexpr int64_t kMostPositions = 512;

Matrix head_of(const Tensor& tensor, int64_t sequence, int64_t head) {
  return matrix_at(tensor, sequence * tensor.stride(0) + head * tensor.stride(1));
}

// A head's rows lie too far apart, and end too soon, for the CPU to foresee them.
void prefetch(const Matrix& head) {
  const int64_t bytes = head.columns * size_of(head.dtype);
  for (int64_t row = 0; row < head.rows; ++row) {
    for (int64_t at = 0; at < bytes; at += kCacheLine)
      __builtin_prefetch(head.at(row, 0) + at, 0, 2);
  }
}

}  // namespace

bool is_short_self_attention(const Call& call) {
  const auto& settings = call.arguments<args::Attention>();
  if (settings.causal || settings.window > 0 || settings.softcap != 0 || call.inputs.size() > 3)
    return false;
  const int64_t positions = call.input(0).size(2), lanes = loops().attention.single.lanes;
  // A lone position is also the first step of causal attention, whose bits it must have.
  return positions > 1 && positions <= kMostPositions &&
         std::ranges::all_of(call.inputs, [&](const Tensor* input) {
           return input->dtype == Dtype::Float32 && input->size(2) == positions &&
                  input->stride(3) == 1 && input->size(3) % lanes == 0;
         });
}

void short_self_attention(const Call& call) {
  const Tensor &q = call.input(0), &k = call.input(1), &v = call.input(2);
  const int64_t heads = q.size(1), group = heads / k.size(1), positions = q.size(2);
  Tensor& result = call.output();
  // Heads that were split from one matrix are about to be joined, which then copies nothing.
  if (q.stride(1) < q.stride(2)) {
    result.strides[1] = result.size(3);
    result.strides[2] = heads * result.size(3);
  }
  const AttentionLoops<float>& kernels = loops().attention.single;
  const float scale = call.arguments<args::Attention>().scale;
  const auto whole_head = [&](int64_t index) -> WholeHead {
    const int64_t sequence = index / heads, head = index % heads;
    return {head_of(result, sequence, head), head_of(q, sequence, head),
            head_of(k, sequence, head / group), head_of(v, sequence, head / group), scale};
  };
  const int64_t work = positions * positions * (q.size(3) + v.size(3) + 16) / 16;
  parallel_ranges(q.size(0) * heads, work, [&](int64_t begin, int64_t end) {
    const Scratch<float> room((q.size(3) + positions) * 2 * kernels.lanes);
    InterruptPacer pacer;
    for (int64_t index = begin; index < end; ++index) {
      pacer.advance(work);
      const WholeHead next = whole_head(std::min(index + 1, end - 1));
      for (const Matrix& part : {next.queries, next.keys, next.values, next.result}) prefetch(part);
      kernels.attend_to_all(whole_head(index), room.data());
    }
  });
}

}  // namespace lazulite::cpu::attending
