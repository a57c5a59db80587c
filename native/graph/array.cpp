#include "graph/array.h"

#include "graph/tracking.h"

namespace lazulite {
namespace {

uint64_t take_ids(size_t count) {
  static std::atomic<uint64_t> next{1};
  return next.fetch_add(count, std::memory_order_relaxed);
}

// What a node inherits from its inputs.
struct Marks {
  Trace* outermost = nullptr;
  bool is_tracked = false;
};

// Inside `no_grad`, it first detaches those inputs that bring a derivative into the block.
Marks inherit_marks(Op op, Arrays& inputs) {
  Marks marks;
  for (Array& input : inputs) {
    const Value& value = *input.value();
    const bool is_traced = value.is_traced();
    if (!is_traced && !value.is_tracked) continue;
    if (is_traced) {
      Trace* trace = value.trace.get();
      marks.outermost = marks.outermost ? longer_lived(marks.outermost, trace) : trace;
    }
    ThreadTracking& thread = thread_tracking();
    if (!is_traced) thread.last_read = next_id();
    if (op == Op::StopGradient) continue;
    if (!thread.no_grad_since) {
      marks.is_tracked |= value.is_tracked;
    } else if (value.is_tracked || value.id < thread.no_grad_since) {
      input = detached(input);
    }
  }
  return marks;
}

Types infer_outputs(Op op, const Arrays& inputs, const Attributes* attributes) {
  const Primitive& row = primitive(op);
  if (row.arity != kVariadic && static_cast<size_t>(row.arity) != inputs.size()) {
    fail(row.name, "Expected ", row.arity, " inputs, but received ", inputs.size(), ".");
  }
  SmallVector<const Type*, 8> input_types;
  for (const Array& input : inputs) input_types.push_back(&input.type());
  Types types = row.infer({op, row.name, attributes, input_types});
  for (const Type& type : types) check_shape(row.name, type.shape);
  return types;
}

Array output_of(Ref<Node> node, size_t index, Type type, Marks marks) {
  Ref value(new Value(Tensor(std::move(type)), node->id + index));
  if (marks.is_tracked && is_inexact(value->tensor.dtype)) {
    value->is_tracked = node->is_recorded = true;
  }
  value->node = std::move(node);
  value->trace = Ref(marks.outermost);
  return Array(std::move(value));
}

Ref<Node> make_node(Op op, Arrays&& inputs, AttributesRef&& attributes, size_t output_count) {
  Ref node(new Node);
  node->op = op;
  node->stream = current_stream();
  node->attributes = std::move(attributes);
  node->inputs = std::move(inputs);
  node->id = take_ids(output_count);
  return node;
}

}  // namespace

uint64_t next_id() { return take_ids(0); }

// Of one thread's traces, the older encloses the newer. Another thread's may end at any moment, so
// this thread's is taken, and `end_trace` keeps it active for as long as the other may enclose it.
Trace* longer_lived(Trace* first, Trace* second) {
  if (first == second) return first;
  const auto is_ours = [](const Trace* trace) { return trace->owner == &thread_tracking(); };
  if (is_ours(first) == is_ours(second)) {
    if (second->id < first->id) std::swap(first, second);
    if (second->stands_for_others) first->stands_for_others = true;
    return first;
  }
  Trace* ours = is_ours(first) ? first : second;
  ours->stands_for_others = true;
  return ours;
}

Trace::Trace() : id(take_ids(1)), owner(&thread_tracking()) {}
Trace::~Trace() = default;
Value::~Value() = default;
void Value::destroy(Value* value) { delete value; }
void Node::destroy(Node* node) { delete node; }

Array::Array(Tensor tensor) : value_(new Value(std::move(tensor), take_ids(1))) {
  value_->ready.store(true, std::memory_order_release);
}

// Ancestors that die with this node first give up their inputs, so that destruction never nests.
Node::~Node() {
  while (!inputs.empty()) {
    const Array last = std::move(inputs.back());
    inputs.pop_back();
    const Value& value = *last.value();
    if (value.use_count() == 1 && value.node && value.node->use_count() == 1) {
      Arrays& orphans = value.node->inputs;
      for (Array& orphan : orphans) inputs.push_back(std::move(orphan));
      orphans.clear();
    }
  }
}

Array apply(Op op, Arrays inputs, AttributesRef attributes) {
  Types types = infer_outputs(op, inputs, attributes.get());
  const Marks marks = inherit_marks(op, inputs);
  return output_of(make_node(op, std::move(inputs), std::move(attributes), 1), 0,
                   std::move(types[0]), marks);
}

Arrays apply_multiple(Op op, Arrays inputs, AttributesRef attributes) {
  const Types types = infer_outputs(op, inputs, attributes.get());
  const Marks marks = inherit_marks(op, inputs);
  const Ref<Node> node = make_node(op, std::move(inputs), std::move(attributes), types.size());
  if (types.size() > 1) node->results = std::vector<Tensor>(types.begin(), types.end());
  Arrays outputs;
  for (size_t i = 0; i < types.size(); ++i) outputs.push_back(output_of(node, i, types[i], marks));
  return outputs;
}

Array sibling_of(const Value& sibling, size_t index) {
  sibling.node->results_are_shared = true;
  const Marks marks{sibling.trace.get(), sibling.node->is_recorded};
  return output_of(sibling.node, index, sibling.node->results[index], marks);
}

}  // namespace lazulite
