#pragma once

#include <cstdint>

#define LAZULITE_TABLE alignas(64) inline constexpr
#define LAZULITE_DECODER [[gnu::always_inline]] static inline

#include "quant/affine.h"
#include "quant/iq_blocks.h"
#include "quant/k_blocks.h"

// The table of weight formats, for the code that does not decode them.
namespace lazulite::quant {

// fields.h says what the numbers mean.
struct Format {
  const char* name;
  int type, values, bytes, group, largest, offset, planes;
  bool has_bias, is_minifloat;
  // The decoder's name, with which the GPU's kernels are instantiated.
  const char* decoder;

  template <typename F>
  static constexpr Format of(const char* name, const char* decoder) {
    return {name,        F::kType,   F::kValues, F::kBytes,        F::kGroup,
            F::kLargest, F::kOffset, F::kPlanes, F::kHasBias != 0, F::kIsMinifloat != 0,
            decoder};
  }

  // Its blocks hold their scales. The other formats keep them in an array apart.
  constexpr bool is_gguf() const { return type >= 0; }
  constexpr bool has_byte_codes() const { return bytes >= values; }
  constexpr int64_t bytes_of(int64_t count) const { return count / values * bytes; }
};

inline constexpr Format kFormats[] = {
#define FORMAT(name, ...) Format::of<__VA_ARGS__>(name, #__VA_ARGS__),
#include "quant/formats.def"
#undef FORMAT
};

// Both are null if there is no such format.
inline const Format* gguf_format(int64_t type) {
  for (const Format& format : kFormats) {
    if (format.is_gguf() && format.type == type) return &format;
  }
  return nullptr;
}

inline const Format* packed_format(int64_t bits, int64_t group_size, bool is_affine) {
  for (const Format& format : kFormats) {
    if (!format.is_gguf() && format.has_bias == is_affine && format.values == group_size &&
        8 * format.bytes / format.values == bits)
      return &format;
  }
  return nullptr;
}

}  // namespace lazulite::quant
