#include "metal/device.h"
#include "metal/kernels.h"

namespace lazulite {
namespace metal {
namespace {

bool is_beyond_metal(Dtype dtype) { return dtype == Dtype::Float64 || is_complex(dtype); }

bool has_dtype_beyond_metal(const Call& call) {
  return std::ranges::any_of(call.inputs, is_beyond_metal, &Tensor::dtype) ||
         std::ranges::any_of(call.outputs, is_beyond_metal, &Tensor::dtype);
}

constexpr bool is_factorisation(Op op) { return op == Op::LuFactor || op == Op::SolveTriangular; }

// A threadgroup's memory holds a whole head for each of its SIMD groups.
bool has_too_wide_heads(const Call& call) {
  constexpr int64_t kWidestHead = 768;
  return std::max(call.input(1).size(-1), call.input(2).size(-1)) > kWidestHead;
}

// A threadgroup's registers hold whole columns of a state.
bool has_too_tall_state(const Call& call) {
  constexpr int64_t kMostFeatures = 1024;
  return (call.op == Op::Recurrence || call.op == Op::RecurrenceBackward) &&
         call.input(0).size(-1) > kMostFeatures;
}

bool suits_its_kernel(const Call& call) {
  if (has_too_tall_state(call)) return false;
  if (call.op == Op::PagedAttention && has_too_wide_heads(call)) return false;
  if (only_moves_elements(call.op)) return true;
  if (call.op == Op::Arange && !is_whole_progression(call.arguments<args::Arange>())) return false;
  return !has_dtype_beyond_metal(call);
}

// The GPU cannot write over memory that it could only read through a copy.
Call for_gpu(Call call) {
  gpu();
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (call.is_expendable(i) && !pages_around(*call.input(i).storage)) {
      call.expendable &= ~(uint64_t{1} << i);
    }
  }
  return call;
}

// The CPU reads the same memory, once the GPU has written it.
Backend& fall_back() {
  ++counters().fallbacks;
  return cpu_backend();
}

class MetalBackend final : public Backend {
 public:
  MetalBackend() {
#define PRIMITIVE(id, name, arity, kind, family)                          \
  if constexpr (has_kernel(Primitive::kind) && !is_factorisation(Op::id)) \
    set_kernel(Op::id, metal::family);
#include "graph/primitives.def"
#undef PRIMITIVE
  }

  void run(const Call& call) override {
    const Kernel kernel = kernels_[static_cast<size_t>(call.op)];
    if (!kernel || !suits_its_kernel(call)) return fall_back().run(call);
    kernel(for_gpu(call));
  }

  void run(const Program& program, const Call& call) override {
    if (has_dtype_beyond_metal(call) ||
        std::ranges::any_of(program.code, is_beyond_metal, &Program::Instruction::dtype)) {
      return fall_back().run(program, call);
    }
    run_program(program, for_gpu(call));
  }

  void flush() override { commit_batch(); }
  void synchronize() override { wait_for_all_batches(); }
  void set_kernel(Op op, Kernel kernel) override { kernels_[static_cast<size_t>(op)] = kernel; }

 private:
  Kernel kernels_[kMaxPrimitives] = {};
};

}  // namespace
}  // namespace metal

Backend& gpu_backend() {
  static Backend* gpu = new metal::MetalBackend;
  return *gpu;
}

}  // namespace lazulite
