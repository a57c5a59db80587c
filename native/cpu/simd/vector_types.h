#pragma once

#include <cstring>

#include "cpu/instruction_set.h"

// Tells the vectorizer that an output is either apart from each input or exactly on it.
#ifdef __clang__
#define LAZULITE_INDEPENDENT _Pragma("clang loop interleave(enable)")
#else
#define LAZULITE_INDEPENDENT _Pragma("GCC ivdep")
#endif
#define LAZULITE_UNROLL _Pragma("GCC unroll 16")

namespace lazulite::cpu::LAZULITE_ISA {

LAZULITE_DECLARE_LOOPS

#ifdef __AVX512F__
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <typename T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

// The 16-byte parts of a vector. Shuffles within them are the cheap ones.
inline constexpr int kParts = kVectorBytes / 16;

// There are no vectors of the half types, and Clang would stop at an overload that asked for one.
template <typename T>
struct VectorOf {};
template <typename T>
  requires std::is_arithmetic_v<T>
struct VectorOf<T> {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <typename T>
using Vector = typename VectorOf<T>::Type;

// The same bits, as lanes of T.
template <typename T, typename Other>
[[gnu::always_inline]] inline Vector<T> as_lanes(Other vector) {
  return reinterpret_cast<Vector<T>>(vector);
}

// Subtracting zero changes no value, not even -0, and so compiles to the broadcast alone.
template <typename T>
inline Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <typename T>
inline Vector<T> load(const T* from) {
  Vector<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename T>
inline void store(T* to, Vector<T> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// a * b + c, fused where the instruction set can. Nothing else is ever contracted.
template <typename T>
inline T multiply_add(T a, T b, T c) {
  return a * b + c;
}

}  // namespace lazulite::cpu::LAZULITE_ISA
