#pragma once

#include "cpu/instruction_set.h"

// From what is known at run time to the template arguments of a loop.
namespace lazulite::cpu::LAZULITE_ISA {

// Calls `function.operator()<Stored>()` with the type that a matrix computed in T is stored in.
template <typename T, typename Function>
void dispatch_stored(Dtype dtype, Function function) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::BFloat16) return function.template operator()<BFloat16>();
    if (dtype == Dtype::Float16) return function.template operator()<Float16>();
  }
  function.template operator()<T>();
}

// Calls `function.operator()<count>()`, for a count from 1 to Most.
template <int Most, typename Function>
[[gnu::always_inline]] inline void dispatch_count(int64_t count, Function function) {
  if constexpr (Most > 1) {
    if (count < Most) return dispatch_count<Most - 1>(count, function);
  }
  function.template operator()<Most>();
}

// Calls `function.operator()<group_size>()`.
template <typename Function>
void dispatch_group_size(int64_t group_size, Function function) {
  if (group_size == 16) return function.template operator()<16>();
  if (group_size == 32) return function.template operator()<32>();
  if (group_size == 64) return function.template operator()<64>();
  function.template operator()<128>();
}

}  // namespace lazulite::cpu::LAZULITE_ISA
