#include "cpu/simd/quantized.h"

#include <utility>

namespace lazulite::cpu::LAZULITE_ISA {
namespace {

// Calls `function.operator()<bits>()`.
template <typename Function>
void dispatch_bits(int64_t bits, Function function) {
  [&]<int... Bits>(std::integer_sequence<int, Bits...>) {
    ((bits == Bits ? function.template operator()<Bits>() : void()), ...);
  }(std::integer_sequence<int, 1, 2, 3, 4, 5, 6, 7, 8>());
}

// Gives each of the eight codes in the low bits of a 64-bit word, or of each lane, its own byte.
template <int Bits, typename Words>
[[gnu::always_inline]] inline Words spread_to_bytes(Words word) {
  const auto split = [&word](int codes, uint64_t every) __attribute__((always_inline)) {
    const uint64_t mask = ((uint64_t{1} << (codes * Bits)) - 1) * every;
    word = (word & mask) | ((word >> (codes * Bits)) & mask) << (codes * 8);
  };
  split(4, 1);
  split(2, 0x0000000100000001);
  split(1, 0x0001000100010001);
  return word;
}

// A vector of codes as bytes. It reads up to seven bytes past them.
template <int Bits>
[[gnu::always_inline]] inline Vector<uint64_t> load_as_bytes(const uint8_t* packed) {
  uint64_t words[kLanes<uint64_t>];
  LAZULITE_UNROLL
  for (int lane = 0; lane < kLanes<uint64_t>; ++lane)
    std::memcpy(&words[lane], packed + lane * Bits, 8);
  return spread_to_bytes<Bits>(load(words));
}

void unpack_nibbles(uint8_t* codes, const uint8_t* packed, int64_t count) {
  LAZULITE_INDEPENDENT
  for (int64_t i = 0; i < count / 2; ++i) {
    codes[2 * i] = packed[i] & 15;
    codes[2 * i + 1] = packed[i] >> 4;
  }
}

void unpack(uint8_t* codes, const uint8_t* packed, int64_t count, int64_t bits) {
  dispatch_bits(bits, [&]<int Bits>() {
    if constexpr (Bits == 8) return void(std::memcpy(codes, packed, count));
    if constexpr (Bits == 4) return unpack_nibbles(codes, packed, count);
    int64_t i = 0;
    for (; (count - i - kVectorBytes) * Bits >= 64; i += kVectorBytes) {
      store(reinterpret_cast<uint64_t*>(codes + i), load_as_bytes<Bits>(packed + i / 8 * Bits));
    }
    for (; i < count; i += 8) {
      uint64_t word = 0;
      std::memcpy(&word, packed + i / 8 * Bits, Bits);
      word = spread_to_bytes<Bits>(word);
      std::memcpy(codes + i, &word, 8);
    }
  });
}

// With AVX2's 16 registers, a high tile spills its sums.
constexpr int64_t kTileRows = kVectorBytes == 32 ? Activations::kLowTile : Activations::kHighTile;

}  // namespace

constinit const QuantizedLoops kQuantizedLoops{Panel::kWidth,  kTileRows,    unpack,     expand,
                                               prepared_words, prepare,      interleave, dot_rows,
                                               multiply_tiles, kStreamsIfAny};

}  // namespace lazulite::cpu::LAZULITE_ISA
