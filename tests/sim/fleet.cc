#include "sim/fleet.h"

#include "remote/in_process/pipe.h"

namespace plait::sim {
namespace {

constexpr Duration kHang = std::chrono::minutes(5);

Settings Simulated() { return {.transport = Transport::kTcp, .peer_timeout = kSilence}; }

}  // namespace

void PollingHost::Wake() {
  if (std::exchange(awake_, true)) return;
  timer_.Start({}, [this] {
    awake_ = false;
    if (peer_pool != nullptr && peer_pool->Poll()) Wake();
  });
}

SimWorker::SimWorker(World& world, std::string own_task, const std::string& name, int devices,
                     std::size_t memory_limit, Host* shared)
    : PollingHost(world, shared),
      task(std::move(own_task)),
      worker(host, platform(), *this, Simulated(), {task, name, name, 1, devices, memory_limit},
             kernels::Registry::Shared(), [this] { Wake(); }) {
  peer_pool = &worker.peer_pool();
  if (!peer_pool->Listen(name).ok()) std::abort();
}

void SimWorker::Run(int device, std::uint64_t /*ticket*/, kernels::Task work, kernels::Task done) {
  TimePoint& end = busy_until_[device];
  end = std::max(end, host.Now()) + 10 * host.world().Delay();
  host.After(end - host.Now(), [work = std::move(work), done = std::move(done)] {
    work();
    done();
  });
}

std::function<void(kernels::Task)> SimWorker::Poster() {
  return [this](kernels::Task posted) { host.Post(std::move(posted)); };
}

// A pipe that is slow, takes one write at a time as gRPC does, and breaks when its worker dies.
class Fleet::Line final : public eager::Stream {
 public:
  Line(Fleet& fleet, SimWorker& to, Events& events)
      : fleet_(fleet),
        to_(to),
        events_(events),
        written_(fleet.client_host()),
        broken_(fleet.client_host()) {
    const auto carrier = [&fleet, &to](Host& target) {
      return
          [&fleet, &to, &target, last = std::make_shared<TimePoint>()](const kernels::Task& task) {
            World& world = fleet.world_;
            *last = std::max(*last, world.now() + world.Delay());
            world.At(*last, [&fleet, &world, &to, &target, task] {
              const auto deliver = [&target, task] { target.Post(task); };
              const bool cut = fleet.fault_ == Fault::kCutOff && to.host.side != 0;
              cut ? world.Hold(deliver) : deliver();
            });
          };
    };
    pipe_ = MakePipe(to.worker, events, {carrier(to.host), carrier(fleet.client_host())});
    fleet.lines_.insert(this);
  }
  ~Line() override { fleet_.lines_.erase(this); }

  bool writable() const override { return writable_; }
  void Write(eager::Request request) override {
    writable_ = false;
    written_.Start(fleet_.world_.Delay(), [this] {
      writable_ = true;
      events_.OnWritable();
    });
    pipe_->Write(std::move(request));
  }
  void Ping(std::uint64_t context) override { pipe_->Ping(context); }

  void BreakIfKilled() {
    if (!to_.killed) return;
    broken_.Start(fleet_.world_.Delay(),
                  [this] { events_.OnBroken({Code::kUnavailable, "closed"}); });
  }

 private:
  Fleet& fleet_;
  SimWorker& to_;
  Events& events_;
  std::unique_ptr<eager::Stream> pipe_;
  Timer written_;
  Timer broken_;
  bool writable_ = true;
};

Fleet::Fleet(World& world, int workers, int devices, std::span<Host* const> nodes, Duration lease)
    : world_(world),
      devices_(devices),
      current_(workers),
      client_host_(world, nodes.empty() ? nullptr : nodes[workers]) {
  client_.emplace(client_host(), client_host_.platform(), static_cast<Dialer&>(*this),
                  eager::Client::Terms{Simulated(), "client", 2 * kHang, lease},
                  [this] { client_host_.Wake(); });
  client_host_.peer_pool = &client_->peer_pool();
  int joined = 0;
  for (int task = 0; task < workers; ++task) {
    Start(task, nodes.empty() ? nullptr : nodes[task]);
    client_->Join(worker(task).task, std::to_string(task),
                  [&](const Status& status) { joined += status.ok(); });
  }
  if (!world.RunUntil([&] { return joined == workers; }, kHang)) std::abort();
}

Fleet::~Fleet() {
  client_host_.peer_pool = nullptr;
  client_.reset();
  client_host().Kill();
  world_.Heal();
  for (SimWorker& each : workers_) {
    each.host.Thaw();
    each.worker.Stop();
  }
  world_.RunUntil([] { return false; }, std::chrono::seconds(1));
  for (SimWorker& each : workers_) each.host.Kill();
  world_.Clear();
}

void Fleet::Start(int task, Host* node) {
  current_[task] =
      &workers_.emplace_back(world_, fmt::format("/job:worker/task:{}", task),
                             fmt::format("host{}", workers_.size()), devices_, 1 << 30, node);
}

std::unique_ptr<eager::Stream> Fleet::Dial(const std::string& address,
                                           eager::Stream::Events& events) {
  SimWorker& to = worker(std::stoi(address));
  if (to.killed) return MakeBrokenPipe(client_host(), events, {Code::kUnavailable, "refused"});
  return std::make_unique<Line>(*this, to, events);
}

void Fleet::Inflict(Fault fault, int task) {
  fault_ = fault;
  victim_ = task;
  SimWorker& victim = worker(task);
  if (fault == Fault::kKill) {
    victim.killed = true;
    victim.host.Kill();
    for (Line* line : lines_) line->BreakIfKilled();
  } else if (fault == Fault::kFreeze) {
    victim.host.Freeze();
  } else if (fault != Fault::kNone) {
    victim.host.side = 1;
    world_.Cut();
  }
}

bool Fleet::Mend(int task) {
  if (worker(task).killed) Start(task);
  fault_ = Fault::kNone;
  worker(task).host.Thaw();
  world_.Heal();
  // What was on its way, or had timed out on one side only, takes a while to be noticed.
  world_.RunUntil([] { return false; }, 2 * kSilence);
  bool looked = false;
  client_->LookForLost([&] { looked = true; });
  return world_.RunUntil([&] { return looked; }, kHang);
}

Result<Value> Fleet::Fetch(const eager::RefPtr& ref) {
  const auto outcome = std::make_shared<std::optional<Result<Value>>>();
  client_->Fetch(ref, [outcome](Result<Value> value) { *outcome = std::move(value); });
  if (!world_.RunUntil([&] { return outcome->has_value(); }, kHang)) {
    return Status(Code::kInternal, "a fetch hangs");
  }
  return **outcome;
}

bool Fleet::Sync() {
  return world_.RunUntil([&] { return client_->tracker().pending() == 0; }, kHang);
}

std::string Fleet::Leftovers(bool client_too) {
  std::string found;
  const auto rested = [&] {
    found.clear();
    const auto note = [&](std::string_view who, std::string_view what, std::uint64_t count) {
      if (count > 0) found += fmt::format("{} has {} {}; ", who, count, what);
    };
    if (client_too) {
      note("the client", "ops", client_->tracker().pending());
      note("the client", "steps", client_->live_steps());
      note("the client", "transfers", client_->peer_pool().transfers());
    }
    for (int task = 0; SimWorker * each : current_) {
      if (task++ == victim_ && (fault_ == Fault::kKill || fault_ == Fault::kFreeze)) continue;
      const WorkerStats stats = each->worker.Stats();
      note(each->task, "tensors", stats.live_tensors);
      // A reply that is stuck in a pipe holds the worker's own tensors, where gRPC would have
      // copies.
      const bool stuck = !client_too || (fault_ == Fault::kCutOff && each->host.side != 0);
      note(each->task, "bytes", stuck ? 0 : stats.live_bytes);
      note(each->task, "steps", stats.live_steps);
      note(each->task, "functions", stats.live_functions);
      note(each->task, "items", stats.queue_depth);
      note(each->task, "transfers", each->peer_pool->transfers());
    }
    return found.empty();
  };
  world_.RunUntil(rested, 4 * kSilence);
  return found;
}

}  // namespace plait::sim
