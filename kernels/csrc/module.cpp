// selfcond_kernels._scoring: chooses a build of the kernel and shares the units among threads.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "scoring.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace selfcond {
namespace {

constexpr int64_t kMaxSentences = 1 << 21;       // a thread's keys take 64 bytes a sentence
constexpr int64_t kResponsesPerThread = 1 << 16;  // less work does not repay starting a thread

struct Build {
  std::string isa;
  const Kernel* kernel;
};

// The builds that this processor runs, fastest first.
std::vector<Build> builds() {
  std::vector<Build> found;
#if defined(SELFCOND_X86)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    found.push_back({"avx512", &avx512});
  if (__builtin_cpu_supports("avx2")) found.push_back({"avx2", &avx2});  // F16C came before AVX2
#endif
  found.push_back({"portable", &portable});
  return found;
}

std::vector<std::string> isas() {
  std::vector<std::string> names;
  for (const Build& build : builds()) names.push_back(build.isa);
  return names;
}

const Kernel& kernel_for(const std::string& isa) {
  for (const Build& build : builds())
    if (build.isa == isa) return *build.kernel;
  throw std::invalid_argument("this processor has no instruction set '" + isa + "'");
}

int64_t run(const Kernel& kernel, const Job& job, int64_t threads) {
  struct alignas(64) Line {
    char bytes[64];
  };
  const int64_t panel = kernel.panel_units(job.sentences), panels = (job.units + panel - 1) / panel;
  threads = std::min({threads, panels, job.sentences * job.units / kResponsesPerThread});
  std::atomic<int64_t> next{0};
  const auto work = [&] {
    const std::unique_ptr<Line[]> scratch(new Line[kernel.scratch_bytes(job.sentences) / sizeof(Line) + 1]);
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

using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu>;
using Order = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Scores = nb::ndarray<float, nb::shape<kColumns, -1>, nb::c_contig, nb::device::cpu>;

int64_t score(Bytes responses, Dtype dtype, Order order, int64_t positives, Scores out, const std::string& isa,
              int64_t threads) {
  const int64_t sentences = order.shape(0), units = out.shape(1);
  const auto in_range = [&](int64_t sentence) { return 0 <= sentence && sentence < sentences; };
  if (responses.shape(0) != order.shape(0) || responses.stride(1) != 1 ||
      responses.shape(1) != out.shape(1) * (dtype == Dtype::float32 ? 4 : 2) || sentences > kMaxSentences ||
      positives < 1 || positives >= sentences || !std::all_of(order.data(), order.data() + sentences, in_range))
    throw std::invalid_argument("responses, order, positives and out do not agree");
  const char* data = reinterpret_cast<const char*>(responses.data());
  const Job job{data, dtype, responses.stride(0), sentences, units, order.data(), positives, out.data()};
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
  module.def("isas", &isas);
  module.def("score", &score, "responses"_a.noconvert(), "dtype"_a, "order"_a, "positives"_a,
             "out"_a.noconvert(), "isa"_a, "threads"_a);
}
