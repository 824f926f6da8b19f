// Copies of pieces, in the ways that beat memcpy when they are the right one.
#pragma once

#include <cstddef>

namespace plait {

// With vector stores. The string instruction that memcpy uses at these sizes is slower on lines
// that another core holds.
void CachedCopy(std::byte* to, const std::byte* from, std::size_t bytes);

// The same for a destination that is in no cache, whose lines it asks for ahead. That slows a copy
// to lines which another core holds.
void FetchingCopy(std::byte* to, const std::byte* from, std::size_t bytes);

// With stores that go past the caches, and so need not read the lines that they overwrite.
// A later release store publishes the bytes, as it would ordinary ones.
void StreamingCopy(std::byte* to, const std::byte* from, std::size_t bytes);

}  // namespace plait
