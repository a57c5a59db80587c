#include "python/bindings.h"

#include <nanobind/stl/vector.h>

#include "graph/tape.h"
#include "runtime/plan.h"

// What the transforms, which are written in Python, need of the graph.
namespace lazulite::python {
namespace {

using CustomRules = Holding<args::Custom>;

class TraceObject {
 public:
  TraceObject() = default;
  TraceObject(const TraceObject&) = delete;
  ~TraceObject() { end(); }

  Trace& trace() const { return *trace_; }
  void end() const {
    if (trace_->owner) end_trace(*trace_);
  }

 private:
  const Ref<Trace> trace_ = begin_trace();
};

struct PlanObject {
  PlanObject(const Arrays& inputs, const Arrays& outputs) : plan(new Plan(inputs, outputs)) {}
  Ref<const Plan> plan;
};

nb::list ids_of(const Arrays& arrays) {
  nb::list ids;
  for (const Array& array : arrays) ids.append(array.id());
  return ids;
}

nb::dict attributes_of(const TapeEntry& entry) {
  nb::dict result;
  const Attributes* attributes = entry.attributes.get();
  if (const auto* custom = dynamic_cast<const CustomRules*>(attributes)) {
    result["rules"] = custom->object;
    result["count"] = custom->count;
  } else if (const auto* host = dynamic_cast<const Holding<Attributes>*>(attributes)) {
    result["routine"] = host->object;
  } else if (attributes) {
    for (const auto& [name, value] : attributes->fields()) {
      result[nb::cast(name)] = std::visit([](const auto& item) { return nb::cast(item); }, value);
    }
  }
  return result;
}

Arrays custom(nb::handle rules, Arrays outputs, const Arrays& inputs) {
  if (outputs.empty()) return {};
  auto* attributes = new CustomRules(rules);
  attributes->count = outputs.size();
  outputs.append(inputs.begin(), inputs.end());
  return apply_multiple(Op::Custom, std::move(outputs), AttributesRef(attributes));
}

void bind_tape(nb::module_& module) {
  nb::class_<TapeEntry>(module, "Node", "One recorded use of a primitive, as a rule receives it.")
      .def_prop_ro(
          "op", [](const TapeEntry& self) { return name_of(self.op); }, "The primitive's name.")
      .def_ro("inputs", &TapeEntry::inputs, "The arrays that it read.")
      .def_ro("outputs", &TapeEntry::outputs, "The arrays that it made.")
      .def_prop_ro(
          "input_ids", [](const TapeEntry& self) { return ids_of(self.inputs); },
          "A number that identifies each input.")
      .def_prop_ro(
          "output_ids", [](const TapeEntry& self) { return ids_of(self.outputs); },
          "A number that identifies each output.")
      .def_prop_ro("attributes", &attributes_of, "Its constants, by name.")
      .def_prop_ro(
          "stream", [](const TapeEntry& self) { return self.stream; }, "Where it runs.")
      .def("with_inputs", &TapeEntry::with_inputs, "inputs"_a,
           "The outputs for other inputs of the same dtypes.");
  module.def("tape", &record_tape, "outputs"_a, "sources"_a = nb::none());
  module.def("producer", &producer_of, "a"_a);
  module.def(
      "is_traced", [](const Array& a) { return a.value()->is_traced() || a.value()->is_tracked; },
      "a"_a);
  module.def("peek_shape", [](const Array& a) { return a.shape(); }, "a"_a);
  module.def("value_id", [](const Array& a) { return a.id(); }, "a"_a);

  nb::class_<TraceObject>(module, "Trace")
      .def(nb::init<>())
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](const TraceObject& self, nb::args) { self.end(); })
      .def_prop_ro("shape_was_read",
                   [](const TraceObject& self) { return self.trace().shape_was_read.load(); })
      .def(
          "watch", [](const TraceObject& self, const Array& a) { return watch(self.trace(), a); },
          "a"_a)
      .def(
          "placeholder",
          [](const TraceObject& self, const Dims& shape, Dtype dtype) {
            return placeholder(self.trace(), {dtype, shape});
          },
          "shape"_a, "dtype"_a);
}

}  // namespace

void bind_transforms(nb::module_& module) {
  bind_tape(module);
  module.def("custom", &custom, "rules"_a.none(), "outputs"_a, "inputs"_a);
  module.def("primitives", [] {
    nb::list rows;
    for (const Primitive& row : primitives()) {
      rows.append(nb::make_tuple(row.name, row.kind == Primitive::Elementwise));
    }
    return rows;
  });

  nb::class_<PlanObject>(module, "Plan")
      .def(nb::init<const Arrays&, const Arrays&>(), "inputs"_a, "outputs"_a)
      .def(
          "__call__",
          [](const PlanObject& self, Arrays inputs) { return (*self.plan)(std::move(inputs)); },
          "inputs"_a)
      .def_prop_ro("captures_tracers",
                   [](const PlanObject& self) { return self.plan->captures_tracers(); })
      .def_prop_ro("ops", [](const PlanObject& self) { return self.plan->step_names(); });
}

}  // namespace lazulite::python
