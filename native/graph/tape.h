#pragma once

#include <optional>

#include "graph/array.h"

namespace lazulite {

// A node as the transforms see it: a snapshot, which evaluation does not change.
struct TapeEntry {
  Op op;
  Stream stream;
  AttributesRef attributes;
  Arrays inputs;
  Arrays outputs;

  // The same op on other inputs, which must have the same dtypes.
  Arrays with_inputs(Arrays others) const;
};

// The nodes behind `outputs`, inputs first: all of them, or those that derive from `sources`.
// If all of these are leaves, only recorded nodes count.
std::vector<TapeEntry> record_tape(const Arrays& outputs, const std::optional<Arrays>& sources);

// The node that makes `array`, unless that is a constant by now. Its outputs are left out.
std::optional<TapeEntry> producer_of(const Array& array);

Ref<Trace> begin_trace();
// `array` behind a fresh identity node that belongs to `trace`.
Array watch(Trace& trace, const Array& array);
// A value of `trace` that has a type and no data.
Array placeholder(Trace& trace, const Type& type);
void end_trace(Trace& trace);

}  // namespace lazulite
