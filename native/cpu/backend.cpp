#include "cpu/kernels.h"
#include "cpu/quantized.h"
#include "runtime/interrupt.h"

namespace lazulite {
namespace {

// An input that may be donated must not be in use for reading either.
void wait_for_gpu(const Call& call) {
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    call.input(i).storage->wait_for_gpu(call.is_expendable(i));
  }
}

class CpuBackend final : public Backend {
 public:
  CpuBackend() {
#define PRIMITIVE(id, name, arity, kind, family) \
  if constexpr (has_kernel(Primitive::kind)) set_kernel(Op::id, cpu::family);
#include "graph/primitives.def"
#undef PRIMITIVE
  }

  void run(const Call& call) override {
    const Kernel kernel = kernels_[static_cast<size_t>(call.op)];
    if (!kernel) fail(name_of(call.op), "It has no CPU kernel.");
    wait_for_gpu(call);
    // A registered kernel may run the embedder's code, through which `Interrupted` cannot pass.
    if (call.op >= Op::FirstRegistered) return kernel(call);
    InterruptWatch watch({&call, 1});
    kernel(call);
  }

  void run(const Program& program, const Call& call) override {
    wait_for_gpu(call);
    InterruptWatch watch({&call, 1});
    cpu::interpret(program, call);
  }

  void run_together(std::span<const Call> calls) override {
    for (const Call& call : calls) wait_for_gpu(call);
    InterruptWatch watch(calls);
    if (!cpu::try_products_together(calls)) Backend::run_together(calls);
  }

  // Every call is finished when it returns.
  void synchronize() override {}

  void set_kernel(Op op, Kernel kernel) override { kernels_[static_cast<size_t>(op)] = kernel; }

 private:
  Kernel kernels_[kMaxPrimitives] = {};
};

}  // namespace

Backend& cpu_backend() {
  static Backend* cpu = new CpuBackend;
  return *cpu;
}

}  // namespace lazulite
