#pragma once

#include "graph/array.h"

namespace lazulite {

// A traced function with no shapes in it: nodes over numbered values, with what does not depend on
// the inputs set aside as constants and with equal nodes merged.
class Recipe {
 public:
  Recipe(const Arrays& inputs, const Arrays& outputs);

  // Adds its nodes to the graph, on these inputs. Those that only matter to transforms can be left
  // out, so that they do not stand in the way of fusion.
  Arrays instantiate(const Arrays& inputs, bool for_transforms) const;

  const Arrays& constants() const { return constants_; }
  // Those whose memory a result may share.
  Arrays returned_constants() const;

 private:
  using Numbers = SmallVector<size_t, 3>;

  struct Line {
    Op op;
    Stream stream;
    AttributesRef attributes;
    Numbers operands;
    size_t first_result;
  };

  class Writer;

  // The inputs have the first numbers.
  size_t value_count_ = 0;
  Arrays constants_;
  Numbers constant_numbers_;
  std::vector<Line> lines_;
  Numbers outputs_;
};

}  // namespace lazulite
