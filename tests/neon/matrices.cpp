#include <cmath>

#include "check.h"

namespace lazulite::cpu::check {
namespace {

enum class Order { ByRows, ByColumns };

// A matrix with a gap after each row or column.
struct Operand {
  static int64_t room(int64_t rows, int64_t columns) { return (rows + 1) * (columns + 1); }

  Matrix matrix() const {
    const bool by_rows = order == Order::ByRows;
    return {values.data(),         values.dtype(), rows, columns, by_rows ? columns + 1 : 1,
            by_rows ? 1 : rows + 1};
  }
  double at(int64_t row, int64_t column) const {
    return values[row * matrix().row_stride + column * matrix().column_stride];
  }

  Values values;
  int64_t rows, columns;
  Order order;
};

// Products of small whole numbers are exact, in any order and whether or not they are fused.
Operand random_operand(Dtype dtype, int64_t rows, int64_t columns, Order order, bool whole) {
  const int64_t room = Operand::room(rows, columns);
  return {whole ? whole_numbers(dtype, room, -99, 99) : uniform(dtype, room, -1, 1), rows, columns,
          order};
}

// On either side, a term of c + a b is rounded at most once for each term.
Tolerance product_tolerance(const Operand& c, const Operand& a, const Operand& b) {
  return [&](int64_t index, double) {
    const int64_t row = index / (c.columns + 1), column = index % (c.columns + 1);
    if (row >= c.rows || column >= c.columns) return 0.0;
    double size = std::fabs(c.at(row, column));
    for (int64_t k = 0; k < a.columns; ++k) size += std::fabs(a.at(row, k) * b.at(k, column));
    return 2 * (a.columns + 1) * roundoff(c.values.dtype()) * size;
  };
}

template <typename T>
Values packed(const MatrixLoops<T>& kernels, const Operand& b) {
  const int64_t width = kernels.panel_width;
  Values panels(dtype_of<T>, (b.columns + width - 1) / width * width * b.rows);
  kernels.pack(panels.as<T>(), b.matrix());
  return panels;
}

template <typename T>
void check_product(Dtype stored, int64_t rows, int64_t depth, int64_t columns, Order order,
                   bool whole) {
  const Operand a = random_operand(dtype_of<T>, rows, depth, Order::ByRows, whole);
  const Operand b = random_operand(stored, depth, columns, order, whole);
  const Operand c = random_operand(dtype_of<T>, rows, columns, Order::ByRows, whole);
  const Tolerance tolerance = whole ? nullptr : product_tolerance(c, a, b);
  const std::string sizes = label(" of ", rows, " by ", depth, " by ", columns, " ", stored);

  compare("pack" + sizes,
          [&](const InstructionSet& set) { return packed(set.matrices.of<T>(), b); });
  for (const bool accumulate : {false, true}) {
    const auto in_tiles = [&](const InstructionSet& set) {
      const MatrixLoops<T>& kernels = set.matrices.of<T>();
      const Operand out = c;
      kernels.multiply_packed(out.matrix(), a.matrix(), packed(kernels, b).template as<T>(),
                              accumulate);
      return out.values;
    };
    const auto in_place = [&](const InstructionSet& set) {
      const MatrixLoops<T>& kernels = set.matrices.of<T>();
      const Operand out = c;
      if (order == Order::ByRows) {
        kernels.combine_rows(out.matrix(), a.matrix(), b.matrix());
      } else {
        kernels.dot_columns(out.matrix(), a.matrix(), b.matrix(), accumulate);
      }
      return out.values;
    };
    compare("multiply_packed" + sizes, in_tiles, tolerance);
    if (order == Order::ByColumns) {
      compare("dot_columns" + sizes, in_place, tolerance);
    } else if (!accumulate) {
      for (const InstructionSet* set : candidates())
        expect(label(set->name, ", combine_rows and tiles", sizes), in_place(*set), in_tiles(*set));
    }

    const bool has_whole_panels = columns % reference().matrices.of<T>().panel_width == 0;
    if (stored != dtype_of<T> || order != Order::ByRows || !has_whole_panels) continue;
    const auto unpacked = [&](const InstructionSet& set) {
      const Operand out = c;
      set.matrices.of<T>().multiply_unpacked(out.matrix(), a.matrix(), b.matrix(), accumulate);
      return out.values;
    };
    compare("multiply_unpacked" + sizes, unpacked, tolerance);
  }
}

// a b in blocks of 64, by either kernel of ChainLoops.
Values chained_product(const InstructionSet& set, const Operand& a, const Operand& b,
                       const Operand& c, bool in_tiles) {
  constexpr int64_t kBlock = 64;
  const ChainLoops& kernels = *set.matrices.single.chains;
  const Values memory(Dtype::Float32, a.rows * a.columns);
  const Values panels(Dtype::Float32, (b.columns + kernels.panel_width) * kBlock);
  const Matrix arranged = Matrix::dense(memory.as<float>(), a.rows, a.columns);
  const Operand out = c;
  for (int64_t k = 0; k < a.columns; k += kBlock) {
    const auto arrange = in_tiles ? kernels.arrange_for_tiles : kernels.arrange_for_columns;
    arrange(arranged.column_block(k, kBlock), a.matrix().column_block(k, kBlock));
    if (!in_tiles) continue;
    kernels.pack(panels.as<float>(), b.matrix().row_block(k, kBlock));
    kernels.multiply_packed(out.matrix(), arranged.column_block(k, kBlock), panels.as<float>(),
                            k > 0);
  }
  if (!in_tiles) kernels.dot_columns(out.matrix(), arranged, b.matrix(), kBlock);
  return out.values;
}

void check_chains(Dtype left, int64_t rows, int64_t depth, int64_t columns) {
  const Operand a = random_operand(left, rows, depth, Order::ByRows, false);
  const Operand b = random_operand(Dtype::BFloat16, depth, columns, Order::ByColumns, false);
  const Operand c = random_operand(Dtype::Float32, rows, columns, Order::ByRows, false);
  const std::string what = label("chains of ", rows, " by ", depth, " by ", columns);
  const Run in_tiles = [&](const InstructionSet& set) {
    return chained_product(set, a, b, c, true);
  };
  compare(what, in_tiles, product_tolerance(c, a, b));
  for (const InstructionSet* set : candidates()) {
    expect(label(set->name, ", both kernels for ", what), chained_product(*set, a, b, c, false),
           in_tiles(*set));
  }
}

// -1 + (1 + e)(1 - e) is -e^2 if it is fused and 0 if not. This shows that the two sides of every
// comparison really are different code.
template <typename T>
void check_fusion(const InstructionSet& set, bool fused) {
  constexpr double e = 2 * roundoff(dtype_of<T>);
  Operand a = random_operand(dtype_of<T>, 1, 2, Order::ByRows, true);
  Operand b = random_operand(dtype_of<T>, 2, 1, Order::ByColumns, true);
  a.values.set(0, -1);
  a.values.set(1, 1 + e);
  b.values.set(0, 1);
  b.values.set(1, 1 - e);
  Values out(dtype_of<T>, 1), expected(dtype_of<T>, 1);
  expected.set(0, fused ? -e * e : 0);
  const MatrixLoops<T>& kernels = set.matrices.of<T>();
  kernels.multiply_packed(Matrix::dense(out.as<T>(), 1, 1), a.matrix(),
                          packed(kernels, b).template as<T>(), false);
  expect(label(set.name, ", multiply-add in ", dtype_of<T>), out, expected);
}

void check_transpose() {
  constexpr int64_t kSide = MatrixLoops<float>::kSquare;
  const Values from = uniform(Dtype::Float32, kSide * (kSide + 3), -1, 1);
  compare("transpose", [&](const InstructionSet& set) {
    Values to(Dtype::Float32, kSide * kSide);
    set.matrices.single.transpose(to.as<float>(), kSide, from.as<float>(), kSide + 3);
    return to;
  });
}

template <typename T>
void check_stored(Dtype stored) {
  for (const int64_t rows : {1, 2, 3, 4, 5, 6, 13}) {
    for (const int64_t depth : {1, 4, 19, 71}) {
      for (const int64_t columns : {1, 16, 23}) {
        for (const Order order : {Order::ByRows, Order::ByColumns}) {
          for (const bool whole : {false, true})
            check_product<T>(stored, rows, depth, columns, order, whole);
        }
      }
    }
  }
}

}  // namespace

void matrices() {
  for (const Dtype stored : {Dtype::Float32, Dtype::Float16, Dtype::BFloat16})
    check_stored<float>(stored);
  check_stored<double>(Dtype::Float64);
  for (const int64_t rows : {1, 2, 3, 8}) {
    for (const int64_t columns : {1, 16, 23}) {
      check_chains(Dtype::BFloat16, rows, 32, columns);
      check_chains(Dtype::BFloat16, rows, 160, columns);
      check_chains(Dtype::Float32, rows, 160, columns);
    }
  }
  check_transpose();
  for (const InstructionSet* set : candidates()) {
    check_fusion<float>(*set, true);
    check_fusion<double>(*set, true);
  }
  check_fusion<float>(reference(), false);
  check_fusion<double>(reference(), false);
}

}  // namespace lazulite::cpu::check
