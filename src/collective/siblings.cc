#include "collective/siblings.h"

#include <pthread.h>

#include <mutex>
#include <vector>

namespace plait {
namespace {

struct Siblings {
  // A forked child starts afresh, since the mutex may have been held.
  static Siblings*& Get() {
    static Siblings* siblings = [] {
      pthread_atfork(nullptr, nullptr, [] { Get() = new Siblings; });
      return new Siblings;
    }();
    return siblings;
  }

  std::mutex mutex;  // Guards drivers.
  std::vector<std::pair<int, std::weak_ptr<ProgressEngine>>> drivers;
};

}  // namespace

void EnlistSibling(int global_rank, const std::shared_ptr<ProgressEngine>& driver) {
  Siblings& siblings = *Siblings::Get();
  const std::lock_guard lock(siblings.mutex);
  std::erase_if(siblings.drivers, [](const auto& entry) { return entry.second.expired(); });
  siblings.drivers.emplace_back(global_rank, driver);
}

Activity ActivityOf(int global_rank, ProgressEngine& own, Duration patience) {
  Siblings& siblings = *Siblings::Get();
  std::unique_lock lock(siblings.mutex);
  const auto drivers = siblings.drivers;
  lock.unlock();
  Activity activity = {.state = Activity::State::kBusy};
  own.Report(true, patience, activity);
  for (const auto& [rank, weak] : drivers) {
    const std::shared_ptr<ProgressEngine> driver = rank == global_rank ? weak.lock() : nullptr;
    if (driver && driver.get() != &own) driver->Report(false, patience / 10, activity);
  }
  return activity;
}

}  // namespace plait
