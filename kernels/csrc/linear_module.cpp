// selfcond_kernels._linear: the addresses of the matmul's builds, and the replay of recorded launches.

#include <nanobind/nanobind.h>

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

nb::dict builds() {
  nb::dict found;
  for (const auto& [isa, build] : SELFCOND_BUILDS(Matmul, matmul_))
    found[isa.c_str()] =
        nb::make_tuple(uintptr_t(build->multiply), uintptr_t(build->pack), build->panel, build->scratch_words);
  return found;
}

}  // namespace
}  // namespace selfcond

NB_MODULE(_linear, module) {
  module.attr("GROUP") = selfcond::kGroup;
  module.def("builds", &selfcond::builds);
  module.def("replay", &selfcond::replay, nb::call_guard<nb::gil_scoped_release>());
}
