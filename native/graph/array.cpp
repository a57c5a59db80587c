#include "graph/array.h"

namespace lazulite {
namespace {

uint64_t take_ids(size_t count) {
  static std::atomic<uint64_t> next{1};
  return next.fetch_add(count, std::memory_order_relaxed);
}

// The oldest active trace encloses the others, and so outlives them.
Trace* outermost_trace(const Arrays& inputs) {
  Trace* outermost = nullptr;
  for (const Array& input : inputs) {
    const Value& value = *input.value();
    if (value.is_traced() && (!outermost || value.trace->id < outermost->id)) {
      outermost = value.trace.get();
    }
  }
  return outermost;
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

Array output_of(Ref<Node> node, size_t index, Type type, Trace* trace) {
  Ref value(new Value(Tensor(std::move(type)), node->id + index));
  value->node = std::move(node);
  value->trace = Ref(trace);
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

Trace::Trace() : id(take_ids(1)) {}
Trace::~Trace() = default;
Value::~Value() = default;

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
  Trace* trace = outermost_trace(inputs);
  return output_of(make_node(op, std::move(inputs), std::move(attributes), 1), 0,
                   std::move(types[0]), trace);
}

Arrays apply_multiple(Op op, Arrays inputs, AttributesRef attributes) {
  const Types types = infer_outputs(op, inputs, attributes.get());
  Trace* trace = outermost_trace(inputs);
  const Ref<Node> node = make_node(op, std::move(inputs), std::move(attributes), types.size());
  if (types.size() > 1) node->results = std::vector<Tensor>(types.begin(), types.end());
  Arrays outputs;
  for (size_t i = 0; i < types.size(); ++i) outputs.push_back(output_of(node, i, types[i], trace));
  return outputs;
}

Array sibling_of(const Value& sibling, size_t index) {
  sibling.node->results_are_shared = true;
  return output_of(sibling.node, index, sibling.node->results[index], sibling.trace.get());
}

}  // namespace lazulite
