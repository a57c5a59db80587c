#pragma once

#include "runtime/backend.h"

// Kernels rely on a bool being 0 or 1, but a view of other data as bool keeps its bytes. Ops that
// only move elements carry such bytes along, and the others are given a copy of zeros and ones.
namespace lazulite {

inline bool has_raw_bools(const Tensor& tensor) {
  return tensor.dtype == Dtype::Bool && tensor.storage->has_raw_bools;
}

// Whether the call takes such bytes or makes them, and so must go through `launch_with_raw_bools`.
inline bool involves_raw_bools(const Call& call) {
  for (const Tensor* input : call.inputs) {
    if (has_raw_bools(*input)) return true;
  }
  return call.op == Op::View && call.output().dtype == Dtype::Bool;
}

void launch_with_raw_bools(Backend& backend, const Program& program, const Call& call);

}  // namespace lazulite
