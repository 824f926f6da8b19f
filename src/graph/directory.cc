#include "graph/directory.h"

#include <algorithm>
#include <tuple>

#include "base/wording.h"

namespace plait::graph {

std::vector<int> Directory::Enter(DeviceName task, int worker, int cpus, int gpus,
                                  const std::string& why_no_gpus) {
  no_gpus[worker] = why_no_gpus;
  for (Device& device : devices) {
    if (device.worker == worker) device.index = -1;
  }
  std::vector<int> numbers;
  for (int index = 0; index < cpus + gpus; ++index) {
    task.type = index < cpus ? "CPU" : "GPU";
    task.index = index < cpus ? index : index - cpus;
    auto known = std::ranges::find(devices, task, &Device::name);
    if (known == devices.end()) known = devices.insert(known, {task, task.ToString(), worker});
    known->index = index;
    numbers.push_back(static_cast<int>(known - devices.begin()));
  }
  return numbers;
}

Result<int> Directory::Choose(const DeviceName& wanted, int preferred) const {
  if (preferred >= 0 && wanted.Matches(devices[preferred].name)) return preferred;
  const auto rank = [&](int device) {
    const DeviceName& name = devices[device].name;
    const bool elsewhere = preferred >= 0 && devices[device].worker != devices[preferred].worker;
    return std::tuple(elsewhere, name.job != "worker", std::string_view(name.job), name.task,
                      std::string_view(name.type), name.index);
  };
  int best = -1;
  for (int device = 0; std::cmp_less(device, devices.size()); ++device) {
    if (wanted.Matches(devices[device].name) && (best < 0 || rank(device) < rank(best))) {
      best = device;
    }
  }
  if (best >= 0) return best;
  for (const Device& device : devices) {
    const auto why = no_gpus.find(device.worker);
    if (wanted.type == "GPU" && why != no_gpus.end() && !why->second.empty() &&
        DeviceName{wanted.job, wanted.task}.Matches(device.name)) {
      return Invalid("there is no device \"{}\": on {}, {}", wanted.ToString(),
                     DeviceName{device.name.job, device.name.task}.ToString(), why->second);
    }
  }
  std::vector<std::string_view> names;
  names.reserve(devices.size());
  for (const Device& device : devices) names.emplace_back(device.text);
  const std::string whole = wanted.Within({"worker", 0, "CPU", 0}).ToString();
  return Invalid("there is no device \"{}\"{}", wanted.ToString(), SuggestNearest(whole, names));
}

}  // namespace plait::graph
