#pragma once

#include <functional>
#include <span>
#include <vector>

#include "cpu/instruction_set.h"
#include "runtime/backend.h"

namespace lazulite::cpu {

// The rows of a gathered product, grouped by the matrix that their index chooses.
class Routes {
 public:
  // A row of the result, and that of the left operand which it comes from.
  struct Row {
    int64_t source, target;
  };
  struct Group {
    int64_t matrix;
    std::span<const Row> rows;

    int64_t size() const { return rows.size(); }
    // Copies of these rows, from all of the left operand and into all of the result.
    Tensor take(const Matrix& x) const;
    void deliver(const Matrix& result, const Matrix& rows) const;
  };

  // The call's first input is the left operand, and its last holds indices below `matrices`. A
  // matrix with more than `most_rows` rows gets several groups.
  Routes(const Call& call, int64_t matrices, int64_t most_rows);

  // The largest come first, so that threads which take them in turn finish together.
  std::span<const Group> groups() const { return groups_; }

 private:
  std::vector<Row> rows_;
  std::vector<Group> groups_;
};

// A row-major tensor, with all its leading axes as rows.
inline Matrix as_rows(const Tensor& tensor) {
  const int64_t width = tensor.size(-1);
  return {tensor.data, tensor.dtype, product(tensor.shape, 0, tensor.rank() - 1), width, width, 1};
}

// Gives the output of a gathered product its memory, and calls `multiply(c, rows, matrix)` for
// each group.
using GroupProduct = std::function<void(const Matrix& c, const Matrix& rows, int64_t matrix)>;
void multiply_by_groups(const Call& call, int64_t matrices, const GroupProduct& multiply);

}  // namespace lazulite::cpu
