// Scoring one concept by itself.
//
// A tile is kLanes neighbouring units: its responses become keys, are sorted, and are ranked in one pass.
#pragma once

#include "panel.h"
#include "ranking.h"

namespace selfcond {
namespace {

// Memory serves several cache lines of a row faster than one, but a panel's keys should stay in cache.
constexpr int kPanelUnits = 64;
constexpr int64_t kPanelBytes = 1 << 20;

int64_t tile_slots(int64_t sentences) { return slot(whole_blocks(sentences)) + 1; }

int64_t panel_units(int64_t sentences) {
  return max<int64_t>(16, min<int64_t>(kPanelUnits, kPanelBytes / (4 * sentences) & -16));
}

int64_t alone_bytes(int64_t sentences, int64_t units) {
  return (units / kLanes * tile_slots(sentences) + sentences / kStretch + 1) * sizeof(Ints);
}

struct Tile {
  Ints* rows;
  Range range;
  Totals sums[2];  // by label
};

// Turns up to a block of rows into sorted keys. The first `positives` of them are positive.
template <Dtype Type>
SELFCOND_INLINE void read_mixed_block(const char* const* sources, int64_t offset, int units, int64_t count,
                                      int64_t positives, Tile& tile, Ints* block) {
  for (int i = 0; i < kBlock; ++i) block[i] = Ints{} + kPadding;
  for (int i = 0; i < count; ++i) {
    const Floats responses = load_responses<Type>(sources[i] + offset, units);
    tile.range.add(responses);
    tile.sums[i < positives].add(responses);
    block[i] = to_keys(responses, i < positives);
  }
  sort_registers<kBlock>(block);
}

// The same for a full block of one class and kLanes units, in registers.
template <Dtype Type>
SELFCOND_INLINE void read_block(const char* const* sources, int64_t offset, bool label, Tile& tile,
                                Ints* block) {
  Ints v[kBlock];
  Range range = tile.range;
  Totals sum = tile.sums[label];
  SELFCOND_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    __builtin_prefetch(sources[i + kBlock] + offset + kLanes * item_bytes(Type) - 1, 0, 2);
    const Floats responses = load_responses<Type>(sources[i] + offset);
    range.add(responses);
    sum.add(responses);
    v[i] = to_keys(responses, label);
  }
  tile.range = range;
  tile.sums[label] = sum;
  sort_registers<kBlock>(v);
  SELFCOND_UNROLL
  for (int i = 0; i < kBlock; ++i) block[i] = v[i];
}

template <Dtype Type>
void read_panel(const Panel& panel, const Concept& own, Tile* tiles) {
  for (int64_t first = 0; first < own.sentences; first += kBlock) {
    const int64_t count = min<int64_t>(kBlock, own.sentences - first), positives = own.positives - first;
    // This block's rows, then the next one's to prefetch. Each line is used once, as soon as it arrives, so
    // it does no harm that a power-of-two stride maps them all to one set of the cache.
    const char* sources[2 * kBlock];
    for (int i = 0; i < 2 * kBlock; ++i)
      sources[i] = panel.rows[own.members[min(first + i, own.sentences - 1)]] + panel.offset;
    for (int i = kBlock; i < 2 * kBlock; ++i) __builtin_prefetch(sources[i], 0, 2);
    const bool uniform = count == kBlock && (positives <= 0 || positives >= kBlock);
    for (int unit = 0; unit < panel.units; unit += kLanes) {
      Tile& tile = tiles[unit / kLanes];
      const int offset = unit * item_bytes(Type), lanes = min(kLanes, panel.units - unit);
      if (uniform && lanes == kLanes)
        read_block<Type>(sources, offset, positives > 0, tile, tile.rows + slot(first));
      else
        read_mixed_block<Type>(sources, offset, lanes, count, positives, tile, tile.rows + slot(first));
    }
  }
}

int64_t score_tile(const Concept& own, const Tile& tile, int lanes, Scores out, Ints* positives_before) {
  merge_blocks(tile.rows, whole_blocks(own.sentences));
  const Ranking ranking = rank(tile.rows, own.sentences, own.positives, positives_before);
  int64_t declined = 0;
  for (int lane = 0; lane < lanes; ++lane) {
    const Scores unit = out.from(lane);
    if (!tile.range.finite(lane)) {
      for (int column = 0; column < kColumns; ++column) unit[column] = __builtin_nanf("");
    } else if (!tile.range.fits(lane)) {
      unit[kAp] = kDeclined;
      ++declined;
    } else {
      double values[kQuantiles];
      for (int i = 0; i < kQuantiles; ++i)
        values[i] = nth_positive(tile.rows, own.sentences, positives_before, lane, quantile_place(own, i));
      write_ranking(own, ranking.precisions[lane], ranking.pairs[lane], values, unit);
      write_means(own, tile.sums[1][lane], tile.sums[0][lane], unit);
    }
  }
  return declined;
}

// Returns how many units it declined.
int64_t score_alone(const Panel& panel, const Concept& own, Scores out, void* scratch) {
  if (own.sentences > kMaxSentences) {
    for (int unit = 0; unit < panel.units; ++unit) out.from(unit)[kAp] = kDeclined;
    return panel.units;
  }
  Tile tiles[kPanelUnits / kLanes];
  Ints* unused = static_cast<Ints*>(scratch);
  for (int unit = 0; unit < panel.units; unit += kLanes) {
    tiles[unit / kLanes].rows = unused;
    unused += tile_slots(own.sentences);
  }
  switch (panel.dtype) {
    case Dtype::float32: read_panel<Dtype::float32>(panel, own, tiles); break;
    case Dtype::float16: read_panel<Dtype::float16>(panel, own, tiles); break;
    case Dtype::bfloat16: read_panel<Dtype::bfloat16>(panel, own, tiles); break;
  }
  int64_t declined = 0;
  for (int unit = 0; unit < panel.units; unit += kLanes)
    declined += score_tile(own, tiles[unit / kLanes], min(kLanes, panel.units - unit), out.from(unit), unused);
  return declined;
}

}  // namespace
}  // namespace selfcond
