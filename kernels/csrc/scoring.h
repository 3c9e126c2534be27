// The interface between the Python module and the builds of the scoring kernel.
#pragma once

#include <cstdint>

namespace selfcond {

enum class Dtype { float32, float16, bfloat16 };

static constexpr int item_bytes(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

// Rows of the result.
enum Column { kAp, kAuroc, kOnMean, kOnP50, kOnP90, kOffMean, kColumns };

// The AP given to a unit whose responses do not fit the keys (see keys.h). The caller scores it another way.
constexpr float kDeclined = -1;

constexpr int64_t kMaxSentences = 1 << 21;  // of a concept; a thread's keys take 64 bytes a sentence
constexpr int64_t kMaxSharing = 0xffff;     // of a concept that shares a sort, where counts have 16 bits
constexpr int kGroup = 16;                  // concepts in a mask

struct Concept {
  const int32_t* members;  // [sentences], its entries with the positives first
  int64_t sentences, positives;
};

// An entry is one use of a sentence, and no concept holds an entry twice (see scoring/concepts.py).
struct Job {
  const char* const* rows;  // [entries], each the address of [units] responses
  Dtype dtype;
  int64_t entries, units;
  float* out;  // [concepts, kColumns, units]
  const Concept* concepts = nullptr;
  int64_t concept_count = 0, members = 0, longest = 0;  // the last two: sum and maximum of the sentences
  // [groups, entries] to share one sort. Bit i says negative, and bit kGroup + i positive, in concept i.
  const uint32_t* masks = nullptr;
};

// One build of kernel.cpp. Threads take a panel of units (see panel.h) at a time.
struct Kernel {
  int64_t (*panel_units)(const Job& job);
  int64_t (*scratch_bytes)(const Job& job);
  // Returns how many scores it declined. The scratch is aligned to 64 bytes.
  int64_t (*score_panel)(const Job& job, int64_t first_unit, void* scratch);
};

extern const Kernel avx512, avx2, portable;

}  // namespace selfcond
