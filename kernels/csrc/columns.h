// From counts and sums to scores. A concept gets the same bits here whether it shares a sort or not.
#pragma once

#include "scoring.h"
#include "simd.h"

namespace selfcond {
namespace {

// Precisions are summed as whole steps of 1 / kWhole, which is exact in any order.
constexpr float kWhole = 1 << 26;
constexpr int kStretch = 16;  // terms summed in 32 bits before the sums move to doubles

// `hits` comes multiplied by kWhole.
SELFCOND_INLINE Ints precision_of(Floats hits, Floats retrieved) {
  return __builtin_convertvector(hits / retrieved, Ints);
}

// A concept's scores from some unit on.
struct Scores {
  float* first;
  int64_t stride;

  Scores from(int64_t unit) const { return {first + unit, stride}; }
  float& operator[](int column) const { return first[column * stride]; }
};

// Each of the two percentiles lies between two positives.
constexpr int kQuantiles = 4;
constexpr double kFractions[] = {0.5, 0.9};

// How many positives lie below the i-th of those four.
inline int64_t quantile_place(const Concept& own, int i) {
  return min(int64_t(kFractions[i / 2] * (own.positives - 1)) + i % 2, own.positives - 1);
}

inline void write_ranking(const Concept& own, double precisions, double pairs, const double* quantiles,
                          Scores out) {
  const double positives = own.positives, negatives = own.sentences - own.positives;
  out[kAp] = precisions / (positives * kWhole);
  out[kAuroc] = pairs / (2 * positives * negatives);
  for (int i = 0; i < 2; ++i) {
    const double below = quantiles[2 * i], above = quantiles[2 * i + 1];
    const double weight = kFractions[i] * (own.positives - 1) - quantile_place(own, 2 * i);
    out[kOnP50 + i] = below + (above - below) * weight;
  }
}

inline void write_means(const Concept& own, double on_sum, double off_sum, Scores out) {
  out[kOnMean] = on_sum / own.positives;
  out[kOffMean] = off_sum / (own.sentences - own.positives);
}

}  // namespace
}  // namespace selfcond
