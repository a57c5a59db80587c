#include "cpu/simd/functors.h"

namespace lazulite::cpu::LAZULITE_ISA {
namespace {

// The vectorizer does not load a bool, so loops read one as the byte that it is.
template <typename T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

template <typename T>
[[gnu::always_inline]] inline T element(const void* array, int64_t index) {
  return static_cast<T>(static_cast<const Stored<T>*>(array)[index]);
}

template <typename Result, typename Computed>
[[gnu::always_inline]] inline Result as_result(Computed value) {
  if constexpr (std::is_same_v<Computed, Complex64>) {
    return convert<Result>(value);
  } else {
    return static_cast<Result>(value);
  }
}

template <typename Functor, int Arity, typename T, typename Result>
void apply_loop(void* out, int64_t count, const void* a, const void* b, const void* c) {
  LAZULITE_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    Result result;
    if constexpr (Arity == 1) {
      result = as_result<Result>(Functor::apply(element<T>(a, i)));
    } else if constexpr (Arity == 2) {
      result = as_result<Result>(Functor::apply(element<T>(a, i), element<T>(b, i)));
    } else {
      result = Functor::apply(element<uint8_t>(a, i), element<T>(b, i), element<T>(c, i));
    }
    static_cast<Stored<Result>*>(out)[i] = result;
  }
}

// Sine, cosine and tangent: huge angles are rare, and are left to the double-precision library.
template <typename Functor>
void angle_loop(void* out, int64_t count, const void* a, const void*, const void*) {
  const float* angles = static_cast<const float*>(a);
  const auto is_huge = [](float x) { return std::fabs(x) > math::kLargestAngle; };
  int32_t any_huge = 0;
  for (int64_t i = 0; i < count; ++i) any_huge |= is_huge(angles[i]);
  if (!any_huge) return apply_loop<Functor, 1, float, float>(out, count, a, nullptr, nullptr);
  for (int64_t i = 0; i < count; ++i) {
    const float x = angles[i];
    static_cast<float*>(out)[i] = is_huge(x) ? Functor::apply(double{x}) : Functor::apply(x);
  }
}

template <Op op, typename Functor, int Arity, Typing typing>
Loop loop_for(Dtype operands) {
  return dispatch(operands, []<typename T>() -> Loop {
    constexpr Dtype result = result_type(typing, dtype_of<T>);
    using Result = std::conditional_t<result == dtype_of<T>, T,
                                      std::conditional_t<result == Dtype::Bool, bool, float>>;
    if constexpr (!admits(typing, dtype_of<T>) || is_half(dtype_of<T>)) {
      return {nullptr};
    } else if constexpr (std::is_same_v<T, float> &&
                         (op == Op::Sin || op == Op::Cos || op == Op::Tan)) {
      return {angle_loop<Functor>};
    } else {
      return {apply_loop<Functor, Arity, T, Result>};
    }
  });
}

Loop op_loop(Op op, Dtype operands) {
  switch (op) {
#define ELEMENTWISE(id, name, arity, typing, docstring) \
  case Op::id:                                          \
    return loop_for<Op::id, functors::id, arity, Typing::typing>(operands);
#include "graph/elementwise.def"
#undef ELEMENTWISE
    default:
      return {nullptr};
  }
}

template <typename From, typename To>
void convert_loop(void* out, int64_t count, const void* in, const void*, const void*) {
  int64_t i = 0;
  // The compiler does not find the instructions that convert float16.
  if constexpr ((std::is_same_v<From, Float16> && std::is_same_v<To, float>) ||
                (std::is_same_v<From, float> && std::is_same_v<To, Float16>)) {
    for (; i + kLanes<float> <= count; i += kLanes<float>) {
      store(static_cast<To*>(out) + i, load(static_cast<const From*>(in) + i));
    }
  }
  LAZULITE_INDEPENDENT
  for (; i < count; ++i) {
    const To converted = convert<To>(static_cast<const Stored<From>*>(in)[i]);
    if constexpr (is_half(dtype_of<To>)) {
      static_cast<uint16_t*>(out)[i] = converted.bits;
    } else {
      static_cast<Stored<To>*>(out)[i] = converted;
    }
  }
}

template <size_t Bytes>
void copy_loop(void* out, int64_t count, const void* in, const void*, const void*) {
  // For a block this short, a plain loop streams faster than memcpy.
  uint8_t* to = static_cast<uint8_t*>(out);
  const uint8_t* from = static_cast<const uint8_t*>(in);
  int64_t left = count * Bytes;
  for (; left >= kVectorBytes; left -= kVectorBytes, to += kVectorBytes, from += kVectorBytes)
    store(to, load(from));
  std::memmove(to, from, left);
}

Loop cast_loop(Dtype from, Dtype to) {
  return dispatch(from, [to]<typename From>() {
    return dispatch(to, []<typename To>() -> Loop {
      if constexpr (std::is_same_v<From, To>) {
        return {copy_loop<sizeof(To)>};
      } else {
        return {convert_loop<From, To>};
      }
    });
  });
}

// Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", with 20 rounds.
void threefry(uint32_t* low, uint32_t* high, int64_t count, const uint32_t* key, uint32_t first,
              uint32_t second) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  LAZULITE_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    uint32_t x = first + static_cast<uint32_t>(i) + keys[0];
    uint32_t y = second + static_cast<uint32_t>(i) + keys[1];
    LAZULITE_UNROLL
    for (uint32_t group = 0; group < 5; ++group) {
      LAZULITE_UNROLL
      for (int round = 0; round < 4; ++round) {
        x += y;
        y = std::rotl(y, kRotations[group % 2][round]) ^ x;
      }
      x += keys[(group + 1) % 3];
      y += keys[(group + 2) % 3] + group + 1;
    }
    low[i] = x;
    high[i] = y;
  }
}

}  // namespace

constinit const ElementwiseLoops kElementwiseLoops{op_loop, cast_loop, threefry};

}  // namespace lazulite::cpu::LAZULITE_ISA
