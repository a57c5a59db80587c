#pragma once

#include <bit>
#include <cstdint>

namespace lazulite {

// Narrows so that a second, shorter rounding gives what one rounding of `wide` would have given:
// an inexact result is truncated and its last bit set.
inline float round_to_odd(double wide) {
  const float nearest = static_cast<float>(wide);
  if (nearest == wide || wide != wide) return nearest;
  const bool overshot = wide > 0 ? nearest > wide : nearest < wide;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(nearest) - overshot) | 1);
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value);
    const uint32_t nearest_even = wide + 0x7fff + ((wide >> 16) & 1);
    bits = static_cast<uint16_t>((value != value ? wide | 0x400000 : nearest_even) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  explicit Float16(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7fffffff;
    uint32_t narrow;
    if (magnitude >= kOverflow) {
      narrow = value != value ? 0x7e00 : 0x7c00;
    } else if (magnitude < kSmallestNormal) {
      // Beside 0.5 a float's last bit is worth 2^-24, so the addition does the rounding.
      narrow = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) & 0x7ff;
    } else {
      narrow = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(narrow | ((wide >> 16) & 0x8000));
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fffu;
    uint32_t wide = (magnitude << 13) + kRebias;
    if (magnitude >= 0x7c00) wide += kRebias;
    if (magnitude < 0x400) {
      wide = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24f);
    }
    return std::bit_cast<float>(wide | ((bits & 0x8000u) << 16));
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
  static constexpr uint32_t kOverflow = (127 + 16) << 23;
};

}  // namespace lazulite
