#pragma once

#include <complex>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/half.h"

namespace lazulite {

using Complex64 = std::complex<float>;

// Enumerator, C++ type, name, and NumPy's letter for the kind.
#define LAZULITE_DTYPES(ROW)               \
  ROW(Bool, bool, "bool", 'b')             \
  ROW(UInt8, uint8_t, "uint8", 'u')        \
  ROW(UInt16, uint16_t, "uint16", 'u')     \
  ROW(UInt32, uint32_t, "uint32", 'u')     \
  ROW(UInt64, uint64_t, "uint64", 'u')     \
  ROW(Int8, int8_t, "int8", 'i')           \
  ROW(Int16, int16_t, "int16", 'i')        \
  ROW(Int32, int32_t, "int32", 'i')        \
  ROW(Int64, int64_t, "int64", 'i')        \
  ROW(Float16, Float16, "float16", 'f')    \
  ROW(BFloat16, BFloat16, "bfloat16", 'f') \
  ROW(Float32, float, "float32", 'f')      \
  ROW(Float64, double, "float64", 'f')     \
  ROW(Complex64, Complex64, "complex64", 'c')

enum class Dtype : uint8_t {
#define ROW(id, type, name, kind) id,
  LAZULITE_DTYPES(ROW)
#undef ROW
};

struct DtypeInfo {
  Dtype dtype;
  const char* name;
  int size;
  char kind;
};

inline constexpr DtypeInfo kDtypes[] = {
#define ROW(id, type, name, kind) {Dtype::id, name, sizeof(type), kind},
    LAZULITE_DTYPES(ROW)
#undef ROW
};
inline constexpr int kDtypeCount = std::extent_v<decltype(kDtypes)>;

constexpr const char* to_text(Dtype dtype) { return kDtypes[static_cast<int>(dtype)].name; }
constexpr int64_t size_of(Dtype dtype) { return kDtypes[static_cast<int>(dtype)].size; }
constexpr char kind_of(Dtype dtype) { return kDtypes[static_cast<int>(dtype)].kind; }
constexpr bool is_integer(Dtype dtype) { return kind_of(dtype) == 'i' || kind_of(dtype) == 'u'; }
constexpr bool is_floating(Dtype dtype) { return kind_of(dtype) == 'f'; }
constexpr bool is_complex(Dtype dtype) { return kind_of(dtype) == 'c'; }
constexpr bool is_inexact(Dtype dtype) { return is_floating(dtype) || is_complex(dtype); }
constexpr bool is_half(Dtype dtype) { return is_floating(dtype) && size_of(dtype) == 2; }

// The type in which kernels compute on values of `dtype`.
constexpr Dtype compute_type(Dtype dtype) { return is_half(dtype) ? Dtype::Float32 : dtype; }
constexpr Dtype at_least_float(Dtype dtype) { return is_inexact(dtype) ? dtype : Dtype::Float32; }

// MLX's promotion: as NumPy's among integers, but an integer never widens a floating type.
constexpr Dtype promote(Dtype a, Dtype b) {
  if (a == b || b == Dtype::Bool) return a;
  if (a == Dtype::Bool) return b;
  const Dtype low = a < b ? a : b;
  const Dtype high = a < b ? b : a;
  if (is_half(low) && is_half(high)) return Dtype::Float32;
  if (is_inexact(high) || kind_of(low) == kind_of(high) || size_of(low) < size_of(high))
    return high;
  if (low == Dtype::UInt8) return Dtype::Int16;
  if (low == Dtype::UInt16) return Dtype::Int32;
  return low == Dtype::UInt32 ? Dtype::Int64 : Dtype::Float32;
}

template <typename T>
inline constexpr Dtype dtype_of = Dtype::Bool;
#define ROW(id, type, name, kind) \
  template <>                     \
  inline constexpr Dtype dtype_of<type> = Dtype::id;
LAZULITE_DTYPES(ROW)
#undef ROW

// Calls `function.operator()<T>()` with the C++ type of `dtype`.
template <typename Function>
decltype(auto) dispatch(Dtype dtype, Function&& function) {
  switch (dtype) {
#define ROW(id, type, name, kind) \
  case Dtype::id:                 \
    return function.template operator()<type>();
    LAZULITE_DTYPES(ROW)
#undef ROW
  }
  __builtin_unreachable();
}

// The same for `float` or `double`, whichever a floating dtype computes in.
template <typename Function>
decltype(auto) dispatch_real(Dtype dtype, Function&& function) {
  if (dtype == Dtype::Float64) return function.template operator()<double>();
  return function.template operator()<float>();
}

// The same for the unsigned integer of `bytes` bytes, which serves to move any dtype.
template <typename Function>
decltype(auto) dispatch_size(int64_t bytes, Function&& function) {
  if (bytes == 1) return function.template operator()<uint8_t>();
  if (bytes == 2) return function.template operator()<uint16_t>();
  if (bytes == 4) return function.template operator()<uint32_t>();
  return function.template operator()<uint64_t>();
}

// C++ leaves a float beyond an integer's range undefined. Here it saturates, and NaN gives 0.
template <typename Integer, typename Real>
Integer saturate(Real value) {
  using Limits = std::numeric_limits<Integer>;
  const bool inside = value > static_cast<Real>(Limits::min()) && value < Real(Limits::max());
  const Integer outside = value > 0 ? Limits::max() : value < 0 ? Limits::min() : 0;
  const Integer truncated = static_cast<Integer>(inside ? value : 0);
  return inside ? truncated : outside;
}

// What `astype` does to one element.
template <typename To, typename From>
To convert(From value) {
  constexpr Dtype to = dtype_of<To>;
  constexpr Dtype from = dtype_of<From>;
  if constexpr (to == from) {
    return value;
  } else if constexpr (is_half(from)) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (to == Dtype::Bool) {
    return value != From(0);
  } else if constexpr (is_complex(from)) {
    return convert<To>(value.real());
  } else if constexpr (is_half(to) && from != Dtype::Float32 && sizeof(From) >= 4) {
    return To(round_to_odd(static_cast<double>(value)));
  } else if constexpr (is_half(to) || is_complex(to)) {
    return To(static_cast<float>(value));
  } else if constexpr (is_floating(from) && to == Dtype::UInt64) {
    return value < 0 ? static_cast<To>(saturate<int64_t>(value)) : saturate<uint64_t>(value);
  } else if constexpr (is_floating(from) && is_integer(to)) {
    // Through a signed type, so that -1.0 wraps around as the integer -1 does.
    using Signed = std::conditional_t<(sizeof(To) < 4 || to == Dtype::Int32), int32_t, int64_t>;
    return static_cast<To>(saturate<Signed>(value));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace lazulite
