// A copy that writes straight to memory, past the caches.
#pragma once

#include <cstddef>

namespace plait {

// Like memcpy. A later release store publishes the bytes, as it would ordinary ones.
void StreamingCopy(std::byte* to, const std::byte* from, std::size_t bytes);

}  // namespace plait
