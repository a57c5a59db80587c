// Eight codes of `Bits` bits fill `Bits` bytes, lowest bits first, and such a set never straddles
// a row.

#include "common.h"

template <int Bits>
inline uint64_t set_at(device const uchar* codes, int64_t set) {
  if (Bits == 2) return item_at<ushort>(codes, set);
  if (Bits == 4) return item_at<uint>(codes, set);
  if (Bits == 8) {
    return uint64_t(item_at<uint>(codes, 2 * set + 1)) << 32 | item_at<uint>(codes, 2 * set);
  }
  uint64_t word = 0;
  for (int i = 0; i < Bits; ++i) word |= uint64_t(codes[set * Bits + i]) << (8 * i);
  return word;
}

template <int Bits>
inline uint code_in(uint64_t set, int place) {
  return uint(set >> (Bits * place)) & ((1u << Bits) - 1);
}

template <int Bits>
kernel void pack_codes(device const uchar* codes [[buffer(0)]],
                       device uchar* packed [[buffer(1)]],
                       constant int64_t& set_count [[buffer(2)]],
                       uint group [[threadgroup_position_in_grid]],
                       uint member [[thread_index_in_threadgroup]]) {
  const int64_t set = position_of(group, member);
  if (set >= set_count) return;
  uint64_t word = 0;
  for (int i = 0; i < 8; ++i) word |= uint64_t(code_in<Bits>(codes[8 * set + i], 0)) << (Bits * i);
  for (int i = 0; i < Bits; ++i) packed[set * Bits + i] = uchar(word >> (8 * i));
}

template <int Bits>
kernel void unpack_codes(device const uchar* packed [[buffer(0)]],
                         device uchar* codes [[buffer(1)]],
                         constant int64_t& set_count [[buffer(2)]],
                         uint group [[threadgroup_position_in_grid]],
                         uint member [[thread_index_in_threadgroup]]) {
  const int64_t set = position_of(group, member);
  if (set >= set_count) return;
  const uint64_t word = set_at<Bits>(packed, set);
  for (int i = 0; i < 8; ++i) codes[8 * set + i] = uchar(code_in<Bits>(word, i));
}
