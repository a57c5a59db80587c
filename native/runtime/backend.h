#pragma once

#include "graph/primitive.h"
#include "graph/stream.h"

namespace lazulite {

// Elementwise ops that run in one pass over memory. Values are numbered: the call's inputs first,
// then the result of each instruction. Every result has the outputs' shape, and is rounded to its
// dtype, so that fusion changes no bit.
struct Program {
  struct Instruction {
    Op op;
    Dtype dtype;
    uint8_t arity;
    uint8_t operands[3];
  };
  // With three operands each, that leaves the inputs few enough for `Call::expendable`.
  static constexpr size_t kMaxInstructions = 30;

  SmallVector<Instruction, 4> code;
  SmallVector<uint8_t, 4> outputs;
};

// One run of a kernel. The outputs arrive with their types set, and the kernel gives them memory.
// It must do all that can fail before it writes over a donated input.
struct Call {
  Op op;
  const Attributes* attributes;
  std::span<const Tensor* const> inputs;
  std::span<Tensor* const> outputs;
  // Bit i is set if nothing will read input i after this call.
  uint64_t expendable = 0;

  const Tensor& input(size_t index) const { return *inputs[index]; }
  Tensor& output(size_t index = 0) const { return *outputs[index]; }
  template <typename Fields>
  const Fields& arguments() const {
    return attributes->as<Fields>();
  }

  bool is_expendable(size_t index) const { return index < 64 && (expendable >> index & 1); }

  // Whether `result` may take over the memory of input `index`, element for element.
  bool can_donate(size_t index, const Tensor& result) const {
    const Tensor& donor = input(index);
    // A small view would keep the whole of a large block alive.
    return is_expendable(index) && donor.storage->is_exclusive() &&
           size_of(donor.dtype) == size_of(result.dtype) && donor.size() == result.size() &&
           donor.is_row_major() && donor.storage->bytes <= 2 * static_cast<size_t>(donor.bytes());
  }

  // Gives `result` row-major memory, that of input `index` if it can; says whether it did.
  bool donate_or_allocate(size_t index, Tensor& result) const {
    const bool donated = can_donate(index, result);
    if (donated) {
      result.share(input(index), row_major_strides(result.shape));
    } else {
      result.allocate();
    }
    return donated;
  }
};

// The elementwise op that a reduction, a scan or a scatter repeats.
inline Op combiner_of(Op op) {
  switch (op) {
    case Op::Sum:
    case Op::CumSum:
    case Op::ScatterAdd:
      return Op::Add;
    case Op::Prod:
    case Op::CumProd:
    case Op::ScatterProd:
      return Op::Multiply;
    case Op::Max:
    case Op::Any:
    case Op::ArgMax:
    case Op::CumMax:
    case Op::ScatterMax:
      return Op::Maximum;
    case Op::LogCumSumExp:
      return Op::LogAddExp;
    default:
      return Op::Minimum;
  }
}

inline bool only_moves_elements(Op op) {
  return primitive(op).kind == Primitive::View || op == Op::Contiguous || op == Op::SliceUpdate ||
         op == Op::DynamicSliceUpdate || op == Op::Concatenate || op == Op::Gather ||
         op == Op::Scatter;
}

constexpr bool has_kernel(Primitive::Kind kind) {
  return kind == Primitive::View || kind == Primitive::Compute;
}

// What a device must provide. All of them work on the same memory. The right operand of a float32
// matmul may arrive in a half type, since the scheduler skips that cast.
class Backend {
 public:
  using Kernel = void (*)(const Call&);

  virtual ~Backend() = default;
  virtual void run(const Call& call) = 0;
  virtual void run(const Program& program, const Call& call) = 0;
  static constexpr size_t kMostTogether = 4;
  // Quantized products with one left operand, none of which needs another's result. Either none
  // is gathered, or all are, by the same indices.
  virtual void run_together(std::span<const Call> calls) {
    for (const Call& call : calls) run(call);
  }
  // Starts all that it has been given.
  virtual void flush() {}
  // Waits until all that it was given is finished and visible to the other devices.
  virtual void synchronize() = 0;
  // Supplies the kernel of a primitive that was registered at run time.
  virtual void set_kernel(Op op, Kernel kernel) = 0;
};

Backend& cpu_backend();
Backend& gpu_backend();
inline Backend& backend_for(Device device) {
  return device.type == DeviceType::cpu ? cpu_backend() : gpu_backend();
}

}  // namespace lazulite
