#include "runtime/schedule.h"

#include "runtime/plan.h"

namespace lazulite {
namespace {

constexpr int64_t kLargeWork = 1 << 17;

std::atomic<bool> fusion_enabled{true};

// These can take seconds on small inputs.
bool pairs_all_elements(Op op) {
  return op == Op::Convolution || op == Op::Attention || op == Op::AttentionBackward ||
         op == Op::PagedAttention;
}

int64_t work_of(const Value& value) {
  constexpr int64_t kPerNode = 64;
  constexpr int64_t kPlenty = int64_t{1} << 32;
  const Node& node = *value.node;
  if (node.op == Op::Compiled) return node.attributes->as<Plan>().work();
  if (primitive(node.op).kind == Primitive::View) return kPerNode;
  int64_t elements = value.tensor.size();
  for (const Array& input : node.inputs) elements = std::max(elements, input.size());
  if (pairs_all_elements(node.op)) {
    const double pairs = static_cast<double>(node.inputs[0].size()) * node.inputs[1].size();
    elements = std::max(elements, static_cast<int64_t>(std::min<double>(pairs / 1024, kPlenty)));
  }
  return kPerNode + std::min(elements, kPlenty);
}

// A product widens half-precision weights as it reads them, so their cast need not be made.
bool widens_on_load(const Node& consumer, const Value& input) {
  return consumer.op == Op::Matmul && consumer.inputs[1].value() == &input &&
         input.use_count() == 1 && input.node->op == Op::Cast &&
         input.tensor.dtype == Dtype::Float32 && is_half(input.node->inputs[0].dtype());
}

template <typename Values>
size_t index_in(const Values& values, const Value* value) {
  return std::find(values.begin(), values.end(), value) - values.begin();
}

void describe_node(Value& value, Task& task) {
  task.last = &value;
  for (const Array& input : value.node->inputs) {
    task.inputs.push_back(input.value());
    task.input_uses.push_back(1);
  }
  if (value.node->results.empty()) task.outputs.push_back(&value);
}

}  // namespace

bool describe_small_lone_node(Value& value, Task& task) {
  if (value.is_ready() || value.node->finished || work_of(value) >= kLargeWork) return false;
  const Node& node = *value.node;
  if (!std::ranges::all_of(node.inputs, &Value::is_ready, &Array::value)) return false;
  describe_node(value, task);
  if (is_elementwise(node.op)) {
    const auto arity = static_cast<uint8_t>(node.inputs.size());
    task.program.code.push_back({node.op, value.tensor.dtype, arity, {0, 1, 2}});
    task.program.outputs.push_back(arity);
  }
  return true;
}

bool Schedule::is_small() const { return work_ < kLargeWork; }

bool set_fusion(bool enabled) { return fusion_enabled.exchange(enabled); }

Schedule::Schedule(std::span<const Array> roots)
    : values_(walk_graph(
          roots, [](const Value& value) { return !value.is_ready() && !value.node->finished; })),
      entries_(values_.size()) {
  for (size_t index = values_.size(); index-- > 0;) place(index);
}

bool Schedule::can_join(const Value& value, int64_t group) const {
  if (group < 0 || !is_elementwise(value.node->op) || !fusion_enabled) return false;
  const Value& last = *values_[group];
  if (!is_elementwise(last.node->op)) return widens_on_load(*last.node, value);
  return value.tensor.shape == last.tensor.shape && value.node->stream == last.node->stream &&
         entries_[group].member_count < Program::kMaxInstructions;
}

// Every consumer has been placed already, and has left its group in this entry. A node joins a
// program only if all of its consumers are in it, so no other task can come to depend on it.
void Schedule::place(int64_t index) {
  const Value& value = *values_[index];
  Entry& entry = entries_[index];
  if (!can_join(value, entry.group)) entry.group = index;
  Entry& group = entries_[entry.group];
  entry.next_member = std::exchange(group.first_member, index);
  ++group.member_count;
  entry.is_wanted_outside = entry.group == index || value.use_count() > entry.uses;
  work_ += work_of(value);

  // Only a task's last node, or a member of a program, can take in the nodes before it.
  const bool takes_in = entry.group == index || is_elementwise(values_[entry.group]->node->op);
  const int64_t offer = takes_in ? entry.group : kSeveral;
  for (const Array& input : value.node->inputs) {
    const int64_t place = place_in_walk(*input.value());
    if (place < 0) continue;
    Entry& producer = entries_[place];
    ++producer.uses;
    producer.group = producer.group == kNone || producer.group == offer ? offer : kSeveral;
  }
}

bool Schedule::next(Task& task) {
  const int64_t count = entries_.size();
  while (position_ < count && entries_[position_].group != position_) ++position_;
  if (position_ == count) return false;
  const int64_t index = position_++;

  task.last = values_[index];
  task.program.code.clear();
  task.program.outputs.clear();
  task.inputs.clear();
  task.input_uses.clear();
  task.outputs.clear();
  if (is_elementwise(task.node().op)) {
    describe_program(index, task);
    return true;
  }
  describe_node(*task.last, task);
  if (entries_[index].member_count > 1) task.inputs[1] = task.inputs[1]->node->inputs[0].value();
  return true;
}

void Schedule::describe_program(int64_t group, Task& task) const {
  SmallVector<Value*, Program::kMaxInstructions> members;
  for (int64_t i = entries_[group].first_member; i != kNone; i = entries_[i].next_member) {
    for (const Array& input : values_[i]->node->inputs) {
      if (members.contains(input.value())) continue;
      const size_t slot = index_in(task.inputs, input.value());
      if (slot == task.inputs.size()) {
        task.inputs.push_back(input.value());
        task.input_uses.push_back(0);
      }
      ++task.input_uses[slot];
    }
    if (entries_[i].is_wanted_outside) task.outputs.push_back(values_[i]);
    members.push_back(values_[i]);
  }

  const auto number_of = [&](const Value* value) {
    const size_t slot = index_in(task.inputs, value);
    return static_cast<uint8_t>(slot < task.inputs.size() ? slot : slot + index_in(members, value));
  };
  for (const Value* member : members) {
    Program::Instruction instruction{member->node->op, member->tensor.dtype, 0, {}};
    for (const Array& input : member->node->inputs) {
      instruction.operands[instruction.arity++] = number_of(input.value());
    }
    task.program.code.push_back(instruction);
  }
  for (const Value* output : task.outputs) task.program.outputs.push_back(number_of(output));
}

}  // namespace lazulite
