// The matmul on int8 weights: rounding the weights, rounding the rows of x, and their integer products.
//
// The weights of each input are standardised over the units before they are rounded, and x takes over their
// mean and deviation. Inputs with huge values tend to have weights that barely vary, so these stay precise.
// Each row of x is rounded to 16 bits under a scale of its own, which adds far less error than the weights do.
//
// A packed panel is a series of groups. A group holds a scale for each unit, and then the weights of kGroup
// inputs as [kGroup / kDepth][kPanel][kDepth]. The inputs are padded with zeros to a multiple of kPadding.
#pragma once

#include "linear_panel.h"

namespace selfcond {
namespace {

#if defined(__AVX2__)
// A lane holds a pair of 16-bit numbers, and one instruction adds both of their products to its sum.
using Input = int16_t;
using Sums = Ints;
using Lane = int32_t;
using Bytes = Halves;  // the weights of a vector's lanes

SELFCOND_INLINE Ints widen_bytes(const char* address) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(address));
#else
  return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(address));
#endif
}

// It is written in assembly because GCC copies the sums from register to register around the intrinsics.
SELFCOND_INLINE void add_products(Ints& sums, Ints weights, Ints x) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
#else
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(weights), "v"(x));
#endif
}
#else
// Other processors multiply in fp32, and so they need not round x.
using Input = float;
using Sums = Floats;
using Lane = float;
using Bytes = int8_t __attribute__((vector_size(kLanes)));

SELFCOND_INLINE Floats widen_bytes(const char* address) {
  return __builtin_convertvector(__builtin_convertvector(load<Bytes>(address), Ints), Floats);
}

SELFCOND_INLINE void add_products(Floats& sums, Floats weights, Floats x) { sums += weights * x; }
#endif

constexpr int kDepth = sizeof(Lane) / sizeof(Input);  // inputs in a lane
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
constexpr int kInt8Rows = 3;  // The products need a register too.
#else
constexpr int kInt8Rows = kRegisters / 4;
#endif
constexpr int kStep = 4, kStepBytes = kStep * kPanel;  // Four inputs take as many bytes as a group's scales.
constexpr int64_t kNearBytes = 8192;                   // A single tile prefetches this far ahead.
static_assert(kGroup * 127 * 32767 <= INT32_MAX, "the sum of a group must not overflow");

constexpr int64_t padded(int64_t inputs) { return divide_up(inputs, kPadding) * kPadding; }

constexpr int64_t int8_panel_bytes(int64_t inputs) {
  return padded(inputs) * kPanel + divide_up(inputs, kGroup) * kStepBytes;
}

// The low 16 bits of each lane are the nearest whole number, in two's complement.
SELFCOND_INLINE Ints nearest(Floats values) { return (Ints)(values + 0x1.8p23f); }

SELFCOND_INLINE float sum_of(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// For each input of a group, finds the mean over the units of `term(weights, input)`.
template <class Term>
void average(const Layer& layer, int64_t first, int64_t count, float* staged, float* target, Term term) {
  Floats sums[kGroup] = {};
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int64_t unit = 0; unit < layer.units; unit += kPanel) {
    const int units = min<int64_t>(kPanel, layer.units - unit);
    stage(layer, unit / kPanel, first, count, staged);
    for (int64_t k = 0; k < count; ++k)
      SELFCOND_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes)
        sums[k] += lanes < units - lane ? term(load<Floats>(staged + k * kPanel + lane), k) : Floats{};
  }
  for (int64_t k = 0; k < padded(count); ++k) target[k] = sum_of(sums[k]) / layer.units;
}

// Finds the statistics of one group of inputs. The deviation is the mean absolute one, which a few units with
// large weights move less than the standard one. Its floor keeps it positive where all weights are equal.
void measure_group(const Layer& layer, int64_t inputs, int64_t first, float* staged) {
  const int64_t count = min(kGroup, inputs - first);
  float *means = layer.statistics + first, *deviations = means + padded(inputs);
  average(layer, first, count, staged, means, [](Floats weights, int64_t) { return weights; });
  average(layer, first, count, staged, deviations,
          [&](Floats weights, int64_t k) { return magnitude(weights - means[k]) + 1e-18f; });
}

// Packs one panel, so that each unit's largest weight in a group becomes 127. False if one is not finite.
bool round_panel(const Layer& layer, int64_t inputs, int64_t panel, float* staged) {
  char* target = layer.packed + panel * int8_panel_bytes(inputs);
  for (int64_t first = 0; first < inputs; first += kGroup) {
    const int64_t own = min(kGroup, inputs - first), count = padded(own);
    const float *means = layer.statistics + first, *deviations = means + padded(inputs);
    stage(layer, panel, first, own, staged);
    __builtin_memset(staged + own * kPanel, 0, 4 * (count - own) * kPanel);
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Ints largest{};  // as bits, among which NaN is the largest
      for (int64_t k = 0; k < own; ++k) {
        if (!__builtin_isfinite(deviations[k])) return false;
        const Floats standard = (load<Floats>(staged + k * kPanel + lane) - means[k]) * (1 / deviations[k]);
        store(staged + k * kPanel + lane, standard);
        largest = max(largest, (Ints)magnitude(standard));
      }
      const Floats scale = max((Floats)largest, Floats{} + 1e-30f) / 127, inverse = 1 / scale;
      store(target + 4 * lane, scale);
      for (int64_t k = 0; k < count; k += kDepth) {
        Ints whole{};
        for (int i = 0; i < kDepth; ++i)
          whole |= (nearest(load<Floats>(staged + (k + i) * kPanel + lane) * inverse) & 0xff) << 8 * i;
        store(target + kStepBytes + k * kPanel + kDepth * lane, __builtin_convertvector(whole, Bytes));
      }
    }
    target += kStepBytes + count * kPanel;
  }
  return true;
}

// A row's output is its integer products times `scale`, plus `shift` for the means of the weights.
struct RowTerms {
  float scale, shift;
};

// Writes the row's groups `pitch` inputs apart. A row that holds inf or NaN gets a scale that is not finite.
RowTerms round_row(const float* x, int64_t inputs, const float* statistics, Input* target, int64_t pitch) {
  const float *means = statistics, *deviations = means + padded(inputs);
  const int64_t whole = inputs / kPadding * kPadding, count = padded(inputs);
  float rest[kPadding] = {};
  if (whole < inputs) __builtin_memcpy(rest, x + whole, 4 * (inputs - whole));
  const auto values = [&](int64_t k) { return load<Floats>(k < whole ? x + k : rest + (k - whole)); };
  Ints sizes{};
  Floats shifts{};
  for (int64_t k = 0; k < count; k += kLanes) {
    sizes = max(sizes, (Ints)magnitude(values(k) * load<Floats>(deviations + k)));
    shifts += values(k) * load<Floats>(means + k);
  }
  int32_t largest = 0x0d000000;  // the bits of 4e-31, which keep the inverse finite
  for (int lane = 0; lane < kLanes; ++lane) largest = max(largest, sizes[lane]);
  const float scale = load<float>(&largest) / 32767, inverse = 1 / scale;
  for (uint64_t k = 0; k < uint64_t(count); k += kLanes) {
    const Floats steps = values(k) * load<Floats>(deviations + k) * inverse;
    Input* place = target + k / kGroup * pitch + k % kGroup;
    kDepth > 1 ? store(place, __builtin_convertvector(nearest(steps), Halves)) : store(place, steps);
  }
  return {scale, sum_of(shifts)};
}

struct Int8Tile {
  const Input* x;  // [groups][rows][kGroup]
  const RowTerms* terms;
  const char* weights;
  int64_t inputs;
  const char* ahead;  // prefetched at `pace` bytes for each step
  int64_t pace;
  bool is_streamed;  // Then the weights are prefetched with the hint that they will not be read again.
  const float* bias;
  float* out;
  int64_t out_stride, units;
};

// Inlined into its caller by GCC 12, this ran a third slower.
template <int Rows, int Lines, int Locality>
__attribute__((noinline)) void multiply_int8_tile(const Int8Tile& tile) {
  Floats totals[Rows][kVectors];
  const char *weights = tile.weights, *ahead = tile.ahead;
  const int64_t pace = tile.pace;
  const auto advance = [&] {
    SELFCOND_UNROLL for (int line = 0; line < Lines; ++line) __builtin_prefetch(ahead + 64 * line, 0, Locality);
    weights += kStepBytes, ahead += pace;
  };
  SELFCOND_UNROLL for (int row = 0; row < Rows; ++row) {
    SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v) {
      totals[row][v] = Floats{};
      __builtin_prefetch(tile.out + row * tile.out_stride + v * kLanes, 1);
    }
  }
  for (int64_t first = 0; first < tile.inputs; first += kGroup) {
    const char* scales = weights;
    advance();
    Sums sums[Rows][kVectors];
    SELFCOND_UNROLL for (int row = 0; row < Rows; ++row)
      SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = Sums{};
    const Input *x = tile.x + first * Rows, *end = x + min(kGroup, tile.inputs - first);
    do {
      SELFCOND_UNROLL for (int k = 0; k < kStep; k += kDepth) {
        Sums w[kVectors];
        SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v)
          w[v] = widen_bytes(weights + k * kPanel + v * kDepth * kLanes);
        SELFCOND_UNROLL for (int row = 0; row < Rows; ++row) {
          const Sums spread = load<Lane>(x + row * kGroup + k) - Sums{};
          SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v) add_products(sums[row][v], w[v], spread);
        }
      }
      advance();
    } while ((x += kStep) < end);
    SELFCOND_UNROLL for (int row = 0; row < Rows; ++row)
      SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v)
        totals[row][v] += __builtin_convertvector(sums[row][v], Floats) * load<Floats>(scales + 4 * v * kLanes);
    asm("" : "+m"(totals));  // The totals stay in memory, which leaves the registers to the sums.
  }
  for (int row = 0; row < Rows; ++row) {
    const auto [scale, shift] = tile.terms[row];
    float *out = tile.out + row * tile.out_stride, partial[kPanel];
    float* target = tile.units == kPanel ? out : partial;
    SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v)
      store(target + v * kLanes, totals[row][v] * scale + (load<Floats>(tile.bias + v * kLanes) + shift));
    if (target == partial) __builtin_memcpy(out, partial, 4 * tile.units);
  }
}

template <int Rows = kInt8Rows>
void multiply_int8_rows(const Int8Tile& tile, int64_t rows) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_int8_rows<Rows - 1>(tile, rows);
  constexpr int kLines = divide_up(kStepBytes, 64);
  if (tile.is_streamed) return multiply_int8_tile<Rows, kLines, 0>(tile);
  tile.pace > 64 ? multiply_int8_tile<Rows, kLines, 2>(tile) : multiply_int8_tile<Rows, 1, 2>(tile);
}

// Streamed weights leave the level 2 cache to the rest of a step. The gain was measured only on AMD processors.
bool streaming_helps() {
#if defined(__AVX2__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// A thread's rounded copy of a block of x, which it keeps for as long as the block and the layer stay the same.
class RoundedRows {
 public:
  RoundedRows(const Product& job, void* scratch) : job_(job), x_((Input*)scratch) {}

  static int64_t row_length(int64_t inputs) { return divide_up(inputs, kGroup) * kGroup; }

  // Computes the layer's panels from `begin` to `end` for a block of rows.
  void multiply(const Layer& layer, int64_t begin, int64_t end, int64_t first_row, int64_t rows, float* out) {
    const int64_t tiles = divide_up(rows, kInt8Rows), length = row_length(job_.inputs);
    const int64_t bytes = int8_panel_bytes(job_.inputs);
    if (&layer != layer_ || first_row != first_row_) {
      layer_ = &layer, first_row_ = first_row;
      for (int64_t done = 0, left = tiles, some; left; --left, done += some) {
        some = divide_up(rows - done, left);
        for (int64_t row = 0; row < some; ++row)
          terms_[done + row] = round_row(job_.x + (first_row + done + row) * job_.x_stride, job_.inputs,
                                         layer.statistics, x_ + done * length + row * kGroup, some * kGroup);
      }
    }
    for (int64_t panel = begin; panel < end; ++panel) {
      float bias[kPanel] = {};
      Int8Tile tile{};
      tile.weights = layer.packed + panel * bytes, tile.inputs = padded(job_.inputs), tile.bias = bias;
      tile.out_stride = job_.out_stride, tile.units = min<int64_t>(kPanel, layer.units - panel * kPanel);
      if (layer.bias) __builtin_memcpy(bias, layer.bias + panel * kPanel, 4 * tile.units);
      // Several tiles share the work of prefetching the next panel.
      tile.pace = tiles == 1 || panel + 1 < end ? divide_up(kStepBytes, tiles) : 0;
      tile.is_streamed = tiles == 1 && streaming_helps();
      tile.ahead = tile.weights + (tiles == 1 ? kNearBytes : tile.pace ? bytes : 0);
      for (int64_t done = 0, left = tiles, some; left; --left, done += some) {
        some = divide_up(rows - done, left);
        tile.x = x_ + done * length, tile.terms = terms_ + done;
        tile.out = out + (first_row + done) * job_.out_stride + panel * kPanel;
        multiply_int8_rows(tile, some);
        tile.ahead += tile.pace * (bytes / kStepBytes);
      }
    }
  }

 private:
  const Product& job_;
  Input* x_;
  RowTerms terms_[kBlock];
  const Layer* layer_ = nullptr;
  int64_t first_row_ = 0;
};

}  // namespace
}  // namespace selfcond
