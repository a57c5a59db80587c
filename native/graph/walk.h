#pragma once

#include "graph/array.h"

namespace lazulite {

using Walk = SmallVector<Value*, 16>;

inline uint64_t walks_so_far = 0;

// One output of each node behind `roots`, in the order of creation, going only through values that
// `enter` accepts. Each node's `walk_index` is its place in the result. Hold the graph lock.
template <typename Predicate>
Walk walk_graph(std::span<const Array> roots, Predicate enter) {
  const uint64_t walk = ++walks_so_far;
  Walk found;
  const auto visit = [&](const Array& array) {
    Value* value = array.value();
    if (!value->node || value->node->last_walk == walk || !enter(*value)) return;
    value->node->last_walk = walk;
    found.push_back(value);
  };
  for (const Array& root : roots) visit(root);
  for (size_t next = 0; next < found.size(); ++next) {
    for (const Array& input : found[next]->node->inputs) visit(input);
  }

  // Sorting copies of the ids spares a cache miss for each comparison.
  SmallVector<std::pair<uint64_t, Value*>, 16> by_id;
  for (size_t i = found.size(); i-- > 0;) by_id.emplace_back(found[i]->id, found[i]);
  if (!std::is_sorted(by_id.begin(), by_id.end())) std::stable_sort(by_id.begin(), by_id.end());
  for (size_t i = 0; i < found.size(); ++i) {
    found[i] = by_id[i].second;
    found[i]->node->walk_index = i;
  }
  return found;
}

// The place of `value`'s node in the latest walk, or -1 if that did not reach it.
inline int64_t place_in_walk(const Value& value) {
  const bool reached = value.node && value.node->last_walk == walks_so_far;
  return reached ? static_cast<int64_t>(value.node->walk_index) : -1;
}

}  // namespace lazulite
