// The scoring kernel. CMake compiles this file once for each instruction set, naming it in SELFCOND_ISA.

#include "alone.h"
#include "shared.h"

namespace selfcond {
namespace {

constexpr int kStagedUses = 3;  // of the average entry, to repay staging it

bool staged(const Job& job) {
  return job.masks || (job.members >= kStagedUses * job.entries && job.entries <= kMaxSentences);
}

int64_t units_at_once(const Job& job) { return staged(job) ? kStagedUnits : panel_units(job.longest); }

// The staged lines and their addresses come first in the scratch.
int64_t staged_bytes(const Job& job) {
  return staged(job) ? (job.entries * (sizeof(Line) + sizeof(char*)) + 63) & -64 : 0;
}

int64_t scratch_bytes(const Job& job) {
  const int64_t alone = alone_bytes(min(job.longest, kMaxSentences), units_at_once(job));
  return staged_bytes(job) + max(alone, job.masks ? Walk::bytes(job.entries) : 0);
}

int64_t score_panel(const Job& job, int64_t first_unit, void* scratch) {
  const int units = min(units_at_once(job), job.units - first_unit);
  const Scores out{job.out + first_unit, job.units};
  Panel panel{job.rows, first_unit * item_bytes(job.dtype), job.dtype, units};
  void* const rest = static_cast<char*>(scratch) + staged_bytes(job);
  if (staged(job)) {
    Line* const lines = static_cast<Line*>(scratch);
    // A NaN or an extreme magnitude must touch only the concepts that hold it, so there they go alone.
    if (stage(panel, job.entries, lines) && job.masks) {
      score_shared(job, lines, units, out, rest);
      return 0;
    }
    const char** const rows = reinterpret_cast<const char**>(lines + job.entries);
    for (int64_t entry = 0; entry < job.entries; ++entry) rows[entry] = reinterpret_cast<char*>(lines + entry);
    panel = {rows, 0, Dtype::float32, units};
  }
  int64_t declined = 0;
  for (int64_t i = 0; i < job.concept_count; ++i)
    declined += score_alone(panel, job.concepts[i], out.from(i * kColumns * job.units), rest);
  return declined;
}

}  // namespace

const Kernel SELFCOND_ISA{units_at_once, scratch_bytes, score_panel};

}  // namespace selfcond
