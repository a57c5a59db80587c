#include "graph/tape.h"

#include <set>
#include <unordered_set>

#include "graph/arguments.h"
#include "graph/lock.h"
#include "graph/tracking.h"
#include "graph/walk.h"

namespace lazulite {
namespace {

// An ordinary node lets go of its inputs when it starts to replay or has finished.
bool has_history(const Value& value) {
  const Node& node = *value.node;
  return value.is_traced() || node.is_recorded || !(node.finished || node.replay);
}

// Gives each entry's outputs the values that the graph already has for them.
void adopt_values(std::vector<TapeEntry>& entries, const Arrays& arrays) {
  for (const Array& array : arrays) {
    const int64_t place = place_in_walk(*array.value());
    if (place >= 0) entries[place].outputs[array.id() - array.value()->node->id] = array;
  }
}

Array marked(Trace& trace, Array fresh) {
  Value& value = *fresh.value();
  value.trace = Ref(value.is_traced() ? longer_lived(value.trace.get(), &trace) : &trace);
  return fresh;
}

// Under the graph lock, and never destroyed, since a thread may end a trace while the process
// exits.
auto& unended_ids = *new std::set<uint64_t>;
auto& ended_but_active = *new std::vector<Ref<Trace>>;

void deactivate(Trace& trace) {
  trace.active = false;
  for (const Ref<Value>& value : std::exchange(trace.holding_history, {})) {
    if (!value->is_recorded()) value->node.reset();
  }
}

}  // namespace

Arrays TapeEntry::with_inputs(Arrays others) const {
  const auto same_dtype = [](const Array& a, const Array& b) { return a.dtype() == b.dtype(); };
  if (!std::ranges::equal(inputs, others, same_dtype)) {
    fail(name_of(op), "The new inputs must match the old ones in number and in dtype.");
  }
  const StreamScope scope(stream);
  return apply_multiple(op, std::move(others), attributes);
}

std::vector<TapeEntry> record_tape(const Arrays& outputs, const std::optional<Arrays>& sources) {
  std::unordered_set<uint64_t> source_ids;
  // Nothing older than every source can derive from one.
  uint64_t oldest = sources ? ~uint64_t{0} : 0;
  bool from_leaves = sources.has_value();
  for (const Array& source : sources.value_or(Arrays())) {
    from_leaves &= source.value()->leaf != 0;
    source_ids.insert(source.id());
    oldest = std::min(oldest, source.id());
  }

  const GraphLock lock;
  const Walk walk = walk_graph(outputs, [&](const Value& value) {
    if (value.id <= oldest || source_ids.contains(value.id)) return false;
    return from_leaves ? value.is_recorded() : has_history(value);
  });

  std::vector<TapeEntry> entries;
  std::vector<bool> derived;
  const auto is_derived = [&](const Array& input) {
    const int64_t place = place_in_walk(*input.value());
    return (place >= 0 && derived[place]) || source_ids.contains(input.id());
  };
  entries.reserve(walk.size());
  for (const Value* value : walk) {
    const Node& node = *value->node;
    derived.push_back(!sources || std::ranges::any_of(node.inputs, is_derived));
    adopt_values(entries, node.inputs);
    entries.push_back({node.op, node.stream, node.attributes, node.inputs,
                       Arrays(std::max<size_t>(node.results.size(), 1))});
  }
  adopt_values(entries, outputs);

  size_t kept = 0;
  for (size_t place = 0; place < entries.size(); ++place) {
    if (!derived[place]) continue;
    Arrays& results = entries[place].outputs;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].value()) results[i] = sibling_of(*walk[place], i);
    }
    if (kept != place) entries[kept] = std::move(entries[place]);
    ++kept;
  }
  entries.resize(kept);
  return entries;
}

std::optional<TapeEntry> producer_of(const Array& array) {
  const GraphLock lock;
  const Value& value = *array.value();
  if (!value.node || !has_history(value)) return std::nullopt;
  const Node& node = *value.node;
  return TapeEntry{node.op, node.stream, node.attributes, node.inputs, {}};
}

Ref<Trace> begin_trace() {
  const GraphLock lock;
  Ref trace(new Trace);
  unended_ids.insert(trace->id);
  return trace;
}

Array watch(Trace& trace, const Array& array) {
  return marked(trace, apply(Op::Identity, {array}));
}

Array placeholder(Trace& trace, const Type& type) {
  return marked(trace, apply(Op::Placeholder, {}, args::Placeholder{type.shape, type.dtype}));
}

void end_trace(Trace& trace) {
  const GraphLock lock;
  trace.owner = nullptr;
  unended_ids.erase(trace.id);
  ended_but_active.emplace_back(&trace);
  for (Ref<Trace>& ended : std::exchange(ended_but_active, {})) {
    const bool may_be_enclosed = !unended_ids.empty() && *unended_ids.begin() < ended->id;
    if (ended->stands_for_others && may_be_enclosed) {
      ended_but_active.push_back(std::move(ended));
    } else {
      deactivate(*ended);
    }
  }
}

Types infer::placeholder(const Query& query) {
  const auto& [shape, dtype] = query.arguments<args::Placeholder>();
  return {{dtype, shape}};
}

}  // namespace lazulite
