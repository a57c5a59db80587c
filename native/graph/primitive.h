#pragma once

#include <span>
#include <string_view>

#include "base/errors.h"
#include "base/tensor.h"
#include "graph/attributes.h"
#include "graph/op.h"

namespace lazulite {

inline constexpr int kVariadic = -1;
inline constexpr size_t kMaxPrimitives = 512;

using Types = SmallVector<Type, 1>;

// All that shape inference may look at, so that it can be run again for other shapes.
struct Query {
  Op op;
  const char* name;
  const Attributes* attributes;
  std::span<const Type* const> inputs;

  const Type& input(size_t index) const { return *inputs[index]; }
  template <typename Fields>
  const Fields& arguments() const {
    return attributes->as<Fields>();
  }
};

struct Primitive {
  enum Kind : uint8_t {
    Elementwise,  // runs inside a fused program
    View,         // shares its input's memory where it can
    Compute,
    Control,  // means something to the evaluator
  };

  const char* name;
  int arity;
  Kind kind;
  // Gives the outputs' types, and refuses any input on which the kernel would not be safe.
  Types (*infer)(const Query&);
  Typing typing = Typing::Any;
  const char* docstring = nullptr;
};

// Indexed by `Op`.
std::span<const Primitive> primitives();
inline const Primitive& primitive(Op op) { return primitives()[static_cast<size_t>(op)]; }
inline const char* name_of(Op op) { return primitive(op).name; }
inline bool is_elementwise(Op op) { return primitive(op).kind == Primitive::Elementwise; }

// Adds a primitive. Each back end that is to run it must then be given a kernel.
Op register_primitive(const Primitive& primitive);

namespace infer {
Types elementwise(const Query&);
#define PRIMITIVE(id, name, arity, kind, family) Types family(const Query&);
#include "graph/primitives.def"
#undef PRIMITIVE
}  // namespace infer

}  // namespace lazulite
