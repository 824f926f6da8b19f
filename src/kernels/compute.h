// Where kernels run that are too slow for the thread that schedules them.
#pragma once

#include <deque>

#include "base/mutex.h"
#include "kernels/invocation.h"
#include "node/reactor.h"

namespace plait::kernels {

using Task = std::function<void()>;

class Compute {
 public:
  // A place in line, behind all that have been given out.
  std::uint64_t Ticket() { return ++tickets_; }
  // Runs `work` after the device's work with earlier tickets, and then `done` as a task of the
  // scheduler.
  virtual void Run(int device, std::uint64_t ticket, Task work, Task done) = 0;
  // Posts to the scheduler from any thread, and does nothing once that has gone.
  virtual std::function<void(Task)> Poster() = 0;

 protected:
  ~Compute() = default;

 private:
  std::uint64_t tickets_ = 0;
};

// An invocation that owns what it uses.
struct Job {
  const Op* op;
  Attributes attributes;
  Device device;
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  std::uint64_t seed;
  CancellationScope scope;  // If it is cancelled in time, the kernel is not run.
  // Of the item that it belongs to. PyTorch's ops keep that place, so that of many calls the first
  // leaves a stage before the second is begun. Others, which may be in an endless loop, take turns.
  std::uint64_t ticket;
  table::Origin origin;
  std::shared_ptr<Resources> resources;  // Its step's, if it is in one.
  TimePoint began;
  TimePoint ended;
};

inline std::uint64_t PlaceInLine(Compute& compute, const Job& job) {
  return job.op->on_storages ? job.ticket : compute.Ticket();
}

// Both callbacks are tasks of the scheduler: `freed` when the device can take other work, after
// `done` unless the kernel is asynchronous. By `done` the inputs have been dropped.
void Launch(Compute& compute, const std::shared_ptr<Job>& job,
            std::function<void(const Status&)> done, Task freed = nullptr);

// Gives the values in that memory: at once if they are there, and else as a task of the scheduler.
// What stays on the host is not taken to an accelerator.
void Bring(Compute& compute, const Memory& memory, std::vector<Value> values,
           std::function<void(Result<std::vector<Value>>)> done);

// One thread for each device.
class DeviceThreads final : public Compute {
 public:
  explicit DeviceThreads(Reactor& reactor)
      : reactor_(reactor), reactor_ref_(std::make_shared<ReactorRef>(&reactor)) {}
  ~DeviceThreads() { Stop(); }

  Status Start(int devices);
  // Waits for the work that is running, and drops the rest.
  void Stop();

  void Run(int device, std::uint64_t ticket, Task work, Task done) override;
  std::function<void(Task)> Poster() override;

 private:
  struct Lane {
    Mutex mutex;
    std::multimap<std::uint64_t, std::pair<Task, Task>> queue PLAIT_GUARDED_BY(mutex);
    bool stopping PLAIT_GUARDED_BY(mutex) = false;
    Condition changed;
    std::thread thread;
  };
  struct ReactorRef {
    explicit ReactorRef(Reactor* open) : reactor(open) {}
    Mutex mutex;
    Reactor* reactor PLAIT_GUARDED_BY(mutex);
  };

  void Serve(Lane& lane);

  Reactor& reactor_;
  const std::shared_ptr<ReactorRef> reactor_ref_;
  std::deque<Lane> lanes_;
};

}  // namespace plait::kernels
