#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graph/op.h"

// The inner loops, which cpu/simd compiles once for each instruction set. They see raw pointers
// only: strides, threads and memory are the business of the code that calls them.
namespace lazulite::cpu {

// An op over `count` contiguous elements. The output may be exactly one of the operands.
struct Loop {
  void (*function)(void* out, int64_t count, const void* a, const void* b, const void* c);

  void operator()(void* out, int64_t count, const void* a, const void* b = nullptr,
                  const void* c = nullptr) const {
    function(out, count, a, b, c);
  }
};

// Only casts take the half types.
struct ElementwiseLoops {
  Loop (*op)(Op op, Dtype operands);
  Loop (*cast)(Dtype from, Dtype to);
  // Threefry-2x32 of the counter pairs (first + i, second + i).
  void (*threefry)(uint32_t* low, uint32_t* high, int64_t count, const uint32_t* key,
                   uint32_t first, uint32_t second);
};

// `op` is the elementwise op that combines two values. None takes the half types.
struct ReductionLoops {
  // Combines each of `rows` rows of `length` elements, at least one, into an element.
  using Fold = void (*)(void* out, const void* in, int64_t rows, int64_t length);
  // Running totals down each of `width` columns, whose rows lie `step` apart.
  using Scan = void (*)(void* out, const void* in, int64_t length, int64_t step, int64_t width);
  // The first row at which each of `width` columns has its extreme.
  using Search = void (*)(uint32_t* out, const void* in, int64_t length, int64_t stride,
                          int64_t width);
  // The most columns for either.
  static constexpr int64_t kMaxWidth = 1024;
  // Combines `in[i]` into `out[offsets[i]]`, in order.
  using Scatter = void (*)(void* out, const void* in, const int64_t* offsets, int64_t count);

  Fold (*fold)(Op op, Dtype dtype);
  Scan (*scan)(Op op, Dtype dtype);
  Search (*search)(Op op, Dtype dtype);
  Scatter (*scatter)(Op op, Dtype dtype);
};

// A strided matrix of any floating dtype.
struct Matrix {
  std::byte* data;
  Dtype dtype;
  int64_t rows, columns;
  int64_t row_stride, column_stride;

  template <typename T>
  static Matrix dense(const T* data, int64_t rows, int64_t columns) {
    return {
        reinterpret_cast<std::byte*>(const_cast<T*>(data)), dtype_of<T>, rows, columns, columns, 1};
  }
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
  std::byte* at(int64_t row, int64_t column) const {
    return data + (row * row_stride + column * column_stride) * size_of(dtype);
  }
  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
  // Rows of an even number of halves, each two of which are taken for one float.
  bool has_pairs_in_rows() const {
    return column_stride == 1 && columns % 2 == 0 && row_stride % 2 == 0;
  }
  Matrix as_pairs() const { return {data, Dtype::Float32, rows, columns / 2, row_stride / 2, 1}; }
  // Both stop at the matrix's edge.
  Matrix row_block(int64_t first, int64_t count) const {
    const int64_t left = rows - first;
    return {at(first, 0), dtype, count < left ? count : left, columns, row_stride, column_stride};
  }
  Matrix column_block(int64_t first, int64_t count) const {
    return transposed().row_block(first, count).transposed();
  }
};

// For x @ w.T in bfloat16, where `a` has contiguous rows, `b` contiguous columns, and `c` holds
// float. gemm.cpp says what the chains are. `a` is arranged first, a block of the depth at a time.
struct ChainLoops {
  static constexpr int kChains = 4;
  // Depths are multiples of the first. A block of the arranged `a` has at most the second.
  static constexpr int64_t kDepthUnit = 32, kMostDepth = 640;
  // How many terms of `a` take the place of one float.
  int64_t terms_per_float;
  int64_t panel_width;

  void (*arrange_for_tiles)(const Matrix& to, const Matrix& a);
  void (*pack)(float* panels, const Matrix& b);
  void (*multiply_packed)(const Matrix& c, const Matrix& a, const float* panels, bool accumulate);
  // For a few rows of `a`, reading `b` once, where it lies.
  void (*arrange_for_columns)(const Matrix& to, const Matrix& a);
  void (*dot_columns)(const Matrix& c, const Matrix& a, const Matrix& b, int64_t block_depth);
};

// For c = a b, where `a` and `c` hold T, the rows of `c` are contiguous, and `b` may be narrower.
template <typename T>
struct MatrixLoops {
  int64_t tile_rows, panel_width;

  // Lays `b` out as panels of `panel_width` columns, each row-major and padded with zeros.
  void (*pack)(T* panels, const Matrix& b);
  void (*multiply_packed)(const Matrix& c, const Matrix& a, const T* panels, bool accumulate);
  // The same with the panels read from `b` itself, which holds T in contiguous rows of whole
  // panels.
  void (*multiply_unpacked)(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate);
  // For a few contiguous rows of `a`, reading `b` once, where it lies. The first needs contiguous
  // columns in `b`, and the second contiguous rows.
  void (*dot_columns)(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate);
  void (*combine_rows)(const Matrix& c, const Matrix& a, const Matrix& b);
  // Transposes a square of this size, moving the bits of T unchanged.
  static constexpr int64_t kSquare = 32;
  void (*transpose)(T* to, int64_t to_stride, const T* from, int64_t from_stride);
  // Null for double.
  const ChainLoops* chains = nullptr;

  // Null unless the CPU multiplies bfloat16 in pairs. Each float's place in `a` and in the panels
  // then holds two neighbours along the axis that is summed.
  void (*pack_pairs)(T* panels, const Matrix& b) = nullptr;
  void (*multiply_pairs)(const Matrix& c, const Matrix& a, const T* panels,
                         bool accumulate) = nullptr;
  void (*combine_pairs)(const Matrix& c, const Matrix& a, const Matrix& b) = nullptr;
  const ChainLoops* chains_of_pairs = nullptr;
};

template <typename T>
struct RowLoops {
  // What a norm subtracts from a row, and what it then multiplies by.
  struct Moments {
    T mean, scale;
  };

  // Passes over NaN; -inf for no elements.
  T (*max)(const T* x, int64_t count);
  // Stores exp(x - shift), which must be at most 1, and returns the sum.
  T (*exp_sum)(T* out, const T* x, T shift, int64_t count);
  void (*scale)(T* out, const T* x, T factor, int64_t count);
  T (*dot)(const T* a, const T* b, int64_t count);
  Moments (*moments)(const T* x, int64_t count, bool centered, T eps);
  // The weight and the bias may be null.
  void (*normalize)(T* out, const T* x, Moments moments, const T* weight, const T* bias,
                    int64_t count);
};

// Defined in cpu/attention_loops.h.
template <typename T>
struct AttentionLoops;
// Defined in cpu/recurrence_loops.h.
template <typename T>
struct RecurrenceLoops;
// Defined in cpu/quantized_loops.h.
struct QuantizedLoops;

template <template <typename> typename Loops>
struct ByPrecision {
  Loops<float> single;
  Loops<double> twice;

  template <typename T>
  const Loops<T>& of() const {
    if constexpr (std::is_same_v<T, float>) {
      return single;
    } else {
      return twice;
    }
  }
};

struct InstructionSet {
  const char* name;
  const ElementwiseLoops& elementwise;
  const ReductionLoops& reductions;
  const ByPrecision<MatrixLoops>& matrices;
  const ByPrecision<RowLoops>& rows;
  const ByPrecision<AttentionLoops>& attention;
  const ByPrecision<RecurrenceLoops>& recurrences;
  const QuantizedLoops& quantized;
};

// The best that this CPU runs, unless another was selected.
const InstructionSet& loops();
std::vector<std::string> available_instruction_sets();
// Hold the graph lock.
void select_instruction_set(std::string_view name);

// What each instruction set's namespace defines.
#define LAZULITE_DECLARE_LOOPS                                \
  extern const ElementwiseLoops kElementwiseLoops;            \
  extern const ReductionLoops kReductionLoops;                \
  extern const ByPrecision<MatrixLoops> kMatrixLoops;         \
  extern const ByPrecision<RowLoops> kRowLoops;               \
  extern const ByPrecision<AttentionLoops> kAttentionLoops;   \
  extern const ByPrecision<RecurrenceLoops> kRecurrenceLoops; \
  extern const QuantizedLoops kQuantizedLoops;

}  // namespace lazulite::cpu
