#include "collective/member.h"

#include <numeric>

#include "base/log.h"
#include "collective/siblings.h"

namespace plait {

Result<std::shared_ptr<Member>> Member::Create() {
  Result<std::unique_ptr<EventLoop>> loop = EventLoop::Create();
  if (!loop.ok()) return loop.status();
  return std::shared_ptr<Member>(new Member(*std::move(loop)), [](Member* member) {
    if (!member->inherited()) delete member;
  });
}

Member::Member(std::unique_ptr<EventLoop> loop)
    : fork_depth_(fork_depth.load(std::memory_order_relaxed)),
      machinery_(std::make_unique<Machinery>(std::move(loop))) {}

Future<> Member::Start(const Bootstrap& bootstrap, int rank, const Settings& settings,
                       const InitOptions& options, std::shared_ptr<LocalHub> hub) {
  options_ = options;
  options_.store = nullptr;
  options_.global_rank = bootstrap.roster->members[rank].global_rank;
  settings_ = settings;
  bootstrap_ = bootstrap;
  Result<Doorbell> doorbell = Doorbell::Create();
  if (!doorbell.ok()) return Future<>::Ready(doorbell.status());
  const Result<Tracer*> tracer =
      Tracer::Open(settings.trace_folder, fmt::format("rank {}", options_.global_rank));
  if (!tracer.ok()) return Future<>::Ready(tracer.status());
  auto executor =
      std::make_unique<Executor>(node(), SystemClock(), bootstrap.roster, rank, settings, *tracer);
  std::vector<int> everybody(bootstrap.roster->size());
  std::iota(everybody.begin(), everybody.end(), 0);
  world_ = &executor->AddGroup(0, options.name, everybody, options.timeout);
  const Topology& topology = world_->topology;
  const ProgressEngine::Options waiting = {.may_spin = bootstrap.cores_suffice,
                                           .may_hop = topology.hosts == 1 && topology.all_pairs(),
                                           .interrupted = options.interrupted};
  engine_ = std::make_shared<ProgressEngine>(std::move(executor), *std::move(doorbell), waiting);

  EnlistSibling(options_.global_rank, engine_);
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
  Status started = machinery_->loop->Start("plait-node");
  node_running_ = started.ok();
  if (started.ok()) started = engine_->StartProgressThread();
  return started.ok() ? connected : Future<>::Ready(started);
}

Future<> Member::Greet() const {
  const CallOptions defaults;
  return engine_->Start(*world_, {.kind = Collective::kBarrier, .options = &defaults});
}

// In this order, or it could end a shrinking that another thread has begun because of it.
void Member::Abort(std::string_view reason) {
  if (const std::lock_guard lock(mutex_); shrinking_) {
    shrink_abort_ = {Code::kCancelled,
                     fmt::format("it was aborted{}{}", reason.empty() ? "" : ": ", reason)};
  }
  engine_->Abort(*world_, reason);
}

Future<Survivors> Member::BeginShrinking(Addresses next) {
  std::unique_lock lock(mutex_);
  if (closing_ || std::exchange(shrinking_, true)) {
    return Future<Survivors>::Ready(
        Status(Code::kFailedPrecondition,
               closing_ ? "the group is closed" : "another thread is shrinking it"));
  }
  engine_->BeginShrinking(*world_);
  return node().AgreeOnSurvivors(std::move(next));
}

void Member::WithNode(const std::function<void(Node&)>& use) {
  const std::lock_guard lock(mutex_);
  if (!closing_) use(node());
}

Status Member::shrink_abort() {
  const std::lock_guard lock(mutex_);
  return shrink_abort_;
}

bool Member::Hurried() {
  if (options_.interrupted && options_.interrupted())
    hurried_.store(true, std::memory_order_relaxed);
  return hurried_.load(std::memory_order_relaxed);
}

void Member::AwaitEnd(bool orderly) {
  if (ended_.ready()) return;
  if (!orderly) hurried_.store(true, std::memory_order_relaxed);
  // The thread that closes may be this one, or be about to join it.
  if (ProgressEngine::InCallback()) {
    if (orderly && node_running_)
      engine_->AwaitSends(settings_.peer_timeout, [this] { return Hurried(); });
    return;
  }
  while (!ended_.WaitFor(std::chrono::milliseconds(50))) Hurried();
}

void Member::End(std::string_view reason, bool orderly, Member* heir, bool retire) {
  using std::chrono::milliseconds;
  if (inherited()) return;
  if (std::unique_lock lock(mutex_); std::exchange(closing_, true)) {
    lock.unlock();
    return AwaitEnd(orderly);
  }
  if (node_running_) {
    const auto hurried = [this] { return Hurried(); };
    if (orderly) engine_->AwaitSends(settings_.peer_timeout, hurried);
    // The goodbye goes before the links close, so that peers know why they did, and empty them.
    // A rank that is in a hurry, as after Ctrl-C, waits only briefly for one that is frozen.
    std::string farewell = engine_->Shutdown(reason);
    (retire ? node().Retire()
            : node().Leave(std::move(farewell), milliseconds(orderly ? 1000 : 250)))
        .WaitFor(Duration::max());
    if (!retire) machinery_->loop->Stop();
    constexpr Duration kLinger = milliseconds(5000);
    if (orderly) {
      engine_->Disconnect(std::max(kLinger, settings_.peer_timeout), hurried);
    } else {
      engine_->Disconnect(
          engine_->has_buffered_sends() && heir == nullptr ? kLinger : milliseconds(250),
          [] { return false; });
    }
  }
  if (retire) retired_.push_back(std::move(machinery_));
  if (heir != nullptr) heir->retired_.swap(retired_);
  retired_.clear();
  machinery_.reset();
  ending_.Set({});
}

}  // namespace plait
