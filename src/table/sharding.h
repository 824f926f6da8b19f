// Which shard has an id. Checkpoints rest on this, so it must never change.
#pragma once

#include <cstdint>

#include "base/hash.h"

namespace plait::table {

inline std::uint64_t HashOfId(std::int64_t id) { return Hash().Add(id).value(); }

// Each shard has one range of hashes, so that a new one needs only a few old ones' files.
inline std::size_t ShardOf(std::int64_t id, std::size_t shards) {
  return (HashOfId(id) >> 32) * shards >> 32;
}

// Whether shard `a` of `as` can have ids in common with shard `b` of `bs`.
inline bool Overlap(std::size_t a, std::size_t as, std::size_t b, std::size_t bs) {
  return a * bs < (b + 1) * as && b * as < (a + 1) * bs;
}

}  // namespace plait::table
