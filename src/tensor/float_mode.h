// The floating-point mode is a thread's own, and libraries change it to flush denormals. Ranks that
// each compute the same sum would then get different bits.
#pragma once

#include <cstdint>

namespace plait {

// While this lives, the thread rounds to nearest and keeps denormals.
class StandardFloatMode {
 public:
  StandardFloatMode() : saved_(Read()) {
    if ((saved_ & kModeBits) != 0) Write(saved_ & ~kModeBits);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() {
    if ((saved_ & kModeBits) != 0) Write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kModeBits = 0xe040;  // MXCSR: FTZ, RC and DAZ.
  static std::uint64_t Read() { return __builtin_ia32_stmxcsr(); }
  static void Write(std::uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kModeBits = 0x1c80000;  // FPCR: FZ, RMode and FZ16.
  static std::uint64_t Read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "Plait supports x86-64 and arm64"
#endif

  const std::uint64_t saved_;
};

}  // namespace plait
