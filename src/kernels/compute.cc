#include "kernels/compute.h"

#include "base/event_loop.h"

namespace plait::kernels {

void Launch(Compute& compute, const std::shared_ptr<Job>& job,
            std::function<void(const Status&)> done, Task freed) {
  struct Running {
    Running(const std::shared_ptr<Job>& owned, std::function<void(const Status&)> then)
        : job(owned),
          invocation(*job->op, job->attributes, job->device, job->inputs, job->outputs, job->seed),
          done(std::move(then)) {}

    void End(const Status& outcome) {
      const Status status = invocation.Finish(outcome);
      job->inputs.clear();
      own_resources.Release();
      std::exchange(done, nullptr)(status);
    }

    std::shared_ptr<Job> job;
    Resources own_resources;
    Invocation invocation;
    std::function<void(const Status&)> done;
    std::optional<Future<>> future;
  };
  const auto running = std::make_shared<Running>(job, std::move(done));
  const auto work = [running] {
    Job& own = *running->job;
    own.began = SystemClock().Now();
    running->future =
        own.scope.cancelled()
            ? Future<>::Ready({Code::kCancelled, "it was cancelled", {}, true})
            : running->invocation.Start(
                  own.scope, own.resources ? *own.resources : running->own_resources, own.origin);
    own.ended = SystemClock().Now();
  };
  const std::uint64_t ticket = PlaceInLine(compute, *job);
  compute.Run(job->device.index, ticket, work, [running, &compute, freed = std::move(freed)] {
    const Future<> future = *std::exchange(running->future, std::nullopt);
    if (future.ready()) {
      running->End(future.Wait());
    } else {
      future.OnReady([running, post = compute.Poster()](const Status& outcome) {
        running->job->ended = SystemClock().Now();
        post([running, outcome] { running->End(outcome); });
      });
    }
    if (freed) freed();
  });
}

void Bring(Compute& compute, const Memory& memory, std::vector<Value> values,
           std::function<void(Result<std::vector<Value>>)> done) {
  std::vector<Future<>> copies;
  for (Value& value : values) {
    if (memory.Holds(value)) continue;
    if (memory.accelerator != nullptr && Memory::StaysOnHost(value->dtype(), value->count()))
      continue;
    copies.push_back(memory.Bring(value));
  }
  if (copies.empty()) return done(std::move(values));
  struct PendingCopies {
    std::vector<Value> values;
    std::function<void(Result<std::vector<Value>>)> done;
    std::size_t left;
    Status error;
  };
  // Only the scheduler's tasks use it.
  const auto pending = std::make_shared<PendingCopies>(
      PendingCopies{std::move(values), std::move(done), copies.size()});
  for (const Future<>& copy : copies) {
    copy.OnReady([pending, post = compute.Poster()](const Status& status) {
      post([pending, status] {
        if (pending->error.ok()) pending->error = status;
        if (--pending->left > 0) return;
        std::vector<Value> brought = std::move(pending->values);
        const auto then = std::exchange(pending->done, nullptr);
        pending->error.ok() ? then(std::move(brought)) : then(pending->error);
      });
    });
  }
}

Status DeviceThreads::Start(int devices) {
  for (int device = 0; device < devices; ++device) {
    Lane& lane = lanes_.emplace_back();
    PLAIT_TRY(lane.thread, StartThread("plait-device", [this, &lane] { Serve(lane); }));
  }
  return {};
}

void DeviceThreads::Stop() {
  for (Lane& lane : lanes_) {
    const MutexLock lock(lane.mutex);
    lane.stopping = true;
    lane.changed.notify_one();
  }
  for (Lane& lane : lanes_) {
    if (lane.thread.joinable()) lane.thread.join();
  }
  const MutexLock lock(reactor_ref_->mutex);
  reactor_ref_->reactor = nullptr;
}

void DeviceThreads::Run(int device, std::uint64_t ticket, Task work, Task done) {
  Lane& lane = lanes_[device];
  {
    const MutexLock lock(lane.mutex);
    lane.queue.emplace(ticket, std::pair(std::move(work), std::move(done)));
  }
  lane.changed.notify_one();
}

std::function<void(Task)> DeviceThreads::Poster() {
  return [ref = reactor_ref_](Task task) {
    const MutexLock lock(ref->mutex);
    if (ref->reactor != nullptr) ref->reactor->Post(std::move(task));
  };
}

void DeviceThreads::Serve(Lane& lane) {
  while (true) {
    MutexLock lock(lane.mutex);
    while (!lane.stopping && lane.queue.empty()) lane.changed.Wait(lane.mutex);
    if (lane.stopping) return;
    std::pair<Task, Task> next = std::move(lane.queue.extract(lane.queue.begin()).mapped());
    lock.unlock();
    next.first();
    const Reactor::Turn turn(reactor_);
    next.second();
    next = {};  // What they hold belongs to the scheduler.
  }
}

}  // namespace plait::kernels
