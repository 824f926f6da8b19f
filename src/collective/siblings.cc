#include "collective/siblings.h"

#include <vector>

#include "base/mutex.h"
#include "base/per_process.h"

namespace plait {
namespace {

struct Siblings {
  Mutex mutex;
  std::vector<std::pair<int, std::weak_ptr<ProgressEngine>>> engines PLAIT_GUARDED_BY(mutex);
};

std::vector<std::shared_ptr<ProgressEngine>> SiblingsOf(int global_rank,
                                                        const ProgressEngine& own) {
  std::vector<std::shared_ptr<ProgressEngine>> found;
  auto& siblings = PerProcess<Siblings>();
  const MutexLock lock(siblings.mutex);
  for (const auto& [rank, weak] : siblings.engines) {
    if (rank != global_rank) continue;
    if (auto engine = weak.lock(); engine && engine.get() != &own)
      found.push_back(std::move(engine));
  }
  return found;
}

}  // namespace

void EnlistSibling(int global_rank, const std::shared_ptr<ProgressEngine>& engine) {
  auto& siblings = PerProcess<Siblings>();
  const MutexLock lock(siblings.mutex);
  std::erase_if(siblings.engines, [](const auto& entry) { return entry.second.expired(); });
  siblings.engines.emplace_back(global_rank, engine);
}

Activity ActivityOf(int global_rank, ProgressEngine& own, Duration patience) {
  Activity activity = {.state = Activity::State::kBusy};
  own.Report(true, patience, activity);
  for (const auto& engine : SiblingsOf(global_rank, own))
    engine->Report(false, patience / 10, activity);
  return activity;
}

void TellSiblings(int global_rank, const ProgressEngine& own, const ShrinkRequest& request) {
  for (const auto& engine : SiblingsOf(global_rank, own)) engine->Post(request);
}

}  // namespace plait
