#pragma once

#include "cpu/simd/vector.h"

// The vector layer's stores for memory that will have left the caches before it is read again.
// They spare the core from first fetching what they overwrite.
namespace lazulite::cpu::LAZULITE_ISA {

// `to` is aligned to a vector. Call `finish_streaming` before another thread reads it.
template <typename T>
inline void stream(T* to, Vector<T> vector) {
#ifdef __AVX512F__
  _mm512_stream_ps(reinterpret_cast<float*>(to), as_lanes<float>(vector));
#elif defined(__AVX2__)
  _mm256_stream_ps(reinterpret_cast<float*>(to), as_lanes<float>(vector));
#else
  store(to, vector);
#endif
}

inline void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

}  // namespace lazulite::cpu::LAZULITE_ISA
