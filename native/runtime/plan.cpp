#include "runtime/plan.h"

#include <unordered_map>

#include "graph/arguments.h"
#include "graph/lock.h"
#include "runtime/evaluator.h"
#include "runtime/launch.h"
#include "runtime/schedule.h"

namespace lazulite {
namespace {

void prefetch(const void* start, size_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(start);
  for (uintptr_t line = first / 64 * 64; line < first + bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(line));
}

bool any_traced(const Arrays& arrays) {
  return std::ranges::any_of(arrays, &Value::is_traced, &Array::value);
}

}  // namespace

Plan::Plan(const Arrays& inputs, const Arrays& outputs)
    : recipe_(inputs, outputs), captures_tracers_(any_traced(recipe_.constants())) {
  for (const Array& input : inputs) input_types_.push_back(input.type());
  for (const Array& output : outputs) output_types_.push_back(output.type());
  if (captures_tracers_) return;
  eval(recipe_.constants());
  lay_out_steps();
  plan_memory();
}

// Schedules a private copy of the graph, in which nothing but the outputs is held from outside.
void Plan::lay_out_steps() {
  std::unordered_map<uint64_t, size_t> slots;
  const auto slot_of = [&](uint64_t id, const Tensor& tensor) {
    const auto [known, is_new] = slots.try_emplace(id, initial_slots_.size());
    if (is_new) initial_slots_.push_back(tensor);
    return known->second;
  };

  Arrays inputs;
  for (const Type& type : input_types_) {
    inputs.push_back(apply(Op::Placeholder, {}, args::Placeholder{type.shape, type.dtype}));
    slot_of(inputs.back().id(), inputs.back().tensor());
  }
  const Arrays outputs = recipe_.instantiate(inputs, false);

  const GraphLock lock;
  Schedule schedule(outputs);
  work_ = schedule.work();
  for (Task task; schedule.next(task);) {
    const Node& node = task.node();
    if (node.op == Op::Placeholder) continue;
    Step step{node.op, node.stream.device, node.attributes, task.program, {}, {}, 0, {}};
    for (const Value* input : task.inputs) step.inputs.push_back(slot_of(input->id, input->tensor));
    for (const Value* output : task.outputs) {
      step.outputs.push_back(slot_of(output->id, output->tensor));
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      step.outputs.push_back(slot_of(node.id + i, node.results[i]));
    }
    steps_.push_back(std::move(step));
  }
  for (const Array& output : outputs)
    output_slots_.push_back(slot_of(output.id(), output.tensor()));
}

void Plan::plan_memory() {
  std::vector<bool> needed_later(initial_slots_.size());
  for (size_t slot : output_slots_) needed_later[slot] = true;
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    for (size_t slot : step->outputs) {
      if (!needed_later[slot]) step->dead_afterwards.push_back(slot);
    }
    for (size_t i = 0; i < step->inputs.size(); ++i) {
      const size_t slot = step->inputs[i];
      if (needed_later[slot]) continue;
      needed_later[slot] = true;
      step->dead_afterwards.push_back(slot);
      if (i < 64 && std::ranges::count(step->inputs, slot) == 1)
        step->expendable |= uint64_t{1} << i;
    }
  }
}

Arrays Plan::operator()(Arrays inputs) const {
  const auto compatible = [](const Array& input, const Type& type) {
    return input.dtype() == type.dtype && input.rank() == type.rank();
  };
  if (!std::ranges::equal(inputs, input_types_, compatible)) {
    fail("compile", "The inputs differ from the traced ones in number, dtype or rank.");
  }
  const bool transformed = captures_tracers_ || any_traced(inputs);
  if (transformed || !std::ranges::equal(inputs, input_types_, {}, &Array::type)) {
    return recipe_.instantiate(inputs, transformed);
  }
  return apply_multiple(Op::Compiled, std::move(inputs), AttributesRef(this));
}

Types infer::compiled(const Query& query) {
  const Plan& plan = query.arguments<Plan>();
  const auto same = [](const Type* given, const Type& traced) { return *given == traced; };
  if (!std::ranges::equal(query.inputs, plan.input_types(), same)) {
    fail(query.name, "The inputs do not have the types for which the plan was made.");
  }
  return plan.output_types();
}

std::vector<std::string> Plan::step_names() const {
  std::vector<std::string> names;
  for (const Step& step : steps_) names.push_back(launch_name(step.op, step.program));
  return names;
}

std::unique_ptr<Replay> Plan::start(std::span<const Tensor* const> inputs) const {
  auto replay = std::make_unique<Replay>();
  replay->slots = initial_slots_;
  for (size_t i = 0; i < inputs.size(); ++i) replay->slots[i].share(*inputs[i]);
  return replay;
}

// Streaming a model's weights empties the caches, so each step would first wait for its own
// description. That is fetched in stages, each of which follows the pointers of the one before.
void Plan::prefetch_coming_steps(const Replay& replay) const {
  constexpr size_t kStage = 3;
  const size_t now = replay.next_step;
  if (now + 3 * kStage >= steps_.size()) return;
  prefetch(&steps_[now + 3 * kStage], sizeof(Step));

  const Step& later = steps_[now + 2 * kStage];
  prefetch(later.attributes.get(), 64);
  for (size_t slot : later.inputs) prefetch(&replay.slots[slot], sizeof(Tensor));
  for (size_t slot : later.outputs) prefetch(&replay.slots[slot], sizeof(Tensor));

  for (size_t slot : steps_[now + kStage].inputs)
    __builtin_prefetch(replay.slots[slot].storage.get());
}

bool Plan::step(Replay& replay) const {
  if (replay.next_step == steps_.size()) return false;
  prefetch_coming_steps(replay);
  const Step& step = steps_[replay.next_step];
  SmallVector<const Tensor*, 8> inputs;
  SmallVector<Tensor*, 4> outputs;
  for (size_t slot : step.inputs) inputs.push_back(&replay.slots[slot]);
  for (size_t slot : step.outputs) {
    // An earlier, failed attempt may have left memory here.
    replay.slots[slot].storage.reset();
    outputs.push_back(&replay.slots[slot]);
  }

  launch(step.device, step.program,
         {step.op, step.attributes.get(), inputs, outputs, step.expendable});
  ++replay.next_step;
  for (size_t slot : step.dead_afterwards) replay.slots[slot].storage.reset();
  return true;
}

void Plan::finish(Replay& replay, std::span<Tensor* const> outputs) const {
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i]->share(replay.slots[output_slots_[i]]);
}

}  // namespace lazulite
