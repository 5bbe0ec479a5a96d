// Chooses, at run time, among the builds of the vector code.
#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jaxinfer {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avxvnni {
extern const Kernels kKernels;
}
namespace avx512vnni {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(JAXINFER_EMULATED) && defined(__x86_64__)
  found = {&avx512vnni::kKernels, &avxvnni::kKernels};
#elif defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  [[maybe_unused]] const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef JAXINFER_HAS_avx512vnni
  if (avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.push_back(&avx512vnni::kKernels);
#endif
#ifdef JAXINFER_HAS_avxvnni
  if (avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4)) found.push_back(&avxvnni::kKernels);
#endif
#ifdef JAXINFER_HAS_avx2
  if (avx2) found.push_back(&avx2::kKernels);
#endif
#elif defined(JAXINFER_HAS_neon) && defined(__APPLE__)
  found.push_back(&neon::kKernels);
#elif defined(JAXINFER_HAS_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::kKernels);
#endif
  found.push_back(&portable::kKernels);
  return found;
}

const std::vector<const Kernels*>& supported() {
  static const auto fastest_first = detect();
  return fastest_first;
}

std::atomic<const Kernels*> selected{nullptr};

}  // namespace

const Kernels& kernels() {
  const Kernels* choice = selected;
  return choice ? *choice : *supported().front();
}

JAXINFER_EXPORT int jaxinfer_interface_version() { return kInterfaceVersion; }

JAXINFER_EXPORT const char* jaxinfer_instruction_set() { return kernels().name; }

JAXINFER_EXPORT const char* jaxinfer_instruction_sets() {
  static const std::string names = [] {
    std::string joined;
    for (const Kernels* build : supported()) joined += (joined.empty() ? "" : " ") + std::string(build->name);
    return joined;
  }();
  return names.c_str();
}

JAXINFER_EXPORT int jaxinfer_select(const char* name) {
  for (const Kernels* build : supported())
    if (!std::strcmp(build->name, name)) return selected = build, 1;
  return 0;
}

}  // namespace jaxinfer
