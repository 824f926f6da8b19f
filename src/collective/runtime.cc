#include "collective/runtime.h"

#include "base/log.h"
#include "base/out_of_memory.h"
#include "base/try.h"
#include "collective/siblings.h"

namespace plait {

Result<std::shared_ptr<Runtime>> Runtime::Create() {
  PLAIT_TRY(std::shared_ptr<Node> node, Node::OfThisProcess());
  PLAIT_TRY(Doorbell doorbell, Doorbell::Create());
  return std::shared_ptr<Runtime>(new Runtime(std::move(node), std::move(doorbell)),
                                  [](Runtime* runtime) {
                                    if (!runtime->inherited()) delete runtime;
                                  });
}

Runtime::Runtime(std::shared_ptr<Node> node, Doorbell doorbell)
    : fork_depth_(fork_depth.load(std::memory_order_relaxed)),
      doorbell_(std::move(doorbell)),
      node_(std::move(node)),
      membership_(node_->Make<Membership>(node_->platform())) {}

Result<Runtime::Started> Runtime::Start(const Bootstrap& bootstrap, int rank,
                                        const Settings& settings, const InitOptions& options,
                                        std::shared_ptr<LocalHub> hub) {
  options_ = options;
  options_.store = nullptr;
  options_.global_rank = bootstrap.roster->members[rank].global_rank;
  settings_ = settings;
  bootstrap_ = bootstrap;
  PLAIT_TRY(Tracer* const tracer,
            Tracer::Open(settings.trace_folder, fmt::format("rank {}", options_.global_rank)));
  auto executor = std::make_unique<Executor>(membership(), SystemClock(), bootstrap.roster, rank,
                                             settings, tracer);
  executor->SetSiblings([this](const ShrinkRequest& request) {
    TellSiblings(options_.global_rank, *engine_, request);
  });
  std::shared_ptr<GroupState> world = executor->AddWorld(options.name, options.timeout);
  const Topology& topology = world->topology;
  const ProgressEngine::Options waiting = {.may_spin = bootstrap.cores_suffice,
                                           .may_hop = topology.hosts == 1 && topology.all_pairs(),
                                           .threads = bootstrap.threads,
                                           .interrupted = options.interrupted};
  engine_ = std::make_shared<ProgressEngine>(std::move(executor), std::move(doorbell_), waiting);

  // No heartbeat leaves the node while it asks the process's ranks, in turn, what they are doing.
  const auto& members = bootstrap.roster->members;
  const Duration patience =
      std::min<Duration>(std::chrono::milliseconds(100), settings.peer_timeout / 8) /
      std::ranges::count(members, members[rank].task, &Roster::Member::task);
  Future<> connected = membership_->Start(
      {.roster = bootstrap.roster,
       .rank = rank,
       .name = options.name,
       .peer_timeout = settings.peer_timeout,
       .hub = std::move(hub),
       .tls = settings.tls,
       .ports = {settings.first_port, settings.last_port},
       .on_event = [this](JobEvent event) { engine_->Post(std::move(event)); },
       .activity = [this,
                    patience] { return ActivityOf(options_.global_rank, *engine_, patience); },
       .warn = [](std::string_view text) { Log(LogLevel::kWarning, "{}", text); }});
  Status started = engine_->StartProgressThread();
  if (started.ok()) started = completions_->Start();
  if (!started.ok()) {
    End(started.message(), false, {});
    return started;
  }
  EnlistSibling(options_.global_rank, engine_);
  SetMemoryAside();
  return Started{std::move(world), std::move(connected)};
}

void Runtime::AddMember() {
  const MutexLock lock(mutex_);
  ++members_;
}

bool Runtime::has_one_member() {
  const MutexLock lock(mutex_);
  return members_ == 1;
}

void Runtime::RemoveMember(std::string_view reason, bool orderly,
                           const ProgressEngine::Linger& linger) {
  if (const MutexLock lock(mutex_); --members_ > 0) return;
  End(reason, orderly, linger);
}

// The goodbye goes before the links close, so that peers know why they did, and empty them. A rank
// that is in a hurry, as after Ctrl-C, waits only briefly for one that is frozen.
void Runtime::End(std::string_view reason, bool orderly, const ProgressEngine::Linger& linger) {
  membership_->Leave(std::string(reason), std::chrono::milliseconds(orderly ? 1000 : 250))
      .WaitFor(Duration::max());
  engine_->Disconnect(linger);
  completions_->Stop(!InCallback());
  const MutexLock lock(mutex_);
  predecessors_.clear();
  membership_.reset();
  node_.reset();
}

void Runtime::Succeed(Runtime& old, bool dropped_any) {
  constexpr std::size_t kMostKept = 8;  // A rank that is away for longer finds no majority.
  const MutexLock old_lock(old.mutex_);
  const MutexLock lock(mutex_);
  predecessors_ = old.predecessors_;
  if (dropped_any) predecessors_.push_back(old.membership_);
  if (predecessors_.size() > kMostKept) predecessors_.erase(predecessors_.begin());
}

}  // namespace plait
