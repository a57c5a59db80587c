#include "runtime/raw_bools.h"

#include <vector>

namespace lazulite {
namespace {

bool keeps_bytes(const Program& program, Op op) {
  if (program.code.empty()) return only_moves_elements(op);
  return program.code.size() == 1 && program.code[0].op == Op::Copy;
}

Tensor plain_bools(Backend& backend, const Tensor& bools) {
  Tensor bytes = bools, result(Type{Dtype::Bool, bools.shape});
  bytes.dtype = Dtype::UInt8;
  Program cast;
  cast.code.push_back({Op::Cast, Dtype::Bool, 1, {0}});
  cast.outputs.push_back(1);
  const Tensor* const inputs[] = {&bytes};
  Tensor* const outputs[] = {&result};
  backend.run(cast, {Op::Cast, nullptr, inputs, outputs});
  return result;
}

}  // namespace

void launch_with_raw_bools(Backend& backend, const Program& program, const Call& call) {
  const bool moves = keeps_bytes(program, call.op);
  std::vector<Tensor> copies(call.inputs.size());
  std::vector<const Tensor*> inputs(call.inputs.begin(), call.inputs.end());
  for (size_t i = 0; i < inputs.size() && !moves; ++i) {
    if (has_raw_bools(*inputs[i])) inputs[i] = &(copies[i] = plain_bools(backend, *inputs[i]));
  }
  const Call plain{call.op, call.attributes, inputs, call.outputs, call.expendable};
  program.code.empty() ? backend.run(plain) : backend.run(program, plain);
  for (const Tensor* output : call.outputs) {
    if (moves && output->dtype == Dtype::Bool) output->storage->has_raw_bools = true;
  }
}

}  // namespace lazulite
