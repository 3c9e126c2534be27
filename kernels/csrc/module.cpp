// selfcond_kernels._scoring: chooses a build of the kernel and shares the units among threads.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "isa.h"
#include "scoring.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace selfcond {
namespace {

constexpr int64_t kResponsesPerThread = 1 << 16;  // less work does not repay starting a thread

std::vector<std::string> isas() {
  std::vector<std::string> names;
  for (const auto& build : SELFCOND_BUILDS(Kernel, )) names.push_back(build.first);
  return names;
}

const Kernel& kernel_for(const std::string& isa) {
  for (const auto& [name, kernel] : SELFCOND_BUILDS(Kernel, ))
    if (name == isa) return *kernel;
  throw std::invalid_argument("this processor has no instruction set '" + isa + "'");
}

int64_t run(const Kernel& kernel, const Job& job, int64_t threads) {
  struct alignas(64) Line {
    char bytes[64];
  };
  const int64_t panel = kernel.panel_units(job), panels = (job.units + panel - 1) / panel;
  threads = std::min({threads, panels, job.members * job.units / kResponsesPerThread});
  std::atomic<int64_t> next{0};
  const auto work = [&] {
    const std::unique_ptr<Line[]> scratch(new Line[kernel.scratch_bytes(job) / sizeof(Line) + 1]);
    int64_t declined = 0;
    for (int64_t first; (first = next.fetch_add(panel)) < job.units;)
      declined += kernel.score_panel(job, first, scratch.get());
    return declined;
  };
  std::vector<std::future<int64_t>> others;
  for (int64_t i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, work));
  int64_t declined = work();
  for (auto& other : others) declined += other.get();
  return declined;
}

template <class T, size_t Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Piece = nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// The address of each entry's row among the pieces, laid end to end. `sentences` ascends.
std::vector<const char*> find_rows(const std::vector<Piece>& pieces, const Array<const int64_t>& sentences,
                                   size_t row_bytes) {
  std::vector<const char*> rows(sentences.size());
  size_t entry = 0;
  int64_t first = 0;
  for (const Piece& piece : pieces) {
    if (piece.shape(0) == 0) continue;
    require(piece.shape(1) == row_bytes && piece.stride(1) == 1, "a piece has the wrong width or stride");
    const int64_t end = first + piece.shape(0);
    for (; entry < rows.size() && first <= sentences(entry) && sentences(entry) < end; ++entry)
      rows[entry] = reinterpret_cast<const char*>(piece.data()) + (sentences(entry) - first) * piece.stride(0);
    first = end;
  }
  require(entry == rows.size(), "a sentence is not among the rows");
  return rows;
}

int64_t score(const std::vector<Piece>& pieces, Dtype dtype, Array<const int64_t> sentences,
              Array<const int32_t> members, Array<const int64_t, 2> sizes,
              std::optional<Array<const uint32_t, 2>> masks, Array<float, 3> out, const std::string& isa,
              int64_t threads) {
  const size_t count = sizes.shape(0), units = out.shape(2);
  require(sizes.shape(1) == 2 && out.shape(0) == count && out.shape(1) == kColumns, "out has the wrong shape");
  const std::vector<const char*> rows = find_rows(pieces, sentences, units * item_bytes(dtype));
  Job job{rows.data(), dtype, int64_t(rows.size()), int64_t(units), out.data()};
  std::vector<Concept> concepts;
  for (size_t i = 0; i < count; ++i) {
    const int64_t positives = sizes(i, 0), negatives = sizes(i, 1), size = positives + negatives;
    require(positives > 0 && negatives > 0 && size <= int64_t(members.size()) - job.members, "bad sizes");
    concepts.push_back({members.data() + job.members, size, positives});
    job.members += size;
    job.longest = std::max(job.longest, size);
  }
  uint32_t last = 0;
  for (int64_t i = 0; i < job.members; ++i) last = std::max<uint32_t>(last, members.data()[i]);
  require(count > 0 && last < rows.size(), "a member is not among the entries");
  job.concepts = concepts.data();
  job.concept_count = count;
  if (masks) {
    require(masks->shape(0) == (count + kGroup - 1) / kGroup && masks->shape(1) == rows.size() &&
                job.longest <= kMaxSharing && job.entries <= kMaxSentences,
            "these concepts cannot share a sort");
    job.masks = masks->data();
  }
  const Kernel& kernel = kernel_for(isa);
  nb::gil_scoped_release released;
  return run(kernel, job, threads);
}

}  // namespace
}  // namespace selfcond

NB_MODULE(_scoring, module) {
  using namespace selfcond;
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::float32)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16);
  module.attr("DECLINED") = kDeclined;
  module.attr("MAX_SENTENCES") = kMaxSentences;
  module.attr("MAX_SHARING") = kMaxSharing;
  module.def("isas", &isas);
  module.def("score", &score, "pieces"_a.noconvert(), "dtype"_a, "sentences"_a, "members"_a, "sizes"_a,
             "masks"_a.none(), "out"_a.noconvert(), "isa"_a, "threads"_a);
}
