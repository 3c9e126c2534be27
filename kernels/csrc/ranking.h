// One pass up the sorted keys gives the AP, the AUROC and the place of any percentile of the positives.
#pragma once

#include "columns.h"
#include "sort.h"

namespace selfcond {
namespace {

static_assert(kStretch == kBlock);  // no gap of slot() falls inside a stretch

struct Ranking {
  Totals precisions;  // over the positives, in steps of 1 / kWhole
  Totals pairs;       // twice the (positive, negative) pairs in the right order; a tie is worth half
};

// Also leaves in `positives_before` [stretches] how many positives lie below each stretch.
inline Ranking rank(const Ints* rows, int64_t sentences, int64_t positives, Ints* positives_before) {
  Ranking ranking;
  // Counts are floats, which are exact below 2^24. A tie is a run of equal responses, its negatives first.
  Floats hits = Floats{} + float(positives) * kWhole;
  Ints precision{}, negatives{}, negatives_below_tie{}, previous = ~rows[0];
  for (int64_t first = 0; first < sentences; first += kStretch) {
    positives_before[first / kStretch] = int32_t(first) - negatives;
    const Ints* stretch = rows + slot(first);
    const int count = min<int64_t>(kStretch, sentences - first);
    Ints precisions{}, pairs{};
    for (int i = 0; i < count; ++i) {
      const Ints key = stretch[i], response = key | 1;
      const Floats retrieved = Floats{} + float(sentences - first - i);
      precision = response != previous ? precision_of(hits, retrieved) : precision;
      negatives_below_tie = response != previous ? negatives : negatives_below_tie;
      precisions = response == key ? precisions + precision : precisions;
      pairs = response == key ? pairs + (negatives + negatives_below_tie) : pairs;
      hits = response == key ? hits - kWhole : hits;
      negatives += response - key;
      previous = response;
    }
    ranking.precisions.add(precisions);
    ranking.pairs.add(pairs);
  }
  return ranking;
}

// The response of the positive that has `place` positives below it.
inline double nth_positive(const Ints* rows, int64_t sentences, const Ints* positives_before, int lane,
                           int64_t place) {
  int64_t stretch = 0;
  for (int64_t left = (sentences + kStretch - 1) / kStretch; left > 1; left -= left / 2)
    stretch += positives_before[stretch + left / 2][lane] <= place ? left / 2 : 0;
  rows += slot(stretch * kStretch);
  const int count = min<int64_t>(kStretch, sentences - stretch * kStretch);
  int row = 0;
  for (int i = 0, seen = positives_before[stretch][lane]; i < count; ++i) {
    seen += rows[i][lane] & 1;
    row += seen <= place;
  }
  return from_key(rows[row][lane]);
}

}  // namespace
}  // namespace selfcond
