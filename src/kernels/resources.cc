#include "kernels/resources.h"

#include "base/try.h"
#include "base/wording.h"

namespace plait::kernels {

// `make` runs under no lock, since it may be slow or ask for another resource. If two race, the
// first to finish stands.
Result<std::shared_ptr<void>> Resources::Find(int device, std::string_view name,
                                              const std::type_info& type, const Make& make) {
  const std::pair key(device, std::string(name));
  std::shared_ptr<void> made;
  while (true) {
    if (const MutexLock lock(mutex_); made || places_.contains(key)) {
      const auto [place, first] = places_.try_emplace(key, entries_.size());
      if (first) entries_.push_back({made, &type});
      const Entry& entry = entries_[place->second];
      if (*entry.type == type) return entry.resource;
      return Invalid("the step's resource \"{}\" has another type", name);
    }
    PLAIT_TRY(made, make());
    if (!made) return Invalid("making the step's resource \"{}\" gave null", name);
  }
}

void Resources::Release() {
  std::vector<Entry> entries;
  {
    const MutexLock lock(mutex_);
    entries.swap(entries_);
    places_.clear();
  }
  while (!entries.empty()) entries.pop_back();
}

}  // namespace plait::kernels
