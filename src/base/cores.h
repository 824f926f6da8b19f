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

// Tells the core that this is a spin loop.
inline void RelaxCpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace plait
