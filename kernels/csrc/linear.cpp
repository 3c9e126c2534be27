// x @ weight.T + bias in fp32, built once for each instruction set.
//
// A decode step has few rows, so its time goes to reading weights. They are read once, in order, in the
// narrowest format that holds them, while the next stretch is prefetched. Each output is summed in the order
// of its inputs, so its bits depend neither on the other rows nor on whether the weights are packed.

#include "linear_int8.h"
#include "linear_panel.h"

namespace selfcond {
namespace {

constexpr int kRows = kRegisters / 4;  // of a tile, whose sums stay in registers
constexpr int64_t kShortStretch = 128, kLongStretch = 1024;  // inputs

struct Tile {
  const float* x;
  int64_t x_stride, count;
  const char* weights;  // [count][kPanel]
  float* sums;  // [rows][kPanel]
  bool is_first;
  const char* ahead;  // prefetched at `pace` bytes for each input
  int64_t pace;
};

template <Format F, int Rows, int Lines>
void multiply_tile(const Tile& tile) {
  Floats sums[Rows][kVectors];
  const float* x[Rows];
  SELFCOND_UNROLL for (int row = 0; row < Rows; ++row) {
    x[row] = tile.x + row * tile.x_stride;
    SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v)
      sums[row][v] = tile.is_first ? Floats{} : load<Floats>(tile.sums + row * kPanel + v * kLanes);
  }
  const char *weights = tile.weights, *ahead = tile.ahead;
  const int64_t count = tile.count, pace = tile.pace;
  for (int64_t k = 0; k < count; ++k, weights += kPanel * bytes_of(F), ahead += pace) {
    SELFCOND_UNROLL for (int line = 0; line < Lines; ++line) __builtin_prefetch(ahead + 64 * line, 0, 2);
    Floats w[kVectors];
    SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = widen<F>(weights + v * kLanes * bytes_of(F));
    SELFCOND_UNROLL for (int row = 0; row < Rows; ++row)
      SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += w[v] * x[row][k];
  }
  SELFCOND_UNROLL for (int row = 0; row < Rows; ++row)
    SELFCOND_UNROLL for (int v = 0; v < kVectors; ++v) store(tile.sums + row * kPanel + v * kLanes, sums[row][v]);
}

template <Format F, int Rows = kRows>
void multiply_rows(const Tile& tile, int64_t rows) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_rows<F, Rows - 1>(tile, rows);
  constexpr int kLines = divide_up(kPanel * bytes_of(F), 64);
  tile.pace > 64 ? multiply_tile<F, Rows, kLines>(tile) : multiply_tile<F, Rows, 1>(tile);
}

SELFCOND_INLINE void finish_row(const float* sums, const float* bias, int64_t units, float* target) {
  int64_t i = 0;
  for (; i + kLanes <= units; i += kLanes) store(target + i, load<Floats>(sums + i) + load<Floats>(bias + i));
  for (; i < units; ++i) target[i] = sums[i] + bias[i];
}

// One panel of one layer for up to kBlock rows. `goes_on` where this thread takes the next panel too.
template <Format F>
void multiply_panel(const Product& job, const Layer& layer, int64_t panel, int64_t first_row, int64_t rows,
                    float* out, bool goes_on, float* scratch) {
  float *sums = scratch, *staged = scratch + kBlock * kPanel;
  const int64_t tiles = divide_up(rows, kRows), line = kPanel * bytes_of(F), inputs = job.inputs;
  const int64_t units = min<int64_t>(kPanel, layer.units - panel * kPanel);
  float bias[kPanel] = {};
  if (layer.bias) __builtin_memcpy(bias, layer.bias + panel * kPanel, 4 * units);
  const int64_t stretch = tiles > 8 ? kLongStretch : kShortStretch;
  // Widening fp16 is slow beside the multiplications, so where several tiles share it, it is done once.
  const bool is_staged = F == kLive || (F == kFloat16 && tiles > 2);
  for (int64_t first = 0; first < inputs; first += stretch) {
    Tile tile{nullptr, job.x_stride, min(stretch, inputs - first), nullptr, sums, first == 0};
    bool has_more = goes_on;
    if constexpr (F == kLive) {
      stage(layer, panel, first, tile.count, staged);
      tile.weights = (const char*)staged;
      has_more &= layer.unit_stride == inputs;  // then the next panel's weights lie together
      tile.ahead = (const char*)(layer.weight + (panel + 1) * kPanel * inputs) + first * line;
    } else {
      tile.weights = layer.packed + (panel * inputs + first) * line;
      has_more |= first + stretch < inputs;
      tile.ahead = tile.weights + min(stretch, inputs) * line;
      if (is_staged) {
        for (int64_t i = 0; i < tile.count * kPanel; i += kLanes)
          store(staged + i, widen<F>(tile.weights + i * bytes_of(F)));
        tile.weights = (const char*)staged;
      }
    }
    tile.pace = has_more ? divide_up(line, tiles) : 0;
    if (!has_more) tile.ahead = tile.weights;
    for (int64_t done = 0, left = tiles; left; --left) {
      const int64_t some = divide_up(rows - done, left);
      tile.x = job.x + (first_row + done) * job.x_stride + first;
      tile.sums = sums + done * kPanel;
      float* target = out + (first_row + done) * job.out_stride + panel * kPanel;
      const bool is_last = first + stretch >= inputs;
      for (int64_t row = 0; is_last && row < some; ++row)
        for (int line = 0; line < kPanel; line += 16) __builtin_prefetch(target + row * job.out_stride + line, 1);
      is_staged ? multiply_rows<kFloat32>(tile, some) : multiply_rows<F == kLive ? kFloat32 : F>(tile, some);
      for (int64_t row = 0; is_last && row < some; ++row)
        finish_row(tile.sums + row * kPanel, bias, units, target + row * job.out_stride);
      tile.ahead += tile.pace * tile.count;
      done += some;
    }
  }
}

int64_t claim(int64_t* frame, Bookkeeping what, int64_t amount) {
  return __atomic_fetch_add(frame + what, amount, __ATOMIC_RELAXED);
}

// A task is a run of panels for a block of at most `most_rows` rows. With few rows each thread takes one long run.
template <class Run>
void run_tasks(int64_t* frame, int64_t most_rows, Run run) {
  const Product& job = *(const Product*)frame;
  const Layer* layers = job.layers;
  int64_t panels = 0;
  for (int64_t i = 0; i < job.layer_count; ++i) panels += divide_up(layers[i].units, kPanel);
  const int64_t blocks = divide_up(job.rows, most_rows), block = divide_up(job.rows, blocks);
  const int64_t runs = min(panels, job.threads * max<int64_t>(1, panels / job.threads / (blocks > 1 ? 3 : 32)));
  for (int64_t task; (task = claim(frame, kNextTask, 1)) < blocks * runs;) {
    const int64_t first_row = task / runs * block, rows = min(block, job.rows - first_row);
    int64_t begin = task % runs * panels / runs, end = (task % runs + 1) * panels / runs;
    float* out = job.out;
    for (int64_t i = 0; i < job.layer_count; ++i) {
      const int64_t own = divide_up(layers[i].units, kPanel), first = max<int64_t>(begin, 0), last = min(end, own);
      if (first < last) run(layers[i], first, last, first_row, rows, out);
      begin -= own, end -= own, out += layers[i].units;
    }
  }
}

float* claim_scratch(int64_t* frame) { return (float*)claim(frame, kNextScratch, frame[kScratchBytes]); }

void multiply(int64_t* frame) {
  const Product& job = *(const Product*)frame;
  float* scratch = claim_scratch(frame);
  run_tasks(frame, kBlock, [&](const Layer& layer, int64_t begin, int64_t end, auto... block) {
    constexpr decltype(&multiply_panel<kLive>) kByFormat[] = {multiply_panel<kLive>, multiply_panel<kFloat32>,
                                                              multiply_panel<kBfloat16>, multiply_panel<kFloat16>};
    for (int64_t panel = begin; panel < end; ++panel)
      kByFormat[layer.format](job, layer, panel, block..., panel + 1 < end, scratch);
  });
}

// A block has as many rows as the scratch memory holds once they are rounded.
void multiply_int8(int64_t* frame) {
  const Product& job = *(const Product*)frame;
  RoundedRows rounded(job, claim_scratch(frame));
  const int64_t fitting = frame[kScratchBytes] / sizeof(Input) / RoundedRows::row_length(job.inputs);
  run_tasks(frame, min(kBlock, fitting), [&](const Layer& layer, auto... run) { rounded.multiply(layer, run...); });
}

// Fills the first layer's `statistics`, which must be done before it is packed in int8.
void measure(int64_t* frame) {
  const Product& job = *(const Product*)frame;
  float* staged = claim_scratch(frame);
  for (int64_t first; (first = claim(frame, kNextTask, 1) * kGroup) < job.inputs;)
    measure_group(job.layers[0], job.inputs, first, staged);
}

// Packs one panel in a format of floats. False if the format does not hold its weights exactly.
bool copy_panel(const Layer& layer, int64_t inputs, int64_t panel, float* staged) {
  for (int64_t first = 0; first < inputs; first += kShortStretch) {
    const int64_t count = min(kShortStretch, inputs - first);
    char* target = layer.packed + (panel * inputs + first) * kPanel * bytes_of(layer.format);
    stage(layer, panel, first, count, layer.format == kFloat32 ? (float*)target : staged);
    if (layer.format == kBfloat16 && !narrow_exactly<kBfloat16>(staged, count, target)) return false;
    if (layer.format == kFloat16 && !narrow_exactly<kFloat16>(staged, count, target)) return false;
  }
  return true;
}

// Fills the first layer's `packed`, a panel for each task. Refuses weights that the format cannot take.
void pack(int64_t* frame) {
  const Product& job = *(const Product*)frame;
  const Layer& layer = job.layers[0];
  float* staged = claim_scratch(frame);
  for (int64_t panel; (panel = claim(frame, kNextTask, 1)) < divide_up(layer.units, kPanel);)
    if (!(layer.format == kInt8 ? round_panel : copy_panel)(layer, job.inputs, panel, staged))
      return (void)claim(frame, kRefused, 1);
}

}  // namespace

#define SELFCOND_JOIN(a, b) a##b
#define SELFCOND_NAME(isa) SELFCOND_JOIN(matmul_, isa)
const Matmul SELFCOND_NAME(SELFCOND_ISA) = {multiply, multiply_int8, measure, pack, kPanel,
                                            (kBlock + kLongStretch) * kPanel};

}  // namespace selfcond
