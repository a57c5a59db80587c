#include <unordered_map>

#include "ops/grids.h"
#include "python/bindings.h"
#include "quant/formats.h"

namespace lazulite::python {
namespace {

// Lets Python choose a member of a family by name, as in reduce("sum", ...).
template <typename... Parameters>
auto by_name(Array (*builder)(Op, Parameters...), Op member) {
  return [=](std::string_view name, Parameters... parameters) {
    const Op op = op_named(name);
    if (primitive(op).infer != primitive(member).infer) {
      fail(name, "It is not of the same family as ", name_of(member), ".");
    }
    return builder(op, parameters...);
  };
}

void bind_views(nb::module_& m) {
  m.def("cast", &ops::cast, "a"_a, "dtype"_a);
  m.def("copy", &ops::copy, "a"_a);
  m.def("identity", &ops::identity, "a"_a);
  m.def("stop_gradient", &ops::stop_gradient, "a"_a);
  m.def("contiguous", &ops::contiguous, "a"_a);
  m.def("reshape", &ops::reshape, "a"_a, "shape"_a);
  m.def("flatten", &ops::flatten, "a"_a, "start_axis"_a, "end_axis"_a);
  m.def("unflatten", &ops::unflatten, "a"_a, "axis"_a, "shape"_a);
  m.def("expand_dims", &ops::expand_dims, "a"_a, "axes"_a);
  m.def("squeeze", &ops::squeeze, "a"_a, "axes"_a);
  m.def("transpose", &ops::transpose, "a"_a, "axes"_a);
  m.def("broadcast", &ops::broadcast, "a"_a, "shape"_a);
  m.def("view", &ops::view, "a"_a, "dtype"_a);
  m.def("as_strided", &ops::as_strided, "a"_a, "shape"_a, "strides"_a, "offset"_a);
}

void bind_selections(nb::module_& m) {
  m.def("slice", &ops::slice, "a"_a, "starts"_a, "stops"_a, "steps"_a);
  m.def("slice_update", &ops::slice_update, "a"_a, "update"_a, "starts"_a, "stops"_a, "steps"_a);
  m.def("dynamic_slice", &ops::dynamic_slice, "a"_a, "starts"_a, "axes"_a, "shape"_a);
  m.def("dynamic_slice_update", &ops::dynamic_slice_update, "a"_a, "update"_a, "starts"_a,
        "axes"_a);
  m.def("concatenate", &ops::concatenate, "arrays"_a, "axis"_a);
  m.def("gather", &ops::gather, "a"_a, "indices"_a, "axes"_a, "position"_a);
  m.def("scatter", by_name(ops::scatter, Op::Scatter), "op"_a, "a"_a, "updates"_a, "indices"_a,
        "axes"_a, "position"_a);
}

void bind_reductions(nb::module_& m) {
  m.def("reduce", by_name(ops::reduce, Op::Sum), "op"_a, "a"_a, "axes"_a.none(), "keepdims"_a);
  m.def("arg_reduce", by_name(ops::arg_reduce, Op::ArgMax), "op"_a, "a"_a, "axis"_a, "keepdims"_a);
  m.def("scan", by_name(ops::scan, Op::CumSum), "op"_a, "a"_a, "axis"_a, "reverse"_a,
        "inclusive"_a);
  m.def("sort", by_name(ops::sort, Op::Sort), "op"_a, "a"_a, "axis"_a);
  m.def("partition", by_name(ops::partition, Op::Partition), "op"_a, "a"_a, "kth"_a, "axis"_a);
}

void bind_products(nb::module_& m) {
  m.def("matmul", &ops::matmul, "a"_a, "b"_a);
  m.def("gather_mm", &ops::gather_mm, "x"_a, "matrices"_a, "index"_a);
  m.def("gather_mm_backward", &ops::gather_mm_backward, "left"_a, "right"_a, "index"_a, "count"_a);
  m.def(
      "convolution",
      [](const Array& input, const Array& weight, Dims stride, Dims low, Dims high,
         Dims kernel_dilation, Dims input_dilation, int64_t groups, bool flip) {
        return ops::convolution(input, weight,
                                {stride, low, high, kernel_dilation, input_dilation, groups, flip});
      },
      "input"_a, "weight"_a, "stride"_a, "padding_low"_a, "padding_high"_a, "kernel_dilation"_a,
      "input_dilation"_a, "groups"_a, "flip"_a);
  m.def("pack_bits", &ops::pack_bits, "codes"_a, "bits"_a);
  m.def("unpack_bits", &ops::unpack_bits, "words"_a, "bits"_a);
  m.def("quantized_matmul", &ops::quantized_matmul, "x"_a, "words"_a, "scales"_a, "biases"_a,
        "transpose"_a, "group_size"_a, "bits"_a, "activation_bits"_a = 16, "index"_a = nb::none());
  m.def("block_matmul", &ops::block_matmul, "x"_a, "blocks"_a, "type"_a, "transpose"_a,
        "activation_bits"_a = 16, "index"_a = nb::none());
  m.def("expand_blocks", &ops::expand_blocks, "blocks"_a, "type"_a);
  m.def("block_formats", [] {
    nb::list rows;
    for (const quant::Format& format : quant::kFormats) {
      if (format.is_gguf())
        rows.append(nb::make_tuple(format.name, format.type, format.values, format.bytes));
    }
    return rows;
  });
  ops::define_grid_primitives();
  nb::class_<args::Grid>(m, "Grid").def(
      nb::init<int64_t, int64_t, int64_t, int64_t, bool, int64_t, int64_t, bool, Dtype>());
  m.def("fit_grids", &ops::fit_grids, "weights"_a, "importance"_a, "emphasis"_a, "grid"_a);
  m.def("round_columns", &ops::round_columns, "weights"_a, "targets"_a, "scales"_a, "biases"_a,
        "shares"_a, "grid"_a);
  m.def("lu_factor", &ops::lu_factor, "a"_a);
  m.def("solve_triangular", &ops::solve_triangular, "a"_a, "b"_a, "upper"_a, "unit_diagonal"_a);
}

void bind_fused(nb::module_& m) {
  m.def("softmax", &ops::softmax, "a"_a);
  m.def("logsumexp", &ops::logsumexp, "a"_a);
  m.def("cross_entropy", &ops::cross_entropy, "logits"_a, "targets"_a);
  m.def("cross_entropy_backward", &ops::cross_entropy_backward, "logits"_a, "targets"_a,
        "cotangent"_a);
  m.def("rms_norm", &ops::rms_norm, "x"_a, "weight"_a.none(), "eps"_a);
  m.def("layer_norm", &ops::layer_norm, "x"_a, "weight"_a.none(), "bias"_a.none(), "eps"_a);
  m.def("norm_backward", &ops::norm_backward, "x"_a, "cotangent"_a, "weight"_a.none(), "eps"_a,
        "centered"_a);
  m.def("rope", &ops::rope, "x"_a, "positions"_a, "frequencies"_a, "dims"_a, "traditional"_a,
        "scale"_a);
  m.def("attention", &ops::attention, "q"_a, "k"_a, "v"_a, "mask"_a.none(), "sinks"_a.none(),
        "length"_a.none(), "scale"_a, "causal"_a, "window"_a, "softcap"_a = 0);
  m.def("attention_backward", &ops::attention_backward, "q"_a, "k"_a, "v"_a, "cotangent"_a,
        "mask"_a.none(), "sinks"_a.none(), "length"_a.none(), "scale"_a, "causal"_a, "window"_a,
        "softcap"_a = 0);
  m.def("paged_attention", &ops::paged_attention, "q"_a, "k"_a, "v"_a, "pages"_a, "rows"_a,
        "positions"_a, "sinks"_a.none(), "scale"_a, "page_size"_a, "window"_a, "softcap"_a = 0);
}

void bind_recurrences(nb::module_& m) {
  m.def("recurrence", &ops::recurrence, "q"_a, "k"_a, "v"_a, "decay"_a, "state"_a, "rate"_a.none());
  m.def("recurrence_backward", &ops::recurrence_backward, "q"_a, "k"_a, "v"_a, "decay"_a, "state"_a,
        "cotangent"_a, "state_cotangent"_a, "rate"_a.none());
  m.def("causal_convolution", &ops::causal_convolution, "x"_a, "taps"_a, "state"_a);
}

}  // namespace

Op op_named(std::string_view name) {
  static std::unordered_map<std::string_view, Op> known;
  for (size_t id = known.size(); id < primitives().size(); ++id) {
    known.emplace(primitives()[id].name, static_cast<Op>(id));
  }
  const auto found = known.find(name);
  if (found == known.end()) fail(name, "There is no such primitive.");
  return found->second;
}

void bind_builders(nb::module_& module) {
  bind_views(module);
  bind_selections(module);
  bind_reductions(module);
  bind_products(module);
  bind_fused(module);
  bind_recurrences(module);
  module.def("arange", &ops::arange, "start"_a, "step"_a, "count"_a, "dtype"_a);
  module.def("random_bits", &ops::random_bits, "key"_a, "shape"_a, "width"_a);
}

}  // namespace lazulite::python
