#include "collective/runtime.h"

#include "base/log.h"
#include "base/out_of_memory.h"
#include "base/try.h"
#include "collective/siblings.h"

namespace plait {

Result<std::shared_ptr<Runtime>> Runtime::Create() {
  PLAIT_TRY(std::unique_ptr<EventLoop> loop, EventLoop::Create());
  return std::shared_ptr<Runtime>(new Runtime(std::move(loop)), [](Runtime* runtime) {
    if (!runtime->inherited()) delete runtime;
  });
}

Runtime::Runtime(std::unique_ptr<EventLoop> loop)
    : fork_depth_(fork_depth.load(std::memory_order_relaxed)),
      node_thread_(std::make_shared<NodeThread>(std::move(loop))) {}

Result<Runtime::Started> Runtime::Start(const Bootstrap& bootstrap, int rank,
                                        const Settings& settings, const InitOptions& options,
                                        std::shared_ptr<LocalHub> hub) {
  options_ = options;
  options_.store = nullptr;
  options_.global_rank = bootstrap.roster->members[rank].global_rank;
  settings_ = settings;
  bootstrap_ = bootstrap;
  PLAIT_TRY(Doorbell doorbell, Doorbell::Create());
  PLAIT_TRY(Tracer* const tracer,
            Tracer::Open(settings.trace_folder, fmt::format("rank {}", options_.global_rank)));
  auto executor =
      std::make_unique<Executor>(node(), SystemClock(), bootstrap.roster, rank, settings, tracer);
  executor->SetSiblings([this](const ShrinkRequest& request) {
    TellSiblings(options_.global_rank, *engine_, request);
  });
  std::shared_ptr<GroupState> world = executor->AddWorld(options.name, options.timeout);
  const Topology& topology = world->topology;
  const ProgressEngine::Options waiting = {.may_spin = bootstrap.cores_suffice,
                                           .may_hop = topology.hosts == 1 && topology.all_pairs(),
                                           .interrupted = options.interrupted};
  engine_ = std::make_shared<ProgressEngine>(std::move(executor), std::move(doorbell), waiting);

  Future<> connected =
      node().Start({.roster = bootstrap.roster,
                    .rank = rank,
                    .name = options.name,
                    .peer_timeout = settings.peer_timeout,
                    .hub = std::move(hub),
                    .tls = settings.tls,
                    .ports = {settings.first_port, settings.last_port},
                    .on_event = [this](NodeEvent event) { engine_->Post(std::move(event)); },
                    .activity =
                        [this] {
                          // No heartbeat leaves meanwhile.
                          const Duration patience = std::min<Duration>(
                              std::chrono::milliseconds(100), settings_.peer_timeout / 8);
                          return ActivityOf(options_.global_rank, *engine_, patience);
                        },
                    .warn = [](std::string_view text) { Log(LogLevel::kWarning, "{}", text); }});
  PLAIT_RETURN_IF_ERROR(node_thread_->loop->Start("plait-node"));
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
  node()
      .Leave(std::string(reason), std::chrono::milliseconds(orderly ? 1000 : 250))
      .WaitFor(Duration::max());
  engine_->Disconnect(linger);
  completions_->Stop(!InCallback());
  const MutexLock lock(mutex_);
  predecessors_.clear();
  node_thread_.reset();
}

void Runtime::Succeed(Runtime& old, bool dropped_any) {
  const MutexLock old_lock(old.mutex_);
  const MutexLock lock(mutex_);
  predecessors_ = old.predecessors_;
  if (dropped_any) predecessors_.push_back(old.node_thread_);
}

}  // namespace plait
