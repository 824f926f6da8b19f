#include "graph/directory.h"

#include <tuple>

#include "base/wording.h"

namespace plait::graph {

Result<int> Directory::Choose(const DeviceName& wanted, int preferred) const {
  if (preferred >= 0 && wanted.Matches(devices[preferred].name)) return preferred;
  const auto rank = [&](int device) {
    const DeviceName& name = devices[device].name;
    const bool elsewhere = preferred >= 0 && devices[device].worker != devices[preferred].worker;
    return std::tuple(elsewhere, name.job != "worker", std::string_view(name.job), name.task,
                      name.index);
  };
  int best = -1;
  for (int device = 0; std::cmp_less(device, devices.size()); ++device) {
    if (wanted.Matches(devices[device].name) && (best < 0 || rank(device) < rank(best))) {
      best = device;
    }
  }
  if (best >= 0) return best;
  std::vector<std::string_view> names;
  names.reserve(devices.size());
  for (const Device& device : devices) names.emplace_back(device.text);
  const std::string whole = wanted.Within({"worker", 0, "CPU", 0}).ToString();
  return Invalid("there is no device \"{}\"{}", wanted.ToString(), SuggestNearest(whole, names));
}

}  // namespace plait::graph
