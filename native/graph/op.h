#pragma once

#include <cstdint>

#include "base/dtype.h"

namespace lazulite {

// A primitive's id. Those registered at run time follow `FirstRegistered`.
enum class Op : uint16_t {
#define ELEMENTWISE(id, ...) id,
#include "graph/elementwise.def"
#undef ELEMENTWISE
#define PRIMITIVE(id, ...) id,
#include "graph/primitives.def"
#undef PRIMITIVE
  FirstRegistered
};

// Which dtypes an elementwise op computes on, and what it gives.
enum class Typing : uint8_t {
  Any,
  Numeric,    // all but bool
  Real,       // all but complex
  Inexact,    // integers are cast to float32
  Floating,   // the same, and complex is refused
  Bits,       // integers and bool
  Integer,    // bool is cast to uint8
  Logical,    // all are cast to bool
  Predicate,  // any, giving bool
  Magnitude,  // any; complex gives float32
};

// The dtype to which operands that promote to `dtype` are cast.
constexpr Dtype operand_type(Typing typing, Dtype dtype) {
  if (typing == Typing::Inexact || typing == Typing::Floating) return at_least_float(dtype);
  if (typing == Typing::Integer) return promote(dtype, dtype == Dtype::Bool ? Dtype::UInt8 : dtype);
  return typing == Typing::Logical ? Dtype::Bool : dtype;
}

constexpr bool admits(Typing typing, Dtype dtype) {
  if (operand_type(typing, dtype) != dtype) return false;
  if (typing == Typing::Numeric) return dtype != Dtype::Bool;
  if (typing == Typing::Real || typing == Typing::Floating) return !is_complex(dtype);
  if (typing == Typing::Bits || typing == Typing::Integer) return !is_inexact(dtype);
  return true;
}

constexpr Dtype result_type(Typing typing, Dtype dtype) {
  if (typing == Typing::Predicate) return Dtype::Bool;
  return typing == Typing::Magnitude && is_complex(dtype) ? Dtype::Float32 : dtype;
}

}  // namespace lazulite
