// Where on its host a process is bound to run, as hwloc describes the host.
#pragma once

#include <compare>
#include <string_view>

namespace plait {

// Each is -1 if the process may run in more than one, or if that is not known.
struct Locality {
  auto operator<=>(const Locality&) const = default;

  int node = -1;   // Its NUMA node.
  int cache = -1;  // Its third-level cache.
};

// `cpus` is an AffinityMask. Without hwloc, which is loaded on first use, nothing is known.
Locality LocalityOf(std::string_view cpus);

}  // namespace plait
