#include "runtime/plan.h"

#include <unordered_map>

#include "graph/arguments.h"
#include "graph/lock.h"
#include "graph/tracking.h"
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

// Whether a transform or a backward pass may have to see what is done with them.
bool any_marked(const Arrays& arrays) {
  return std::ranges::any_of(arrays, [](const Array& array) {
    const Value& value = *array.value();
    return value.is_traced() || (value.is_tracked && !thread_tracking().no_grad_since);
  });
}

// Such an array is no constant even if it was detached: it is being trained, and a later call may
// need its gradient.
bool has_read_tracked_array_since(const Arrays& placeholders) {
  return !placeholders.empty() && thread_tracking().last_read > placeholders[0].id();
}

}  // namespace

Plan::Plan(const Arrays& inputs, const Arrays& outputs)
    : recipe_(inputs, outputs),
      captures_tracers_(any_marked(recipe_.constants()) || has_read_tracked_array_since(inputs)) {
  for (const Array& input : inputs) input_types_.push_back(input.type());
  for (const Array& output : outputs) output_types_.push_back(output.type());
  if (captures_tracers_) return;
  eval(recipe_.constants());
  for (const Array& constant : recipe_.returned_constants()) {
    constant.tensor().storage->is_constant = true;
  }
  lay_out_steps();
  merge_reshapes();
  group_sibling_products();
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

bool Plan::is_reshape(const Step& step) const {
  if (step.op != Op::Transpose) {
    return step.op == Op::Reshape || step.op == Op::Flatten || step.op == Op::Unflatten ||
           step.op == Op::ExpandDims || step.op == Op::Squeeze;
  }
  Dims long_axes;
  for (int64_t axis : step.attributes->as<args::Axes>().axes) {
    if (initial_slots_[step.inputs[0]].shape[axis] != 1) long_axes.push_back(axis);
  }
  return std::ranges::is_sorted(long_axes);
}

// With one token, a model's heads are split and joined by chains of views that only move axes of
// size one. Each chain becomes one step, since a step costs more than such a view does.
void Plan::merge_reshapes() {
  std::vector<int> readers(initial_slots_.size());
  for (size_t slot : output_slots_) ++readers[slot];
  for (const Step& step : steps_) {
    for (size_t slot : step.inputs) ++readers[slot];
  }
  std::vector<Step> kept;
  std::unordered_map<size_t, size_t> reshape_by_output;
  for (Step& step : steps_) {
    if (is_reshape(step)) {
      const auto earlier = reshape_by_output.find(step.inputs[0]);
      if (earlier != reshape_by_output.end() && readers[step.inputs[0]] == 1 &&
          kept[earlier->second].device == step.device) {
        const size_t index = earlier->second;
        kept[index].op = Op::Reshape;
        kept[index].attributes =
            make_attributes(args::ToShape{initial_slots_[step.outputs[0]].shape});
        kept[index].outputs = step.outputs;
        reshape_by_output[step.outputs[0]] = index;
        continue;
      }
      reshape_by_output[step.outputs[0]] = kept.size();
    }
    kept.push_back(std::move(step));
  }
  steps_ = std::move(kept);
}

// A product of a few rows is over so soon that starting it counts. Those with the same left
// operand, as a layer's queries, keys and values have, move up beside the first and start as one.
// So do gathered products with the same indices too, which then group their rows once.
void Plan::group_sibling_products() {
  constexpr int64_t kFewRows = 8;
  const auto is_short_product = [&](const Step& step) {
    const Tensor& left = initial_slots_[step.inputs[0]];
    return left.size() <= kFewRows * left.size(-1);
  };
  const auto is_gathered = [](const Step& step) {
    return step.op == Op::GatherQmm || step.op == Op::GatherBlockMm;
  };
  const auto may_have_siblings = [&](const Step& step) {
    const bool is_plain = step.op == Op::QuantizedMatmul || step.op == Op::BlockMatmul;
    return is_gathered(step) || (is_plain && is_short_product(step));
  };
  std::vector<SmallVector<size_t, Backend::kMostTogether>> groups;
  std::unordered_map<size_t, size_t> group_by_left_slot;
  std::vector<size_t> first_group_to_see(initial_slots_.size());
  const auto can_join = [&](const Step& step, size_t group) {
    const auto is_ready = [&](size_t slot) { return first_group_to_see[slot] <= group; };
    const Step& first = steps_[groups[group][0]];
    return groups[group].size() < Backend::kMostTogether && first.device == step.device &&
           is_gathered(first) == is_gathered(step) &&
           (!is_gathered(step) || first.inputs.back() == step.inputs.back()) &&
           std::ranges::all_of(step.inputs, is_ready);
  };

  for (size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    size_t group = groups.size();
    if (may_have_siblings(step)) {
      size_t& known = group_by_left_slot.try_emplace(step.inputs[0], group).first->second;
      if (known != group && can_join(step, known)) group = known;
      known = group;
    }
    if (group == groups.size()) groups.emplace_back();
    groups[group].push_back(index);
    for (size_t slot : step.outputs) first_group_to_see[slot] = group + 1;
  }

  std::vector<Step> ordered;
  ordered.reserve(steps_.size());
  for (const auto& group : groups) {
    steps_[group[0]].together = group.size();
    for (size_t index : group) ordered.push_back(std::move(steps_[index]));
  }
  steps_ = std::move(ordered);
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
  const bool transformed = captures_tracers_ || any_marked(inputs);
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
void Plan::prefetch_steps_after(size_t now, const Replay& replay) const {
  constexpr size_t kStage = 3;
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
  const Step& first = steps_[replay.next_step];
  const std::span steps(&first, first.together);
  SmallVector<const Tensor*, 8> inputs[Backend::kMostTogether];
  SmallVector<Tensor*, 4> outputs[Backend::kMostTogether];
  SmallVector<Call, Backend::kMostTogether> calls;
  for (const Step& step : steps) {
    const size_t n = calls.size();
    prefetch_steps_after(replay.next_step + n, replay);
    for (size_t slot : step.inputs) inputs[n].push_back(&replay.slots[slot]);
    for (size_t slot : step.outputs) {
      // An earlier, failed attempt may have left memory here.
      replay.slots[slot].storage.reset();
      outputs[n].push_back(&replay.slots[slot]);
    }
    calls.push_back({step.op, step.attributes.get(), inputs[n], outputs[n], step.expendable});
  }

  if (calls.size() > 1) {
    launch_together(first.device, calls);
  } else {
    launch(first.device, first.program, calls[0]);
  }
  replay.next_step += steps.size();
  for (const Step& step : steps) {
    for (size_t slot : step.dead_afterwards) replay.slots[slot].storage.reset();
  }
  return true;
}

void Plan::finish(Replay& replay, std::span<Tensor* const> outputs) const {
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i]->share(replay.slots[output_slots_[i]]);
}

}  // namespace lazulite
