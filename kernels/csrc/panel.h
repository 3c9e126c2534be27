// A panel is the run of units that is read in one sweep over the sentences.
#pragma once

#include "keys.h"
#include "scoring.h"

namespace selfcond {
namespace {

struct Panel {
  const char* const* rows;  // [entries]
  int64_t offset;           // bytes from the start of a row to the panel
  Dtype dtype;
  int units;
};

template <Dtype Type>
SELFCOND_INLINE Floats load_responses(const char* address) {
  if constexpr (Type == Dtype::float32) return load<Floats>(address);
  if constexpr (Type == Dtype::float16) return from_float16(load<Halves>(address));
  if constexpr (Type == Dtype::bfloat16) return from_bfloat16(load<Halves>(address));
}

// Reads no further than `units`, and gives zeros for the other lanes.
template <Dtype Type>
SELFCOND_INLINE Floats load_responses(const char* address, int units) {
  if (units >= kLanes) return load_responses<Type>(address);
  char row[sizeof(Floats)] = {};
  __builtin_memcpy(row, address, units * item_bytes(Type));
  return load_responses<Type>(row);
}

// Rows lie a page or more apart, and on the same few sets of the cache. A panel that many concepts read is
// therefore staged: copied once, to one cache line an entry.
constexpr int kStagedUnits = 16;

struct Line {
  Floats tiles[kStagedUnits / kLanes];

  float operator[](int unit) const { return load<float>(reinterpret_cast<const char*>(tiles) + 4 * unit); }
};

// Returns whether every response is finite and fits a key.
template <Dtype Type>
bool stage_as(const Panel& panel, int64_t entries, Line* lines) {
  constexpr int kAhead = 16;
  Range range;
  for (int64_t entry = 0; entry < entries; ++entry) {
    __builtin_prefetch(panel.rows[min(entry + kAhead, entries - 1)] + panel.offset);
    const char* const row = panel.rows[entry] + panel.offset;
    for (int unit = 0; unit < panel.units; unit += kLanes) {
      const Floats responses = load_responses<Type>(row + unit * item_bytes(Type), panel.units - unit);
      range.add(lines[entry].tiles[unit / kLanes] = responses);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane)
    if (!range.fits(lane)) return false;
  return true;
}

inline bool stage(const Panel& panel, int64_t entries, Line* lines) {
  switch (panel.dtype) {
    case Dtype::float32: return stage_as<Dtype::float32>(panel, entries, lines);
    case Dtype::float16: return stage_as<Dtype::float16>(panel, entries, lines);
    default: return stage_as<Dtype::bfloat16>(panel, entries, lines);
  }
}

}  // namespace
}  // namespace selfcond
