// One run of a program: all of a worker's partitions of one call.
//
// It lives on the scheduler, and runs small nodes there, a slice at a time. Large ones go to their
// devices' threads one by one, earliest first, so that memory is used as in a serial run.
#pragma once

#include <queue>

#include "base/tracer.h"
#include "dataflow/frames.h"
#include "kernels/compute.h"
#include "rendezvous/channel.h"

namespace plait::dataflow {

// One run of a live op.
struct NodeRecord {
  int origin;
  int device;
  std::int64_t start;  // In nanoseconds, since the epoch of the worker's wall clock.
  std::int64_t duration;
  std::uint64_t bytes;  // Of its outputs.
};

inline constexpr std::size_t kMostRecords = 1 << 20;

// What pairs a send with its receive in a trace.
std::uint64_t FlowOf(std::uint64_t context, std::uint64_t step, const rendezvous::Key& key);
std::uint64_t BytesOf(std::span<const Value> values);

struct Outcome {
  Status status;
  int origin = -1;  // The node that failed, and its device.
  int device = -1;
  std::vector<Value> results;
  std::vector<NodeRecord> records;
  std::uint64_t messages = 0;  // To other workers.
};

class Step : public std::enable_shared_from_this<Step> {
 public:
  struct Setting {
    Scheduler& scheduler;
    kernels::Compute& compute;
    std::span<const kernels::Device> devices;
    std::uint64_t incarnation;
    std::shared_ptr<rendezvous::Table> table;
    Peers peers;
    std::uint64_t seed = 0;
    bool record = false;
    std::uint64_t ticket = 0;
    Tracer* tracer = nullptr;
    rendezvous::StepId id;
    // As kernels::Launch.
    std::function<void(std::shared_ptr<kernels::Job>, std::function<void(const Status&)>,
                       kernels::Task)>
        launch;
  };

  // `done` runs once, when every kernel that was started has ended and all values are dropped.
  Step(Setting setting, std::shared_ptr<const Program> program, std::vector<Value> arguments,
       std::function<void(Outcome)> done);

  void Start();
  // The first cause stays.
  void Abort(const Status& cause);

 private:
  struct Later {
    bool operator()(const Ready& a, const Ready& b) const {
      return std::pair(a.iteration->number, a.item) > std::pair(b.iteration->number, b.item);
    }
  };
  struct Lane {
    std::priority_queue<Ready, std::vector<Ready>, Later> waiting;
    bool busy = false;
  };

  void Wake();
  void Advance();
  void Run(Ready node);
  void RunOp(Ready node);
  void RunSwitch(Ready node);
  void RunMerge(Ready node);
  void Send(Ready node);
  void Receive(Ready node);
  void Collect(Ready node);
  void JoinCircuit(Ready node, Value input);
  // Runs `then` with the values in that memory, unless the step has failed by then.
  void Bring(Ready node, const Memory& memory, std::vector<Value> values,
             std::function<void(std::vector<Value>)> then);
  void Deliver(Ready node, rendezvous::Bundle bundle);
  void Launch(Lane& lane);
  void Complete(Ready node, std::span<Value> outputs, bool dead = false);
  void Fail(Ready node, const Status& cause);
  void Record(Ready node, TimePoint began, TimePoint ended, std::span<const Value> outputs);
  bool timed() const { return setting_.record || setting_.tracer != nullptr; }
  // Gives 0 if there is no trace, for which the second does nothing.
  std::uint64_t BeginSpan(Ready node, Span span) const;
  void EndSpan(std::uint64_t span, const Status& outcome, std::uint64_t bytes = 0) const;
  std::uint64_t SeedOf(Ready node) const;
  const kernels::Device& DeviceOf(Ready node) const {
    return setting_.devices[node.iteration->frame->part->partition.device];
  }
  bool failed() const { return !outcome_.status.ok(); }

  const Setting setting_;
  const std::shared_ptr<const Program> program_;
  std::vector<Value> arguments_;
  std::function<void(Outcome)> done_;

  Frames frames_;
  std::vector<Value> outputs_;  // Of the node that is running.
  std::map<int, Lane> lanes_;   // By device.
  int jobs_ = 0;
  std::optional<CancellationScope> scope_;
  std::shared_ptr<kernels::Resources> resources_;  // Like the scope, made for the first job.
  bool awake_ = false;
  Outcome outcome_;
  Duration wall_clock_lead_{};
};

}  // namespace plait::dataflow
