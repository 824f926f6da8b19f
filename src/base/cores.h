// Which cores this process may use.
#pragma once

#include <sched.h>

#include <cstdint>
#include <optional>
#include <string>

namespace plait {

// One bit for each CPU in this thread's affinity mask, lowest first.
std::string AffinityMask();

// The cores' worth of time that this process's control groups allow, if they set a limit.
std::optional<double> CpuQuota();

// Modulo 256.
inline std::uint8_t CurrentCpu() { return static_cast<std::uint8_t>(sched_getcpu()); }

// Asks for a cache line, and that no other core keep it.
inline void PrefetchToWrite(const void* line) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(line));  // The builtin needs a compiler flag for this.
#else
  __builtin_prefetch(line, 1);
#endif
}

// Tells the core that this is a spin loop.
inline void RelaxCpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace plait
