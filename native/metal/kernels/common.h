#pragma once

// Each operation rounds on its own: fused programs and sums in two floats depend on that.
#pragma STDC FP_CONTRACT OFF

#include <metal_stdlib>

#include "parameters.h"

namespace precise = metal::precise;

template <typename T>
inline T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
inline T greater(T a, T b) {
  return a < b ? b : a;
}

inline void barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

// A thread's place in a grid of `kMostThreads` to a threadgroup. It may pass 2^32.
inline int64_t position_of(uint group, uint member) {
  return int64_t(group) * kMostThreads + member;
}

// Divides `rest` by `size` and returns the remainder. GPUs divide 64 bits slowly.
inline int64_t take_digit(thread int64_t& rest, int64_t size) {
  const int64_t whole = rest;
  rest = ((whole | size) >> 32) == 0 ? int64_t(uint(whole) / uint(size)) : whole / size;
  return whole - rest * size;
}

inline int64_t pieces_of(int64_t total, int64_t piece) { return (total + piece - 1) / piece; }

// A walk is a table: an element count, a rank, the sizes, and then the strides of each array.
inline int64_t count_of(constant int64_t* walk) { return walk[0]; }

template <int N>
struct Offsets {
  int64_t of[N];
};

template <int N>
inline Offsets<N> locate(constant int64_t* walk, int64_t position) {
  const int rank = int(walk[1]);
  constant int64_t* sizes = walk + 2;
  Offsets<N> offsets = {};
  for (int axis = rank - 1; axis >= 0; --axis) {
    const int64_t index = axis == 0 ? position : take_digit(position, sizes[axis]);
    for (int i = 0; i < N; ++i) offsets.of[i] += index * sizes[(i + 1) * rank + axis];
  }
  return offsets;
}

inline int64_t offset_of(constant int64_t* walk, int64_t position) {
  return locate<1>(walk, position).of[0];
}

template <typename T>
inline T item_at(device const uchar* bytes, int64_t offset) {
  return reinterpret_cast<device const T*>(bytes)[offset];
}

// An index beyond int64 becomes its largest.
inline int64_t index_at(device const uchar* bytes, constant IndexType& type, int64_t offset) {
  const bool is_signed = type.is_signed != 0;
  if (type.bytes == 4) {
    return is_signed ? int64_t(item_at<int>(bytes, offset)) : int64_t(item_at<uint>(bytes, offset));
  }
  if (type.bytes == 2) {
    return is_signed ? int(item_at<short>(bytes, offset)) : int(item_at<ushort>(bytes, offset));
  }
  if (type.bytes == 1) return is_signed ? int(item_at<int8_t>(bytes, offset)) : int(bytes[offset]);
  const int64_t index = item_at<int64_t>(bytes, offset);
  return is_signed || index >= 0 ? index : int64_t(~uint64_t(0) >> 1);
}

// The offset of a pick that is out of range.
inline int64_t nowhere() { return int64_t(uint64_t(1) << 63); }

inline int64_t index_in(device const uchar* bytes, constant IndexList& list, int64_t place) {
  return index_at(bytes, list.type, place * list.stride);
}

// Tells the host of a bad value, which it raises when the result is asked for. The first one wins.
inline void report(device metal::atomic_uint* fault, int64_t value, uint which) {
  if (metal::atomic_exchange_explicit(fault, 1u, metal::memory_order_relaxed) != 0) return;
  metal::atomic_store_explicit(fault + 1, which, metal::memory_order_relaxed);
  metal::atomic_store_explicit(fault + 2, uint(value), metal::memory_order_relaxed);
  metal::atomic_store_explicit(fault + 3, uint(value >> 32), metal::memory_order_relaxed);
}
