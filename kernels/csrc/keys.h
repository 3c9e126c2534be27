// A response and its label in one 32-bit integer that sorts by response, then by label.
//
// The label's bit comes out of the exponent, so a key is exact for zero and for magnitudes between 2^-64
// and 2^64. `Range` tells which units stay within that.
#pragma once

#include "simd.h"

namespace selfcond {
namespace {

constexpr int32_t kFloor = (127 - 64) << 23, kCeiling = (127 + 64) << 23, kInfinity = 255 << 23;
constexpr int32_t kPadding = INT32_MAX;  // sorts last

SELFCOND_INLINE Ints magnitudes(Floats responses) { return (Ints)responses & INT32_MAX; }

SELFCOND_INLINE Ints to_keys(Floats responses, uint32_t label) {
  const Ints size = max(magnitudes(responses) - kFloor, Ints{});  // both zeros become 0
  return (Ints)((Bits)((Ints)responses < 0 ? -size : size) << 1 | label);
}

inline float from_key(int32_t key) {
  const int32_t size = key >> 1;
  const int32_t bits = size ? (size < 0 ? -size : size) + kFloor : 0;
  return size < 0 ? -load<float>(&bits) : load<float>(&bits);
}

struct Range {
  Ints largest{};
  Bits below_smallest = ~Bits{};  // one less than the smallest magnitude, so that zero wraps out of the way

  SELFCOND_INLINE void add(Floats responses) {
    largest = max(largest, magnitudes(responses));
    below_smallest = min(below_smallest, (Bits)magnitudes(responses) - 1);
  }

  bool finite(int lane) const { return largest[lane] < kInfinity; }
  bool fits(int lane) const { return largest[lane] < kCeiling && below_smallest[lane] >= uint32_t{kFloor}; }
};

}  // namespace
}  // namespace selfcond
