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

  std::mutex mutex;  // Guards engines.
  std::vector<std::pair<int, std::weak_ptr<ProgressEngine>>> engines;
};

}  // namespace

void EnlistSibling(int global_rank, const std::shared_ptr<ProgressEngine>& engine) {
  Siblings& siblings = *Siblings::Get();
  const std::lock_guard lock(siblings.mutex);
  std::erase_if(siblings.engines, [](const auto& entry) { return entry.second.expired(); });
  siblings.engines.emplace_back(global_rank, engine);
}

Activity ActivityOf(int global_rank, ProgressEngine& own, Duration patience) {
  Siblings& siblings = *Siblings::Get();
  std::unique_lock lock(siblings.mutex);
  const auto engines = siblings.engines;
  lock.unlock();
  Activity activity = {.state = Activity::State::kBusy};
  own.Report(true, patience, activity);
  for (const auto& [rank, weak] : engines) {
    const std::shared_ptr<ProgressEngine> engine = rank == global_rank ? weak.lock() : nullptr;
    if (engine && engine.get() != &own) engine->Report(false, patience / 10, activity);
  }
  return activity;
}

}  // namespace plait
