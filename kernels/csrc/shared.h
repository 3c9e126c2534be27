// Scoring many concepts from one sort of each unit. Here a lane is a concept.
//
// A walk up the sorted entries counts each concept's positives and negatives below every place. Only the
// places that hold some concept's positive then need arithmetic.
#pragma once

#include "columns.h"
#include "panel.h"

namespace selfcond {
namespace {

struct Tie {
  uint32_t start, end;
};

// A thread's arrays, each of entries + 1.
struct Walk {
  Bits* below;       // by place: the positives below it << kGroup | the negatives below it
  uint64_t* sorted;  // by place: key << 32 | entry
  uint64_t* spare;
  Tie* ties;  // by place: the run of equal responses around it
  uint32_t* visits;

  static int64_t bytes(int64_t entries) { return (entries + 1) * (sizeof(Bits) + 3 * 8 + 4); }

  Walk(void* scratch, int64_t entries)
      : below(static_cast<Bits*>(scratch)),
        sorted(reinterpret_cast<uint64_t*>(below + entries + 1)),
        spare(sorted + entries + 1),
        ties(reinterpret_cast<Tie*>(spare + entries + 1)),
        visits(reinterpret_cast<uint32_t*>(ties + entries + 1)) {}
};

// A radix sort, since the network has no room for the entry beside the key.
inline void sort_entries(const Line* lines, uint32_t entries, int unit, const Walk& walk) {
  constexpr int kBits = 11, kPasses = 3, kDigits = 1 << kBits;
  const auto digit = [](uint64_t item, int pass) { return item >> (32 + pass * kBits) & (kDigits - 1); };
  uint32_t starts[kPasses][kDigits] = {};
  uint64_t *from = walk.spare, *to = walk.sorted;
  for (uint32_t entry = 0; entry < entries; ++entry) {
    const float response = lines[entry][unit];
    const int32_t bits = load<int32_t>(&response), sign = bits >> 31;
    const uint32_t key = uint32_t(((bits & INT32_MAX) ^ sign) - sign) ^ 1u << 31;  // the zeros become one
    const uint64_t item = from[entry] = uint64_t{key} << 32 | entry;
    for (int pass = 0; pass < kPasses; ++pass) ++starts[pass][digit(item, pass)];
  }
  for (int pass = 0; pass < kPasses; ++pass) {
    for (uint32_t i = 0, sum = 0; i < kDigits; ++i) {
      const uint32_t count = starts[pass][i];
      starts[pass][i] = sum;
      sum += count;
    }
    for (uint32_t i = 0; i < entries; ++i) to[starts[pass][digit(from[i], pass)]++] = from[i];
    uint64_t* const done = to;
    to = from;
    from = done;
  }
  const auto tied = [&](uint32_t place) { return (from[place] ^ from[place - 1]) >> 32 == 0; };
  Tie* const ties = walk.ties;
  ties[0].start = 0;
  ties[entries - 1].end = entries;
  for (uint32_t up = 1, down = entries - 1, start = 0, end = entries; up < entries; ++up, --down) {
    ties[up].start = start = tied(up) ? start : up;
    ties[down - 1].end = end = tied(down) ? end : down;
  }
}

// Fills `below` for the concepts from bit `shift` of the masks on, and lists the places of their positives.
inline uint32_t count_below(const uint32_t* masks, int shift, uint32_t entries, const Walk walk) {
  Bits shifts, counts{};
  for (int lane = 0; lane < kLanes; ++lane) shifts[lane] = shift + lane;
  const uint32_t positive = ((1u << kLanes) - 1) << (kGroup + shift);
  uint32_t visits = 0;
  for (uint32_t place = 0; place < entries; ++place) {
    const uint32_t mask = masks[uint32_t(walk.sorted[place])];
    walk.below[place] = counts;
    counts += (Bits{} + mask) >> shifts & (1 << kGroup | 1);
    walk.visits[visits] = place;
    visits += (mask & positive) != 0;
  }
  walk.below[entries] = counts;
  return visits;
}

inline void rank_concepts(const Job& job, int64_t first, const Line* lines, int unit, const Walk& walk,
                          Scores out) {
  const uint32_t* const masks = job.masks + first / kGroup * job.entries;
  const uint32_t visits = count_below(masks, first % kGroup, job.entries, walk);
  const Bits all = walk.below[job.entries];
  Totals precisions;
  Bits pairs{};  // at most 2 * positives * negatives
  for (uint32_t visit = 0; visit < visits;) {
    Ints recent{};
    for (const uint32_t last = min(visit + kStretch, visits); visit < last; ++visit) {
      const uint32_t place = walk.visits[visit];
      const Bits under = walk.below[walk.ties[place].start], up_to = walk.below[walk.ties[place].end];
      const Ints positive = walk.below[place + 1] - walk.below[place] > kMaxSharing;
      const Ints hits = (Ints)((all - under) >> kGroup), misses = (Ints)((all - under) & kMaxSharing);
      const Floats retrieved = __builtin_convertvector(max(hits + misses, Ints{} + 1), Floats);
      const Ints precision = precision_of(__builtin_convertvector(hits, Floats) * kWhole, retrieved);
      recent = positive ? recent + precision : recent;
      pairs = positive ? pairs + ((under & kMaxSharing) + (up_to & kMaxSharing)) : pairs;
    }
    precisions.add(recent);
  }

  // A quantile is at the last place with no more than its number of positives below. The searches take
  // their steps together, so that their loads overlap.
  const int lanes = min<int64_t>(kLanes, job.concept_count - first);
  uint32_t places[kLanes][kQuantiles] = {}, limits[kLanes][kQuantiles];
  for (int lane = 0; lane < lanes; ++lane)
    for (int i = 0; i < kQuantiles; ++i)
      limits[lane][i] = quantile_place(job.concepts[first + lane], i) << kGroup | kMaxSharing;
  for (uint32_t left = job.entries; left > 1; left -= left / 2)
    for (int lane = 0; lane < lanes; ++lane)
      for (int i = 0; i < kQuantiles; ++i) {
        uint32_t& place = places[lane][i];
        place += -uint32_t{walk.below[place + left / 2][lane] <= limits[lane][i]} & left / 2;
      }
  for (int lane = 0; lane < lanes; ++lane) {
    double values[kQuantiles];
    for (int i = 0; i < kQuantiles; ++i) values[i] = lines[uint32_t(walk.sorted[places[lane][i]])][unit];
    write_ranking(job.concepts[first + lane], precisions[lane], pairs[lane], values,
                  out.from((first + lane) * kColumns * job.units + unit));
  }
}

// The sums go by units, in the order in which a concept alone adds them.
inline void average(const Concept& own, const Line* lines, int units, Scores out) {
  for (int first = 0; first < units; first += kLanes) {
    Totals on, off;
    for (int64_t i = 0; i < own.positives; ++i) on.add(lines[own.members[i]].tiles[first / kLanes]);
    for (int64_t i = own.positives; i < own.sentences; ++i)
      off.add(lines[own.members[i]].tiles[first / kLanes]);
    for (int lane = 0; lane < min(kLanes, units - first); ++lane)
      write_means(own, on[lane], off[lane], out.from(first + lane));
  }
}

// `out` is the first concept's.
inline void score_shared(const Job& job, const Line* lines, int units, Scores out, void* scratch) {
  const Walk walk(scratch, job.entries);
  for (int unit = 0; unit < units; ++unit) {
    sort_entries(lines, job.entries, unit, walk);
    for (int64_t first = 0; first < job.concept_count; first += kLanes)
      rank_concepts(job, first, lines, unit, walk, out);
  }
  for (int64_t i = 0; i < job.concept_count; ++i)
    average(job.concepts[i], lines, units, out.from(i * kColumns * job.units));
}

}  // namespace
}  // namespace selfcond
