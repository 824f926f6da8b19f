#include <map>
#include <mutex>

#include "plait/store.h"

namespace plait {
namespace {

class MemoryStore final : public Store {
 public:
  Status Set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    entries_.emplace(key, value);
    return {};
  }

  Result<std::optional<std::string>> Get(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    const auto entry = entries_.find(key);
    return entry == entries_.end() ? std::nullopt : std::optional(entry->second);
  }

 private:
  std::mutex mutex_;  // Guards entries_.
  std::map<std::string, std::string> entries_;
};

}  // namespace

std::shared_ptr<Store> MakeMemoryStore() { return std::make_shared<MemoryStore>(); }

}  // namespace plait
