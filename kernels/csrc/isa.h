// Which builds of a kernel this processor runs.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace selfcond {

template <class T>
using Builds = std::vector<std::pair<std::string, const T*>>;

// Fastest first, from the objects named PREFIXavx512, PREFIXavx2 and PREFIXportable.
#if defined(SELFCOND_X86)
#define SELFCOND_BUILDS(T, prefix)                                                  \
  [] {                                                                              \
    Builds<T> found;                                                                \
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))   \
      found.push_back({"avx512", &prefix##avx512});                                 \
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))            \
      found.push_back({"avx2", &prefix##avx2}); /* F16C came before both */         \
    found.push_back({"portable", &prefix##portable});                               \
    return found;                                                                   \
  }()
#else
#define SELFCOND_BUILDS(T, prefix) (Builds<T>{{"portable", &prefix##portable}})
#endif

}  // namespace selfcond
