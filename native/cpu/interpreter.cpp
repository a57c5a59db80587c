#include <optional>

#include "cpu/kernels.h"
#include "cpu/strided.h"

// Runs a program over one block of elements at a time, so that intermediate results stay in the
// first-level cache. Each instruction is a call to a vectorized loop.
namespace lazulite::cpu {
namespace {

constexpr int64_t kMaxBlock = 512;
constexpr int64_t kCacheBytes = 24 << 10;
constexpr int64_t kStackRegisterBytes = 32 << 10;

// Where the current block of a value is.
struct Place {
  enum Kind : uint8_t {
    Memory,    // in a row-major input or output
    Register,  // in the thread's scratch
  };
  Kind kind;
  // How far it moves with each element: 0 for a register.
  int64_t element_bytes;
  std::byte* memory;
  int64_t register_index;
};

struct Step {
  Loop loop;
  uint8_t result;
  uint8_t operands[3];
};

// A strided or broadcast input.
struct Fetch {
  uint8_t place;
  const Tensor* source;
  Layout<1> layout;

  // The elements from `start`: where they lie if they are contiguous, else gathered into `buffer`.
  std::byte* block(int64_t start, int64_t count, std::byte* buffer) const {
    const int64_t bytes = size_of(source->dtype), stride = layout.inner_stride(0);
    std::byte* address = buffer;
    layout.for_each_run(start, start + count, [&](int64_t position, auto offsets, int64_t length) {
      if (length == count && stride == 1) {
        address = source->at(offsets[0]);
      } else {
        copy_run(buffer + (position - start) * bytes, 1, source->at(offsets[0]), stride, length,
                 bytes);
      }
    });
    return address;
  }
};

class Interpreter {
 public:
  Interpreter(const Program& program, const Call& call)
      : program_(program), call_(call), shape_(call.output().shape), size_(product(shape_)) {
    find_last_uses();
    for (const Tensor* input : call.inputs) add_input(*input);
    give_outputs_memory();
    for (size_t i = 0; i < program.code.size(); ++i) add_instruction(i);
    const int64_t live_blocks = places_.size();
    while (block_ > 128 &&
           live_blocks * block_ * std::max<int64_t>(widest_element_, 4) > kCacheBytes)
      block_ /= 2;
    if (!fetches_.empty()) fit_block_to_rows(fetches_[0].layout.shape.back());
  }

  void run() const {
    const int64_t blocks = ceil_div(size_, block_);
    // Registers are set aside before anything is written, since a donated input cannot be restored.
    const int64_t register_bytes = round_up(std::min(size_, block_) * widest_element_, 64);
    const int64_t piece_bytes = register_count_ * register_bytes;
    const int64_t pieces = piece_count(blocks, block_ * cost_);
    std::optional<Scratch<std::byte>> large;
    if (piece_bytes > kStackRegisterBytes) large.emplace(piece_bytes * pieces);

    parallel_for(pieces, [&](int64_t piece) {
      alignas(64) std::byte own[kStackRegisterBytes];
      run_range(blocks * piece / pieces * block_,
                std::min(blocks * (piece + 1) / pieces * block_, size_),
                large ? large->data() + piece * piece_bytes : own, register_bytes);
    });
  }

 private:
  // A block that lies within one row of a broadcast input, such as a bias, needs no copy of it.
  void fit_block_to_rows(int64_t length) {
    const int64_t fitting = length / ceil_div(length, block_);
    if (fitting >= block_ / 2 && fitting % 16 == 0 && length % fitting == 0) block_ = fitting;
  }

  size_t input_count() const { return call_.inputs.size(); }

  Dtype dtype_of_value(size_t value) const {
    return value < input_count() ? call_.input(value).dtype
                                 : program_.code[value - input_count()].dtype;
  }

  void find_last_uses() {
    last_use_.resize(input_count() + program_.code.size());
    for (size_t i = 0; i < program_.code.size(); ++i) {
      const Program::Instruction& instruction = program_.code[i];
      for (int n = 0; n < instruction.arity; ++n) last_use_[instruction.operands[n]] = i;
    }
  }

  // An output may take over an input that no later instruction reads.
  void give_outputs_memory() {
    uint64_t taken = 0;
    for (size_t n = 0; n < program_.outputs.size(); ++n) {
      Tensor& output = call_.output(n);
      const size_t written_at = program_.outputs[n] - input_count();
      size_t donor = 0;
      while (donor < input_count() && ((taken >> donor & 1) || last_use_[donor] > written_at ||
                                       !call_.can_donate(donor, output))) {
        ++donor;
      }
      if (donor < input_count()) {
        output.share(call_.input(donor), row_major_strides(shape_));
        taken |= uint64_t{1} << donor;
      } else {
        output.allocate();
      }
    }
  }

  uint8_t add_place(Place place) {
    places_.push_back(place);
    return static_cast<uint8_t>(places_.size() - 1);
  }

  uint8_t add_memory(const Tensor& tensor) {
    return add_place({Place::Memory, size_of(tensor.dtype), tensor.data, 0});
  }

  uint8_t add_register(Dtype dtype) {
    widest_element_ = std::max(widest_element_, size_of(dtype));
    return add_place({Place::Register, 0, nullptr, register_count_++});
  }

  // A register that no value needs any more, if there is one.
  uint8_t take_register(Dtype dtype) {
    if (free_registers_.empty()) return add_register(dtype);
    widest_element_ = std::max(widest_element_, size_of(dtype));
    const uint8_t place = free_registers_.back();
    free_registers_.pop_back();
    return place;
  }

  void add_input(const Tensor& input) {
    if (input.size() == size_ && input.is_row_major())
      return place_of_.push_back(add_memory(input));
    if (input.size() == 1) return add_constant(input);

    Layout<1> layout(shape_, {input.strides_as(shape_)});
    const int64_t stride = std::abs(layout.inner_stride(0));
    if (layout.shape.size() == 1 && stride == 0) return add_constant(input);
    // Transposed inputs and very short rows are far quicker to copy whole than to read in runs.
    const bool is_awkward = (stride >= 8 && input.size() == size_) || layout.shape.back() < 8;
    if (is_awkward && size_ > kMaxBlock) {
      copies_.push_back(row_major(input.broadcast_to(shape_)));
      return place_of_.push_back(add_memory(copies_.back()));
    }
    place_of_.push_back(add_register(input.dtype));
    fetches_.push_back({place_of_.back(), &input, std::move(layout)});
    ++cost_;
  }

  void add_constant(const Tensor& input) {
    place_of_.push_back(add_register(input.dtype));
    constants_.push_back({place_of_.back(), &input});
  }

  uint8_t place_result(size_t value, Dtype dtype) {
    for (size_t n = 0; n < program_.outputs.size(); ++n) {
      if (program_.outputs[n] == value) return add_memory(call_.output(n));
    }
    return take_register(dtype);
  }

  void add_step(Loop loop, uint8_t result, uint8_t a, uint8_t b = 0, uint8_t c = 0) {
    steps_.push_back({loop, result, {a, b, c}});
  }

  // Half types are widened, computed in float32 and rounded again, as a lone op would do.
  void add_instruction(size_t index) {
    const ElementwiseLoops& table = loops().elementwise;
    const auto& [op, dtype, arity, values] = program_.code[index];
    const Dtype operand_dtype = dtype_of_value(values[arity - 1]);
    const uint8_t result = place_result(input_count() + index, dtype);
    SmallVector<uint8_t, 8> spent;
    cost_ += cost_of(op);

    if (op == Op::Cast || op == Op::Copy) {
      add_step(table.cast(operand_dtype, dtype), result, place_of_[values[0]]);
    } else {
      uint8_t operands[3] = {};
      for (int n = 0; n < arity; ++n) {
        operands[n] = place_of_[values[n]];
        if (!is_half(dtype_of_value(values[n]))) continue;
        spent.push_back(take_register(Dtype::Float32));
        add_step(table.cast(operand_dtype, Dtype::Float32), spent.back(), operands[n]);
        operands[n] = spent.back();
      }
      const uint8_t wide = is_half(dtype) ? spent.back() : result;
      add_step(table.op(op, compute_type(operand_dtype)), wide, operands[0], operands[1],
               operands[2]);
      if (wide != result) add_step(table.cast(Dtype::Float32, dtype), result, wide);
    }

    place_of_.push_back(result);
    for (int n = 0; n < arity; ++n) {
      const uint8_t place = place_of_[values[n]];
      const bool is_temporary =
          values[n] >= input_count() && places_[place].kind == Place::Register;
      if (is_temporary && last_use_[values[n]] == index && !spent.contains(place))
        spent.push_back(place);
    }
    free_registers_.append(spent.begin(), spent.end());
  }

  // Roughly, beside an addition. It only decides how soon threads are used.
  static int64_t cost_of(Op op) {
    const Typing typing = primitive(op).typing;
    return typing == Typing::Inexact || typing == Typing::Floating || op == Op::Power ? 4 : 1;
  }

  // False for a register.
  bool prefetch_next_block(size_t place, std::byte* const* addresses) const {
    const int64_t bytes = block_ * places_[place].element_bytes;
    for (int64_t at = bytes; at < 2 * bytes; at += 64) __builtin_prefetch(addresses[place] + at);
    return bytes > 0;
  }

  void run_range(int64_t begin, int64_t end, std::byte* registers, int64_t register_bytes) const {
    std::byte* addresses[256];
    for (size_t i = 0; i < places_.size(); ++i) {
      const Place& place = places_[i];
      addresses[i] = place.kind == Place::Memory
                         ? place.memory + begin * place.element_bytes
                         : registers + place.register_index * register_bytes;
    }
    for (const auto& [place, source] : constants_) {
      copy_run(addresses[place], 1, source->data, 0, std::min(size_, block_),
               size_of(source->dtype));
    }
    const bool looks_ahead = steps_.size() > 2 && size_ >= kParallelWork;
    for (int64_t start = begin; start < end; start += block_) {
      const int64_t count = std::min(block_, end - start);
      for (const Fetch& fetch : fetches_) {
        addresses[fetch.place] = fetch.block(
            start, count, registers + places_[fetch.place].register_index * register_bytes);
      }
      // A long program leaves memory idle, so each step asks for a share of the next blocks.
      size_t next_prefetch = looks_ahead ? 0 : places_.size();
      for (const auto& [loop, result, operands] : steps_) {
        while (next_prefetch < places_.size() && !prefetch_next_block(next_prefetch++, addresses)) {
        }
        loop(addresses[result], count, addresses[operands[0]], addresses[operands[1]],
             addresses[operands[2]]);
      }
      for (size_t i = 0; i < places_.size(); ++i) addresses[i] += block_ * places_[i].element_bytes;
    }
  }

  const Program& program_;
  const Call& call_;
  const Dims& shape_;
  const int64_t size_;

  SmallVector<uint8_t, 32> last_use_;
  SmallVector<uint8_t, 32> place_of_;
  SmallVector<Place, 16> places_;
  SmallVector<uint8_t, 16> free_registers_;
  SmallVector<std::pair<uint8_t, const Tensor*>, 8> constants_;
  SmallVector<Fetch, 2> fetches_;
  SmallVector<Tensor, 1> copies_;
  SmallVector<Step, 16> steps_;
  int64_t block_ = kMaxBlock;
  int64_t register_count_ = 0;
  int64_t widest_element_ = 1;
  int64_t cost_ = 0;
};

// One instruction on small, dense operands of one size is a single call of its loop.
bool run_directly(const Program& program, const Call& call) {
  constexpr int64_t kSmall = kParallelWork / 4;
  const auto& [op, dtype, arity, values] = program.code[0];
  Tensor& result = call.output();
  const int64_t size = result.size();
  if (program.code.size() > 1 || size >= kSmall || op == Op::Cast || op == Op::Copy) return false;
  const void* operands[3] = {};
  for (int n = 0; n < arity; ++n) {
    const Tensor& input = call.input(values[n]);
    if (is_half(input.dtype) || input.size() != size || !input.is_row_major()) return false;
    operands[n] = input.data;
  }
  call.donate_or_allocate(values[0], result);
  const Loop loop = loops().elementwise.op(op, call.input(values[arity - 1]).dtype);
  loop(result.data, size, operands[0], operands[1], operands[2]);
  return true;
}

}  // namespace

void interpret(const Program& program, const Call& call) {
  if (run_directly(program, call)) return;
  if (call.output().size() > 0) return Interpreter(program, call).run();
  for (Tensor* output : call.outputs) output->allocate();
}

}  // namespace lazulite::cpu
