// Vectors as wide as this build's instruction set. No operation ever crosses lanes.
//
// Everything in these headers has internal linkage and uses no templates of the standard library: the
// linker would otherwise be free to hand the portable build a copy compiled for AVX-512.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define SELFCOND_INLINE inline __attribute__((always_inline))
#define SELFCOND_UNROLL _Pragma("GCC unroll 64")

namespace selfcond {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class T>
SELFCOND_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
SELFCOND_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
SELFCOND_INLINE T load(const void* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

SELFCOND_INLINE Floats from_bfloat16(Halves halves) {
#if defined(__AVX512F__)
  return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif defined(__AVX2__)
  return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Floats)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

SELFCOND_INLINE Floats from_float16(Halves halves) {
#if defined(__AVX512F__)
  return (Floats)_mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
  return (Floats)_mm256_cvtph_ps((__m128i)halves);
#else
  const Ints bits = __builtin_convertvector(halves, Ints), magnitude = bits & 0x7fff;
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints normal = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
  return (Floats)((Bits)(magnitude < 0x400 ? subnormal : normal) | (Bits)(bits & 0x8000) << 16);
#endif
}

// A double for each lane.
struct Totals {
  using Doubles = double __attribute__((vector_size(4 * kLanes)));
  Doubles low{}, high{};

  template <class Vector>
  SELFCOND_INLINE void add(Vector terms) {
    using Wide = double __attribute__((vector_size(8 * kLanes)));
    const Wide wide = __builtin_convertvector(terms, Wide);
    low += load<Doubles>(&wide);
    high += load<Doubles>(reinterpret_cast<const Doubles*>(&wide) + 1);
  }

  double operator[](int lane) const { return lane < kLanes / 2 ? low[lane] : high[lane - kLanes / 2]; }
};

}  // namespace
}  // namespace selfcond
