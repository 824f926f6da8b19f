// What the kernels of one step keep by name. See KernelContext::StepResource.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#include "base/mutex.h"
#include "plait/status.h"

namespace plait::kernels {

// Thread-safe.
class Resources {
 public:
  using Make = std::function<Result<std::shared_ptr<void>>()>;

  Resources() = default;
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources() { Release(); }

  Result<std::shared_ptr<void>> Find(int device, std::string_view name, const std::type_info& type,
                                     const Make& make);
  // The latest first, since it may use those before it.
  void Release();

 private:
  struct Entry {
    std::shared_ptr<void> resource;
    const std::type_info* type;
  };

  Mutex mutex_;
  std::vector<Entry> entries_ PLAIT_GUARDED_BY(mutex_);
  std::map<std::pair<int, std::string>, std::size_t> places_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::kernels
