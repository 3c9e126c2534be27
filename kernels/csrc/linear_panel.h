// Panels of weights: reading them from a model's own tensor, narrowing them, and widening them again.
#pragma once

#include "linear.h"
#include "simd.h"

namespace selfcond {
namespace {

constexpr int kVectors = 3, kPanel = kVectors * kLanes;  // units in a panel
constexpr int64_t kBlock = 256;                          // rows that meet weights while these are in the cache

constexpr int64_t bytes_of(Format format) { return format > kFloat32 ? 2 : 4; }

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
SELFCOND_INLINE void store(void* address, T value) {
  __builtin_memcpy(address, &value, sizeof value);
}

template <Format F>
SELFCOND_INLINE Floats widen(const char* address) {
  if constexpr (F == kBfloat16) return from_bfloat16(load<Halves>(address));
  if constexpr (F == kFloat16) return from_float16(load<Halves>(address));
  return load<Floats>(address);
}

// Lanes `first` onward of a and b, in turns.
template <int first>
SELFCOND_INLINE Floats zip(Floats a, Floats b) {
#if defined(__clang__)
  Floats zipped;
  SELFCOND_UNROLL for (int i = 0; i < kLanes; ++i) zipped[i] = (i % 2 ? b : a)[first + i / 2];
  return zipped;
#else
  Ints lanes{};
  SELFCOND_UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = first + i / 2 + i % 2 * kLanes;
  return __builtin_shuffle(a, b, lanes);
#endif
}

SELFCOND_INLINE void transpose(const float* source, int64_t stride, float* target) {
  Floats now[kLanes], next[kLanes];
  SELFCOND_UNROLL for (int i = 0; i < kLanes; ++i) now[i] = load<Floats>(source + i * stride);
  SELFCOND_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    SELFCOND_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(now[i], now[i + kLanes / 2]);
      next[2 * i + 1] = zip<kLanes / 2>(now[i], now[i + kLanes / 2]);
    }
    SELFCOND_UNROLL for (int i = 0; i < kLanes; ++i) now[i] = next[i];
  }
  SELFCOND_UNROLL for (int i = 0; i < kLanes; ++i) store(target + i * kPanel, now[i]);
}

// target [count][kPanel] = the live weights of a panel, for the inputs from `first` on.
void stage(const Layer& layer, int64_t panel, int64_t first, int64_t count, float* target) {
  for (int vector = 0; vector < kVectors; ++vector) {
    const int64_t unit = panel * kPanel + vector * kLanes, lanes = min<int64_t>(kLanes, layer.units - unit);
    const float* source = layer.weight + unit * layer.unit_stride + first * layer.input_stride;
    float* column = target + vector * kLanes;
    int64_t k = 0;
    if (layer.unit_stride == 1 && vector == 0 && layer.units - unit >= kPanel) {
      for (; k < count; ++k, source += layer.input_stride) {  // too far apart for the processor to foresee
        for (int line = 0; line < 2 * kPanel; line += 16) __builtin_prefetch(source + 24 * layer.input_stride + line, 0, 2);
        __builtin_memcpy(target + k * kPanel, source, 4 * kPanel);
      }
      return;
    }
    if (layer.input_stride == 1 && lanes == kLanes)
      for (; k + kLanes <= count; k += kLanes) transpose(source + k, layer.unit_stride, column + k * kPanel);
    for (; k < count; ++k)
      for (int lane = 0; lane < kLanes; ++lane)
        column[k * kPanel + lane] = lane < lanes ? source[lane * layer.unit_stride + k * layer.input_stride] : 0;
  }
}

SELFCOND_INLINE Floats magnitude(Floats values) { return (Floats)((Ints)values & 0x7fffffff); }

// Cuts bits off, so it is right only for values that the format holds. The caller checks that it did.
template <Format F>
SELFCOND_INLINE Halves narrow(Floats values) {
  const Bits bits = (Bits)values;
  if constexpr (F == kBfloat16) return __builtin_convertvector(bits >> 16, Halves);
  const Floats size = magnitude(values);
  const Ints subnormal = __builtin_convertvector((size < 0x1p-14f ? size : Floats{}) * 0x1p24f, Ints);
  const Ints half = size < 0x1p-14f ? subnormal : ((Ints)size >> 13) - ((127 - 15) << 10);
  return __builtin_convertvector((Bits)half | (bits >> 16 & 0x8000), Halves);
}

SELFCOND_INLINE bool is_zero(Ints flags) {
  int any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= flags[lane];
  return !any;
}

// Whether the format holds every staged value exactly.
template <Format F>
bool narrow_exactly(const float* staged, int64_t count, char* target) {
  Ints differs{};
  for (int64_t i = 0; i < count * kPanel; i += kLanes) {
    store(target + 2 * i, narrow<F>(load<Floats>(staged + i)));
    differs |= (Ints)widen<F>(target + 2 * i) ^ load<Ints>(staged + i);
  }
  return is_zero(differs);
}

}  // namespace
}  // namespace selfcond
