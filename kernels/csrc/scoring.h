// The interface between the Python module and the builds of the scoring kernel.
#pragma once

#include <cstdint>

namespace selfcond {

enum class Dtype { float32, float16, bfloat16 };

// Rows of the result.
enum Column { kAp, kAuroc, kOnMean, kOnP50, kOnP90, kOffMean, kColumns };

// The AP given to a unit whose responses do not fit the keys (see keys.h). The caller scores it another way.
constexpr float kDeclined = -1;

struct Job {
  const char* responses;  // [sentences, units]
  Dtype dtype;
  int64_t row_bytes, sentences, units;
  const int64_t* order;  // [sentences], the positives first
  int64_t positives;
  float* out;  // [kColumns, units]
};

// One build of kernel.cpp. A panel is the run of units that is read in one sweep over the sentences.
struct Kernel {
  int64_t (*panel_units)(int64_t sentences);
  int64_t (*scratch_bytes)(int64_t sentences);
  // Returns how many units it declined. The scratch is aligned to 64 bytes.
  int64_t (*score_panel)(const Job& job, int64_t first_unit, void* scratch);
};

extern const Kernel avx512, avx2, portable;

}  // namespace selfcond
