// What the matmul's builds and their module share. selfcond_kernels/linear/cpp.py fills the frames.
#pragma once

#include <cstdint>

namespace selfcond {

// A kernel as selfcond_kernels/threads.py launches it: every thread enters with the same frame.
using Body = void (*)(int64_t* frame);
enum Bookkeeping { kNextTask = -4, kNextScratch, kScratchBytes, kRefused };

enum Format : int64_t { kLive, kFloat32, kBfloat16, kFloat16, kInt8 };
constexpr int64_t kGroup = 128;   // inputs of a unit that share a scale in int8
constexpr int64_t kPadding = 16;  // In int8, the inputs are padded to a multiple of this.

// One layer. Packed, its weights are panels [units / panel][inputs][panel], the last padded with zeros.
// linear_int8.h describes the panels of int8.
struct Layer {
  const float* weight;  // where the model holds it, in either order
  int64_t unit_stride, input_stride, units;
  const float* bias;
  Format format;
  char* packed;
  float* statistics;  // In int8, the mean of each padded input's weights, and then their deviations.
};

struct Product {
  const float* x;
  int64_t x_stride, rows, inputs;
  float* out;
  int64_t out_stride, threads, layer_count;
  Layer layers[1];  // `layer_count` of them; their outputs lie side by side
};

struct Matmul {
  Body multiply, multiply_int8, measure, pack;
  int64_t panel, scratch_words;
};

extern const Matmul matmul_portable, matmul_avx2, matmul_avxvnni, matmul_avx512, matmul_avx512vnni;

}  // namespace selfcond
