#pragma once

#include "graph/walk.h"
#include "runtime/backend.h"

namespace lazulite {

// One kernel call: a node, or several elementwise nodes fused into a program.
struct Task {
  // An output of the task's last node.
  Value* last = nullptr;
  Program program;
  // `input_uses` counts the references that the task holds through each entry of `inputs`.
  SmallVector<Value*, 4> inputs;
  SmallVector<uint32_t, 4> input_uses;
  // Empty for a node with several outputs, which computes into its `results`.
  SmallVector<Value*, 2> outputs;

  Node& node() const { return *last->node; }
};

// The work that some arrays still need, in the order in which it was asked for. That order keeps
// a reader ahead of a later update of the same array, which can then happen in place.
// It points into the graph without owning it: hold the graph lock and the roots.
class Schedule {
 public:
  explicit Schedule(std::span<const Array> roots);

  // Fills in the next task, if there is one.
  bool next(Task& task);
  // Whether letting go of the embedder's lock would cost more than the work.
  bool is_small() const;
  // A rough count of the elements to be touched.
  int64_t work() const { return work_; }

 private:
  static constexpr int64_t kNone = -1;
  static constexpr int64_t kSeveral = -2;

  struct Entry {
    // The entry at which this one's task runs: itself, or the last node of its program.
    int64_t group = kNone;
    int64_t next_member = kNone;
    // Kept at the group's own entry.
    int64_t first_member = kNone;
    uint32_t member_count = 0;
    uint32_t uses = 0;
    bool is_wanted_outside = false;
  };

  bool can_join(const Value& value, int64_t group) const;
  void place(int64_t index);
  void describe_program(int64_t group, Task& task) const;

  Walk values_;
  SmallVector<Entry, 16> entries_;
  int64_t work_ = 0;
  int64_t position_ = 0;
};

// The commonest small evaluation needs no schedule: one cheap node whose inputs are all ready.
// Fills in the empty `task` if `value` is such a node's.
bool describe_small_lone_node(Value& value, Task& task);

// Returns the former setting.
bool set_fusion(bool enabled);

}  // namespace lazulite
