#include <map>

#include "base/mutex.h"
#include "plait/store.h"

namespace plait {
namespace {

class MemoryStore final : public Store {
 public:
  Status Set(const std::string& key, const std::string& value) override {
    const MutexLock lock(mutex_);
    entries_.emplace(key, value);
    return {};
  }

  Result<std::optional<std::string>> Get(const std::string& key) override {
    const MutexLock lock(mutex_);
    const auto entry = entries_.find(key);
    return entry == entries_.end() ? std::nullopt : std::optional(entry->second);
  }

 private:
  Mutex mutex_;
  std::map<std::string, std::string> entries_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Store> MakeMemoryStore() { return std::make_shared<MemoryStore>(); }

}  // namespace plait
