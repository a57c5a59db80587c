#pragma once

#include <string>

#include "runtime/backend.h"
#include "runtime/recipe.h"

namespace lazulite {

// A traced function, fused once and replayed as a list of kernel calls over numbered slots. Each
// slot is donated or freed at its last use. It serves as the attributes of its "compiled" nodes.
class Plan : public Attributes {
 public:
  Plan(const Arrays& inputs, const Arrays& outputs);

  // One compiled node; or the recipe's own nodes, for traced or tracked inputs or other shapes.
  Arrays operator()(Arrays inputs) const;

  bool captures_tracers() const { return captures_tracers_; }
  int64_t work() const { return work_; }
  const Types& input_types() const { return input_types_; }
  const Types& output_types() const { return output_types_; }
  std::vector<std::string> step_names() const;

  std::unique_ptr<Replay> start(std::span<const Tensor* const> inputs) const;
  // Runs the next step or group of steps, if there is one.
  bool step(Replay& replay) const;
  void finish(Replay& replay, std::span<Tensor* const> outputs) const;

 private:
  using Slots = SmallVector<size_t, 4>;

  struct Step {
    Op op;
    Device device;
    AttributesRef attributes;
    Program program;
    Slots inputs;
    Slots outputs;
    uint64_t expendable = 0;
    Slots dead_afterwards;
    // How many steps, from this one on, are launched together.
    size_t together = 1;
  };

  void lay_out_steps();
  bool is_reshape(const Step& step) const;
  void merge_reshapes();
  void group_sibling_products();
  void plan_memory();
  void prefetch_steps_after(size_t now, const Replay& replay) const;

  Recipe recipe_;
  Types input_types_;
  Types output_types_;
  bool captures_tracers_;
  int64_t work_ = 0;
  // The inputs come first. Constants already have their memory.
  std::vector<Tensor> initial_slots_;
  std::vector<Step> steps_;
  Slots output_slots_;
};

}  // namespace lazulite
