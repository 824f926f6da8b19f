#include "node/locality.h"

#ifdef PLAIT_HAS_HWLOC

#include <dlfcn.h>
#include <hwloc.h>

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument names a function.
#define PLAIT_HWLOC(name) reinterpret_cast<decltype(&::name)>(dlsym(library, #name))

namespace plait {
namespace {

// The first of that type which has all the CPUs, or -1.
int Enclosing(void* library, hwloc_topology_t host, hwloc_obj_type_t type, std::string_view cpus) {
  const auto has = PLAIT_HWLOC(hwloc_bitmap_isset);
  const int depth = PLAIT_HWLOC(hwloc_get_type_depth)(host, type);
  for (hwloc_obj_t it = PLAIT_HWLOC(hwloc_get_obj_by_depth)(host, depth, 0); it != nullptr;
       it = it->next_cousin) {
    bool all = true;
    for (unsigned cpu = 0; all && cpu < 8 * cpus.size(); ++cpu)
      all = (cpus[cpu / 8] >> cpu % 8 & 1) == 0 || has(it->cpuset, cpu) != 0;
    if (all) return static_cast<int>(it->logical_index);
  }
  return -1;
}

}  // namespace

Locality LocalityOf(std::string_view cpus) {
  static void* const library = dlopen("libhwloc.so.15", RTLD_NOW | RTLD_LOCAL);
  hwloc_topology_t host = nullptr;
  if (library == nullptr || cpus.empty() || PLAIT_HWLOC(hwloc_topology_init)(&host) != 0) return {};
  // So that processes in different control groups count alike, and no thread is moved.
  PLAIT_HWLOC(hwloc_topology_set_flags)
  (host, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  Locality locality;
  if (PLAIT_HWLOC(hwloc_topology_load)(host) == 0) {
    locality = {Enclosing(library, host, HWLOC_OBJ_NUMANODE, cpus),
                Enclosing(library, host, HWLOC_OBJ_L3CACHE, cpus)};
  }
  PLAIT_HWLOC(hwloc_topology_destroy)(host);
  return locality;
}

}  // namespace plait

#undef PLAIT_HWLOC

#else

plait::Locality plait::LocalityOf(std::string_view /*cpus*/) { return {}; }

#endif
