#include "base/cores.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace plait {

std::string AffinityMask() {
  constexpr std::size_t kMostCpus = 8192;
  std::string mask(kMostCpus / 8, '\0');
  if (sched_getaffinity(0, mask.size(), reinterpret_cast<cpu_set_t*>(mask.data())) != 0) return {};
  mask.erase(mask.find_last_not_of('\0') + 1);
  return mask;
}

std::optional<double> CpuQuota() {
  std::optional<double> lowest;
  const auto consider = [&](std::ifstream& quota_file, std::ifstream& period_file) {
    double quota = 0;  // No limit reads "max" or "-1".
    double period = 0;
    if (quota_file >> quota && period_file >> period && quota > 0 && period > 0) {
      lowest = std::min(lowest.value_or(quota / period), quota / period);
    }
  };
  // Lines read "0::PATH" in version 2 and "N:cpu,cpuacct:PATH" in version 1. A limit on any
  // ancestor holds too, and in a container the root of the mount is the container's own group.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::size_t slash = line.find(":/");
    if (slash == std::string::npos) continue;
    for (std::filesystem::path path = line.substr(slash + 2);; path = path.parent_path()) {
      std::ifstream both("/sys/fs/cgroup" / path / "cpu.max");
      consider(both, both);
      std::ifstream quota("/sys/fs/cgroup/cpu" / path / "cpu.cfs_quota_us");
      std::ifstream period("/sys/fs/cgroup/cpu" / path / "cpu.cfs_period_us");
      consider(quota, period);
      if (!path.has_relative_path()) break;
    }
  }
  return lowest;
}

}  // namespace plait
