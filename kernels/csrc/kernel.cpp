// The scoring kernel. CMake compiles this file once for each instruction set, naming it in SELFCOND_ISA.
//
// A tile is kLanes neighbouring units: its responses become keys, are sorted, and are ranked in one pass.

#include "ranking.h"
#include "scoring.h"

namespace selfcond {
namespace {

// Memory serves several cache lines of a row faster than one, but a panel's keys should stay in cache.
constexpr int kPanelUnits = 64;
constexpr int64_t kPanelBytes = 1 << 20;

int64_t tile_slots(int64_t sentences) { return slot(whole_blocks(sentences)) + 1; }

int64_t panel_units(int64_t sentences) {
  return max<int64_t>(16, min<int64_t>(kPanelUnits, kPanelBytes / (4 * sentences) & -16));
}

int64_t scratch_bytes(int64_t sentences) {
  const int64_t tiles = panel_units(sentences) / kLanes;
  return (tiles * tile_slots(sentences) + sentences / kStretch + 1) * sizeof(Ints);
}

struct Tile {
  Ints* rows;
  Range range;
  Totals sums[2];  // by label
};

template <Dtype Type>
constexpr int kItemBytes = Type == Dtype::float32 ? 4 : 2;

template <Dtype Type>
SELFCOND_INLINE Floats load_responses(const char* address) {
  if constexpr (Type == Dtype::float32) return load<Floats>(address);
  if constexpr (Type == Dtype::float16) return from_float16(load<Halves>(address));
  if constexpr (Type == Dtype::bfloat16) return from_bfloat16(load<Halves>(address));
}

// Turns up to a block of rows into sorted keys. The first `positives` of them are positive.
template <Dtype Type>
SELFCOND_INLINE void read_mixed_block(const char* const* sources, int64_t offset, int units, int64_t count,
                                      int64_t positives, Tile& tile, Ints* block) {
  for (int i = 0; i < kBlock; ++i) block[i] = Ints{} + kPadding;
  for (int i = 0; i < count; ++i) {
    char row[sizeof(Floats)] = {};
    __builtin_memcpy(row, sources[i] + offset, units * kItemBytes<Type>);
    const Floats responses = load_responses<Type>(row);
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
    __builtin_prefetch(sources[i + kBlock] + offset + kLanes * kItemBytes<Type> - 1, 0, 2);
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
void read_panel(const Job& job, int64_t first_unit, int units, Tile* tiles) {
  const char* const panel = job.responses + first_unit * kItemBytes<Type>;
  for (int64_t first = 0; first < job.sentences; first += kBlock) {
    const int64_t count = min<int64_t>(kBlock, job.sentences - first), positives = job.positives - first;
    // This block's rows, then the next one's to prefetch. Each line is used once, as soon as it arrives, so
    // it does no harm that a power-of-two stride maps them all to one set of the cache.
    const char* sources[2 * kBlock];
    for (int i = 0; i < 2 * kBlock; ++i)
      sources[i] = panel + job.order[min(first + i, job.sentences - 1)] * job.row_bytes;
    for (int i = kBlock; i < 2 * kBlock; ++i) __builtin_prefetch(sources[i], 0, 2);
    const bool uniform = count == kBlock && (positives <= 0 || positives >= kBlock);
    for (int unit = 0; unit < units; unit += kLanes) {
      Tile& tile = tiles[unit / kLanes];
      const int offset = unit * kItemBytes<Type>, lanes = min(kLanes, units - unit);
      if (uniform && lanes == kLanes)
        read_block<Type>(sources, offset, positives > 0, tile, tile.rows + slot(first));
      else
        read_mixed_block<Type>(sources, offset, lanes, count, positives, tile, tile.rows + slot(first));
    }
  }
}

int64_t score_tile(const Job& job, const Tile& tile, int64_t first_unit, Ints* positives_before) {
  merge_blocks(tile.rows, whole_blocks(job.sentences));
  const Ranking ranking = rank(tile.rows, job.sentences, job.positives, positives_before);
  const double positives = job.positives, negatives = job.sentences - job.positives;
  int64_t declined = 0;
  for (int lane = 0; lane < min<int64_t>(kLanes, job.units - first_unit); ++lane) {
    const auto out = [&](int column) -> float& { return job.out[column * job.units + first_unit + lane]; };
    const auto percentile = [&](double fraction) {
      const double place = fraction * (job.positives - 1);
      const int64_t low = place, high = min(low + 1, job.positives - 1);
      const double below = nth_positive(tile.rows, job.sentences, positives_before, lane, low);
      const double above = nth_positive(tile.rows, job.sentences, positives_before, lane, high);
      return below + (above - below) * (place - low);
    };
    if (!tile.range.finite(lane)) {
      for (int column = 0; column < kColumns; ++column) out(column) = __builtin_nanf("");
    } else if (!tile.range.fits(lane)) {
      out(kAp) = kDeclined;
      ++declined;
    } else {
      out(kAp) = ranking.precisions[lane] / positives;
      out(kAuroc) = ranking.pairs[lane] / (2 * positives * negatives);
      out(kOnMean) = tile.sums[1][lane] / positives;
      out(kOnP50) = percentile(0.5);
      out(kOnP90) = percentile(0.9);
      out(kOffMean) = tile.sums[0][lane] / negatives;
    }
  }
  return declined;
}

int64_t score_panel(const Job& job, int64_t first_unit, void* scratch) {
  const int units = min(panel_units(job.sentences), job.units - first_unit);
  Tile tiles[kPanelUnits / kLanes];
  Ints* unused = static_cast<Ints*>(scratch);
  for (int unit = 0; unit < units; unit += kLanes) {
    tiles[unit / kLanes].rows = unused;
    unused += tile_slots(job.sentences);
  }
  switch (job.dtype) {
    case Dtype::float32: read_panel<Dtype::float32>(job, first_unit, units, tiles); break;
    case Dtype::float16: read_panel<Dtype::float16>(job, first_unit, units, tiles); break;
    case Dtype::bfloat16: read_panel<Dtype::bfloat16>(job, first_unit, units, tiles); break;
  }
  int64_t declined = 0;
  for (int unit = 0; unit < units; unit += kLanes)
    declined += score_tile(job, tiles[unit / kLanes], first_unit + unit, unused);
  return declined;
}

}  // namespace

const Kernel SELFCOND_ISA{panel_units, scratch_bytes, score_panel};

}  // namespace selfcond
