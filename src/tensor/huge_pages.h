// Memory for large values. A fault for every small page would cost more than filling them.
//
// Even with huge pages, the system takes as long to clear new memory as a collective takes to fill
// it. So up to 64 MiB of what is freed is kept, for the next values of the very same sizes. It is
// given back before any other is allocated.
#pragma once

#include <cstddef>

namespace plait {

inline constexpr std::size_t kHugePage = 2 << 20;

constexpr bool WantsHugePages(std::size_t bytes) { return bytes >= 2 * kHugePage; }

// Both are thread-safe. The first gives null if the system refuses.
void* AllocateHugePages(std::size_t bytes);
void FreeHugePages(void* data, std::size_t bytes);

}  // namespace plait
