// A bitonic sorting network over rows of vectors: it sorts every lane at once, with no shuffle or branch.
//
// Each trip to memory takes a block of rows through as many levels of the network as the registers allow.
// Every comparator puts the smaller key first, so rows past the end act as padding and need not exist.
#pragma once

#include "keys.h"

namespace selfcond {
namespace {

constexpr int kBlockLevels = 4, kBlock = 1 << kBlockLevels;
constexpr int kTripLevels = kRegisters == 32 ? 4 : 3;

// Where a row lies. The gaps spread the network's power-of-two strides over the sets of the cache.
constexpr int64_t slot(int64_t row) { return row + (row >> 6) * (64 / sizeof(Ints)); }

constexpr int64_t whole_blocks(int64_t rows) { return (rows + kBlock - 1) & -kBlock; }

SELFCOND_INLINE void exchange(Ints& a, Ints& b) {
  const Ints low = min(a, b);
#if defined(__AVX512F__)
  // Intel has one port for a 512-bit integer min or max, and two for this three-way xor.
  b = (Ints)_mm512_ternarylogic_epi32((__m512i)b, (__m512i)a, (__m512i)low, 0x96);
#else
  b = max(a, b);
#endif
  a = low;
}

// Batcher's odd-even merge sort, which needs fewer comparators than the bitonic one.
template <int Size, int Gap, int First>
SELFCOND_INLINE void odd_even_merge(Ints* v) {
  if constexpr (2 * Gap < Size) {
    odd_even_merge<Size, 2 * Gap, First>(v);
    odd_even_merge<Size, 2 * Gap, First + Gap>(v);
    SELFCOND_UNROLL
    for (int i = First + Gap; i < First + Size - Gap; i += 2 * Gap) exchange(v[i], v[i + Gap]);
  } else {
    exchange(v[First], v[First + Gap]);
  }
}

template <int Size>
SELFCOND_INLINE void sort_registers(Ints* v) {
  if constexpr (Size > 1) {
    sort_registers<Size / 2>(v);
    sort_registers<Size / 2>(v + Size / 2);
    odd_even_merge<Size, 1, 0>(v);
  }
}

// Sorts a bitonic sequence or, when Mirrored, two ascending halves.
template <int Size, bool Mirrored>
SELFCOND_INLINE void merge_registers(Ints* v) {
  if constexpr (Size > 1) {
    SELFCOND_UNROLL
    for (int i = 0; i < Size / 2; ++i) exchange(v[i], v[Mirrored ? Size - 1 - i : i + Size / 2]);
    merge_registers<Size / 2, false>(v);
    merge_registers<Size / 2, false>(v + Size / 2);
  }
}

// The first log2(Ways) levels of a merge of `span` rows, of which only `count` exist when Ragged.
template <int Ways, bool Mirrored, bool Ragged>
void merge_levels(Ints* rows, int64_t span, int64_t count) {
  const int64_t stride = span / Ways;
  for (int64_t first = 0; first < stride; ++first) {
    const int64_t last = Mirrored ? stride - 1 - first : first;
    Ints* const lower = rows + slot(first);
    Ints* const upper = rows + slot(last);
    const auto exists = [&](int i) { return !Ragged || i < Ways / 2 || i * stride + last < count; };
    const auto row = [&](int i) -> Ints& { return (i < Ways / 2 ? lower : upper)[slot(i * stride)]; };
    Ints v[Ways];
    SELFCOND_UNROLL
    for (int i = 0; i < Ways; ++i) v[i] = exists(i) ? row(i) : Ints{} + kPadding;
    merge_registers<Ways, Mirrored>(v);
    SELFCOND_UNROLL
    for (int i = 0; i < Ways; ++i)
      if (exists(i)) row(i) = v[i];
  }
}

template <bool Mirrored>
void merge(Ints* rows, int64_t span, int64_t count);

template <int Ways, bool Mirrored>
SELFCOND_INLINE void merge_by(Ints* rows, int64_t span, int64_t count) {
  if (count < span)
    merge_levels<Ways, Mirrored, true>(rows, span, count);
  else
    merge_levels<Ways, Mirrored, false>(rows, span, count);
  const int64_t part = span / Ways;
  if (part == kBlock) {
    for (int64_t first = 0; first < count; first += kBlock) {
      Ints v[kBlock], *block = rows + slot(first);
      SELFCOND_UNROLL
      for (int i = 0; i < kBlock; ++i) v[i] = block[i];
      merge_registers<kBlock, false>(v);
      SELFCOND_UNROLL
      for (int i = 0; i < kBlock; ++i) block[i] = v[i];
    }
  } else {
    for (int64_t first = 0; first < count; first += part)
      merge<false>(rows + slot(first), part, min(part, count - first));
  }
}

// `span` is a power of two above kBlock, and the first `count` of its rows exist.
template <bool Mirrored>
void merge(Ints* rows, int64_t span, int64_t count) {
  while (span > kBlock && count <= span / 2) span /= 2;
  if (span == kBlock) {
    merge_levels<kBlock, false, false>(rows, kBlock, kBlock);
    return;
  }
  // Share the levels above the last block's evenly among the fewest trips.
  const int levels = __builtin_ctzll(span) - kBlockLevels;
  const int trips = (levels + kTripLevels - 1) / kTripLevels;
  switch ((levels + trips - 1) / trips) {
    case 1: return merge_by<2, Mirrored>(rows, span, count);
    case 2: return merge_by<4, Mirrored>(rows, span, count);
    case 3: return merge_by<8, Mirrored>(rows, span, count);
    default: return merge_by<1 << kTripLevels, Mirrored>(rows, span, count);
  }
}

// Sorts `count` rows, a multiple of kBlock, whose blocks have been through sort_registers.
inline void merge_blocks(Ints* rows, int64_t count) {
  if (count <= kBlock) return;
  const int64_t half = int64_t{1} << (63 - __builtin_clzll(count - 1));
  merge_blocks(rows, half);
  merge_blocks(rows + slot(half), count - half);
  merge<true>(rows, 2 * half, count);
}

}  // namespace
}  // namespace selfcond
