#include "runtime/evaluator.h"

#include <chrono>

#include "graph/lock.h"
#include "runtime/file_watch.h"
#include "runtime/interrupt.h"
#include "runtime/launch.h"
#include "runtime/plan.h"
#include "runtime/refusals.h"
#include "runtime/schedule.h"

namespace lazulite {
namespace {

uint64_t evaluations_so_far = 0;

// The node is handed back, not destroyed, since that may run the embedder's code.
Ref<Node> mark_ready(Value& value) {
  value.ready.store(true, std::memory_order_release);
  if (value.is_traced()) {
    value.trace->holding_history.emplace_back(&value);
  } else if (!value.is_recorded()) {
    return std::move(value.node);
  }
  return {};
}

// Fetches a value from the finished node with several outputs that computed it.
void collect(Value& value) {
  if (value.is_ready()) return;
  Node& node = *value.node;
  Tensor& result = node.results[value.id - node.id];
  value.tensor.share(result);
  if (!node.results_are_shared && !value.is_traced() && !node.is_recorded) result.storage.reset();
  mark_ready(value);
}

class Evaluation {
 public:
  // Returns false if another evaluation ran inside this one (from a host node, a signal handler or
  // a finalizer), since the schedule may then point at nodes that are gone.
  bool run(std::span<const Array> roots) {
    Task task;
    if (roots.size() == 1 && describe_small_lone_node(*roots[0].value(), task)) {
      run_task(task);
      return true;
    }
    Schedule schedule(roots);
    const auto run_all = [&] {
      while (schedule.next(task)) {
        run_task(task);
        poll_interrupt();
        if (evaluations_so_far != number_) return false;
      }
      return true;
    };
    if (schedule.is_small()) return run_all();
    is_long_ = true;
    bool complete = false;
    embedder().without_lock([&] { complete = run_all(); });
    return complete;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void poll_interrupt() {
    if (!is_long_) return;
    const Clock::time_point now = Clock::now();
    if (now < next_poll_) return;
    const bool is_first = next_poll_ == Clock::time_point();
    next_poll_ = now + kInterruptPeriod;
    if (!is_first) embedder().check_interrupt();
  }

  void run_task(const Task& task) {
    Node& node = task.node();
    if (node.running) fail("eval", "An array was asked for while it was being computed.");
    if (node.op == Op::Placeholder) {
      fail<Unsupported>(
          "eval",
          "Cannot evaluate an array that depends on an argument of compile or vmap: it has no "
          "data while the function is traced. Return it, or pass what it depends on as an input.");
    }

    const bool keeps_history = task.last->is_traced() || node.is_recorded ||
                               std::ranges::any_of(task.outputs, &Value::is_recorded);
    SmallVector<const Tensor*, 8> inputs;
    uint64_t expendable = 0;
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      Value& input = *task.inputs[i];
      collect(input);
      inputs.push_back(&input.tensor);
      if (i < 64 && !keeps_history && input.use_count() == task.input_uses[i]) {
        expendable |= uint64_t{1} << i;
      }
    }
    SmallVector<Tensor*, 4> outputs;
    for (Value* output : task.outputs) outputs.push_back(&output->tensor);
    for (Tensor& result : node.results) outputs.push_back(&result);

    node.running = true;
    try {
      const Call call{node.op, node.attributes.get(), inputs, outputs, expendable};
      if (node.op == Op::Compiled) {
        replay(node, call);
      } else {
        launch(node.stream.device, task.program, call);
      }
    } catch (...) {
      node.running = false;
      for (Tensor* output : outputs) output->storage.reset();
      throw;
    }
    node.running = false;
    node.finished = true;

    // What the task lets go of is destroyed only once all of its outputs are ready.
    SmallVector<Ref<Node>, 4> spent_nodes;
    Arrays spent_inputs;
    if (task.outputs.empty() && !keeps_history) spent_inputs = std::move(node.inputs);
    for (Value* output : task.outputs) spent_nodes.push_back(mark_ready(*output));
  }

  void replay(Node& node, const Call& call) {
    const Plan& plan = call.arguments<Plan>();
    if (!node.replay) {
      node.replay = plan.start(call.inputs);
      // Inputs that no one else holds now belong to the replay alone, which may write over them.
      node.inputs.clear();
    }
    while (plan.step(*node.replay)) poll_interrupt();
    plan.finish(*node.replay, call.outputs);
    node.replay.reset();
  }

  const uint64_t number_ = ++evaluations_so_far;
  bool is_long_ = false;
  Clock::time_point next_poll_;
};

// A value that a GPU computes is ready once its work is queued.
void make_ready(std::span<const Array> arrays) {
  if (std::ranges::all_of(arrays, &Value::is_ready, &Array::value)) return;
  const GraphLock lock(GraphLock::Wait::Interruptibly);
  FileWatch watch;
  for (bool complete = false; !complete;) {
    try {
      complete = Evaluation().run(arrays);
    } catch (const Interrupted&) {
      embedder().check_interrupt();
    }
  }
  for (const Array& array : arrays) collect(*array.value());
}

}  // namespace

void eval(std::span<const Array> arrays) {
  make_ready(arrays);
  const Storage* last = nullptr;
  for (const Array& array : arrays) {
    // The arrays of one file share a block, and checking it takes a system call.
    const Storage* storage = array.tensor().storage.get();
    if (std::exchange(last, storage) == storage) continue;
    storage->wait_for_gpu();
    require_sound(*storage);
  }
}

void async_eval(std::span<const Array> arrays) {
  make_ready(arrays);
  gpu_backend().flush();
}

}  // namespace lazulite
