#pragma once

#include <memory>
#include <vector>

#include "base/pooled.h"
#include "graph/primitive.h"
#include "graph/stream.h"

namespace lazulite {

struct Node;
struct Value;

// Marks what derives from a transform's arguments. While the trace is active, such values keep
// their history through evaluation; afterwards they are ordinary values.
struct Trace : Counted {
  Trace();
  ~Trace();

  const uint64_t id;
  // Names the thread that began it, until that thread ends it.
  std::atomic<const void*> owner;
  std::atomic<bool> active{true};
  // Whether it marks values that derive from another thread's trace as well.
  std::atomic<bool> stands_for_others{false};
  // Whether Python has read the shape of one of its values, which the graph may then depend on.
  std::atomic<bool> shape_was_read{false};
  // Evaluated values whose history is to be dropped when the trace ends.
  std::vector<Ref<Value>> holding_history;
};

// One immutable array, computed or not. Its type, id and marks never change; the rest is written
// under the graph lock, and the tensor's memory may be read once the value is ready.
struct Value : Counted, Pooled<Value> {
  Value(Tensor tensor, uint64_t id) : tensor(std::move(tensor)), id(id) {}
  ~Value();
  // Not inline, so that every library gives values back to the core's own free list.
  static void destroy(Value* value);

  Tensor tensor;
  const uint64_t id;
  Ref<Node> node;
  Ref<Trace> trace;
  std::atomic<bool> ready{false};
  // Set for a leaf, which has a number, and for the inexact values that derive from one.
  bool is_tracked = false;
  uint64_t leaf = 0;

  bool is_ready() const { return ready.load(std::memory_order_acquire); }
  bool is_traced() const { return trace && trace->active.load(std::memory_order_relaxed); }
  // Whether it keeps its node for a backward pass. Hold the graph lock.
  bool is_recorded() const;
};

// A handle: copies share the value, and assigning to one rebinds that one alone.
class Array {
 public:
  Array() = default;
  explicit Array(Ref<Value> value) : value_(std::move(value)) {}
  // An array that is already computed.
  explicit Array(Tensor tensor);

  template <typename T>
  static Array scalar(T item, Dtype dtype) {
    Tensor tensor = Tensor::allocated(dtype, {});
    dispatch(dtype, [&]<typename Stored>() { *tensor.as<Stored>() = convert<Stored>(item); });
    return Array(std::move(tensor));
  }

  Value* value() const { return value_.get(); }
  const Type& type() const { return value_->tensor; }
  // Only for an evaluated array.
  const Tensor& tensor() const { return value_->tensor; }
  Dtype dtype() const { return type().dtype; }
  const Dims& shape() const { return type().shape; }
  int64_t rank() const { return type().rank(); }
  int64_t size() const { return type().size(); }
  uint64_t id() const { return value_->id; }

 private:
  Ref<Value> value_;
};

using Arrays = SmallVector<Array, 3>;

// Where a plan's replay stopped, so that a failed or interrupted one can go on.
struct Replay {
  std::vector<Tensor> slots;
  size_t next_step = 0;
};

// One application of a primitive. Its outputs own it, and it does not know them: a single output
// is computed straight into its value, and several wait in `results` until their values ask.
struct Node : Counted, Pooled<Node> {
  ~Node();
  static void destroy(Node* node);

  Op op;
  Stream stream;
  AttributesRef attributes;
  Arrays inputs;
  // Its outputs' ids count up from this. Ids follow creation, so they sort a graph topologically.
  uint64_t id;

  std::vector<Tensor> results;
  std::unique_ptr<Replay> replay;
  bool finished = false;
  bool running = false;
  // Whether it keeps its inputs until a backward pass frees them; see graph/tracking.h.
  bool is_recorded = false;
  // Set once an output has a second value, so that the first to ask must not take the result away.
  bool results_are_shared = false;

  // Scratch for whichever walk holds the graph lock, in place of a hash map.
  uint64_t last_walk = 0;
  size_t walk_index = 0;
};

inline bool Value::is_recorded() const { return is_tracked && node && node->is_recorded; }

// Which of two active traces is to mark a value that derives from both. It outlives the other.
Trace* longer_lived(Trace* first, Trace* second);

// No value made from now on has a smaller id.
uint64_t next_id();

// Adds a node on the current stream, after shape inference has accepted it.
Arrays apply_multiple(Op op, Arrays inputs, AttributesRef attributes = {});
Array apply(Op op, Arrays inputs, AttributesRef attributes = {});

template <typename Fields>
  requires requires { Fields::kNames; }
Array apply(Op op, Arrays inputs, Fields fields) {
  return apply(op, std::move(inputs), make_attributes(std::move(fields)));
}

// A value for output `index` of the node that made `sibling`.
Array sibling_of(const Value& sibling, size_t index);

}  // namespace lazulite
