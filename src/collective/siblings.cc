#include "collective/siblings.h"

#include <pthread.h>

#include <vector>

#include "base/mutex.h"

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

  Mutex mutex;
  std::vector<std::pair<int, std::weak_ptr<ProgressEngine>>> engines PLAIT_GUARDED_BY(mutex);
};

}  // namespace

void EnlistSibling(int global_rank, const std::shared_ptr<ProgressEngine>& engine) {
  Siblings& siblings = *Siblings::Get();
  const MutexLock lock(siblings.mutex);
  std::erase_if(siblings.engines, [](const auto& entry) { return entry.second.expired(); });
  siblings.engines.emplace_back(global_rank, engine);
}

Activity ActivityOf(int global_rank, ProgressEngine& own, Duration patience) {
  Siblings& siblings = *Siblings::Get();
  MutexLock lock(siblings.mutex);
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
