// selfcond_kernels._linear: the addresses of the matmul's builds, and the replay of recorded launches.

#include <nanobind/nanobind.h>

#if defined(SELFCOND_AVXVNNI)
#include <cpuid.h>
#endif

#include "isa.h"
#include "linear.h"

namespace nb = nanobind;

namespace selfcond {
namespace {

using Fork = void (*)(Body body, int64_t* frame, unsigned threads, unsigned flags);

struct Launch {
  Body body;
  int64_t* frame;
  int64_t threads, scratch;
};

// False once a kernel refuses its arguments.
bool replay(uintptr_t launches, int64_t count, uintptr_t fork) {
  for (int64_t i = 0; i < count; ++i) {
    const auto& [body, frame, threads, scratch] = reinterpret_cast<const Launch*>(launches)[i];
    frame[kNextTask] = frame[kRefused] = 0, frame[kNextScratch] = scratch;
    threads > 1 ? reinterpret_cast<Fork>(fork)(body, frame, threads, 0) : body(frame);
    if (frame[kRefused]) return false;
  }
  return true;
}

// The build that adds integer dot products to the instruction set `isa`, if this processor has them.
std::pair<const char*, const Matmul*> with_vnni([[maybe_unused]] const std::string& isa) {
#if defined(SELFCOND_AVX512VNNI)
  if (isa == "avx512" && __builtin_cpu_supports("avx512vnni")) return {"avx512vnni", &matmul_avx512vnni};
#endif
#if defined(SELFCOND_AVXVNNI)
  unsigned a, b, c, d;  // Older versions of Clang cannot ask for this feature by name.
  if (isa == "avx2" && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI)
    return {"avxvnni", &matmul_avxvnni};
#endif
  return {};
}

nb::dict builds() {
  nb::dict found;
  const auto add = [&](const char* isa, const Matmul* build) {
    const auto bodies = nb::make_tuple(uintptr_t(build->multiply), uintptr_t(build->multiply_int8),
                                       uintptr_t(build->measure), uintptr_t(build->pack));
    found[isa] = nb::make_tuple(bodies, build->panel, build->scratch_words);
  };
  for (const auto& [isa, build] : SELFCOND_BUILDS(Matmul, matmul_)) {
    if (const auto [name, faster] = with_vnni(isa); faster) add(name, faster);
    add(isa.c_str(), build);
  }
  return found;
}

}  // namespace
}  // namespace selfcond

NB_MODULE(_linear, module) {
  module.attr("GROUP") = selfcond::kGroup;
  module.attr("PADDING") = selfcond::kPadding;
  module.def("builds", &selfcond::builds);
  module.def("replay", &selfcond::replay, nb::call_guard<nb::gil_scoped_release>());
}
