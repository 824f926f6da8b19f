#include "cuda/watcher.h"

#include <algorithm>

#include "base/event_loop.h"
#include "base/try.h"

namespace plait::cuda {
namespace {

constexpr Duration kYieldTime = std::chrono::microseconds(500);
constexpr Duration kLongestNap = std::chrono::milliseconds(1);

}  // namespace

Status Watcher::Start() {
  PLAIT_TRY(std::thread thread, StartThread("plait-cuda", [this] { Serve(); }));
  thread.detach();
  return {};
}

Future<> Watcher::Watch(cudaStream_t stream, std::vector<std::shared_ptr<void>> kept,
                        Status failure) {
  Watched watched = {.kept = std::move(kept), .outcome = std::move(failure)};
  MutexLock lock(mutex_);
  cudaError_t error = cudaSuccess;
  if (spare_.empty()) {
    error = cudaEventCreateWithFlags(&watched.event, cudaEventDisableTiming);
  } else {
    watched.event = spare_.back();
    spare_.pop_back();
  }
  if (error == cudaSuccess) error = cudaEventRecord(watched.event, stream);
  if (error == cudaSuccess) {
    Future<> future = watched.promise.future();
    streams_[stream].push_back(std::move(watched));
    added_.notify_one();
    return future;
  }
  if (watched.event != nullptr) spare_.push_back(watched.event);
  lock.unlock();
  // Only this can still tell that the stream has let go of the memory.
  cudaStreamSynchronize(stream);
  return Future<>::Ready(watched.outcome.ok() ? Check(error, gpu_, "record an event")
                                              : watched.outcome);
}

std::deque<Watcher::Watched> Watcher::TakeEnded() {
  std::deque<Watched> ended;
  for (auto& [stream, queue] : streams_) {
    for (; !queue.empty(); queue.pop_front()) {
      const cudaError_t state = cudaEventQuery(queue.front().event);
      if (state == cudaErrorNotReady) break;
      Watched& watched = ended.emplace_back(std::move(queue.front()));
      if (watched.outcome.ok()) watched.outcome = Check(state, gpu_, "finish its work");
      spare_.push_back(watched.event);
    }
  }
  std::erase_if(streams_, [](const auto& entry) { return entry.second.empty(); });
  return ended;
}

void Watcher::Serve() {
  const OnGpu on(gpu_);
  for (TimePoint last_news = SystemClock().Now();;) {
    MutexLock lock(mutex_);
    const Duration idle = SystemClock().Now() - last_news;
    if (streams_.empty()) {
      while (streams_.empty()) added_.Wait(mutex_);
      last_news = SystemClock().Now();
    } else if (idle > kYieldTime &&
               added_.Wait(mutex_, SystemClock().Now() + std::min(idle / 16, kLongestNap))) {
      last_news = SystemClock().Now();
    }
    std::deque<Watched> ended = TakeEnded();
    lock.unlock();
    for (Watched& watched : ended) {
      watched.kept.clear();
      watched.promise.Set(watched.outcome);
    }
    ended.empty() ? std::this_thread::yield() : void(last_news = SystemClock().Now());
  }
}

}  // namespace plait::cuda
