#pragma once

#include "base/layout.h"
#include "graph/arguments.h"
#include "metal/dispatch.h"
#include "runtime/views.h"

// The host's side of each kernel: it picks a variant, lays out the arguments and queues the work.
namespace lazulite::metal {

#define PRIMITIVE(id, name, arity, kind, family) void family(const Call& call);
#include "graph/primitives.def"
#undef PRIMITIVE

void run_program(const Program& program, const Call& call);

// Both have one shape and one dtype, and do not overlap.
void copy_into(const Tensor& target, const Tensor& source);
inline constexpr Views kViews{copy_into};
inline Tensor row_major(const Tensor& tensor) { return kViews.row_major(tensor); }

// The unsigned type that moves elements of `dtype`.
inline Dtype word_for(Dtype dtype) {
  return dispatch_size(size_of(dtype), []<typename Word>() { return dtype_of<Word>; });
}

inline IndexType index_type(const Tensor& indices) {
  return {static_cast<int32_t>(size_of(indices.dtype)), kind_of(indices.dtype) == 'i'};
}

// For one index for all, or a vector of them.
inline IndexList index_list(const Tensor& indices) {
  return {index_type(indices), indices.size() > 1 ? indices.stride(0) : 0};
}

// The threads that share out `count` items: whole SIMD groups, and a few items for each thread.
inline int64_t team_for(int64_t count, int64_t items_per_thread = 4) {
  return std::clamp<int64_t>(round_up(count / items_per_thread, kSimdWidth), kSimdWidth,
                             kMostThreads);
}

// The functor in kernels/operations.h that an elementwise op applies, or that a reduction, a scan
// or a scatter repeats.
std::string operation_of(Op op);

// Sums the rows of a row-major matrix into `result`, which has its memory.
void sum_rows_into(const Tensor& result, const Tensor& matrix);

struct PickedAxis {
  Op op;
  int64_t number, size, stride;
};

// Checks `index`, broadcast to `shape`, and adds the offsets that it stands for to the int64
// `picks`.
void add_offsets(const Tensor& picks, const Dims& shape, const Tensor& index, PickedAxis axis,
                 bool is_first);

// The uint32 places that sort each row of a row-major tensor, stably.
Tensor sorting_places(const Tensor& rows);

// Whether the GPU can give the elements exactly: it has no float64 in which to count.
bool is_whole_progression(const args::Arange& arange);

}  // namespace lazulite::metal
