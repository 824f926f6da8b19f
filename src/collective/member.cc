#include "collective/member.h"

#include <numeric>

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

Future<> Member::Start(const Meeting& meeting, int rank, const Settings& settings,
                       const InitOptions& options, std::shared_ptr<LocalHub> hub) {
  options_ = options;
  options_.store = nullptr;
  peer_timeout_ = settings.peer_timeout;
  Result<Doorbell> doorbell = Doorbell::Create();
  if (!doorbell.ok()) return Future<>::Ready(doorbell.status());
  auto executor = std::make_unique<Executor>(mesh(), SystemClock(), meeting.roster, rank,
                                             settings.peer_timeout);
  std::vector<int> everybody(meeting.roster->size());
  std::iota(everybody.begin(), everybody.end(), 0);
  world_ = &executor->AddGroup(0, options.name, everybody, options.timeout);
  const Topology& topology = world_->topology;
  const Driver::Options waiting = {.may_spin = meeting.cores_suffice,
                                   .may_hop = topology.hosts == 1 && topology.all_pairs(),
                                   .interrupted = options.interrupted};
  driver_ = std::make_shared<Driver>(std::move(executor), *std::move(doorbell), waiting);

  Future<> connected =
      mesh().Start({meeting.roster, rank, settings.peer_timeout, std::move(hub)},
                   [driver = driver_.get()](MeshEvent event) { driver->Post(std::move(event)); });
  Status started = machinery_->loop->Start("plait-mesh");
  mesh_running_ = started.ok();
  if (started.ok()) started = driver_->StartProgressThread();
  return started.ok() ? connected : Future<>::Ready(started);
}

void Member::Close(std::string_view reason) {
  if (inherited() || closing_.exchange(true, std::memory_order_relaxed)) return;
  if (mesh_running_) {
    if (reason.empty()) driver_->AwaitSends(peer_timeout_);
    // The goodbye goes before the links close, so that peers know why they did.
    mesh().Leave(driver_->Shutdown(reason)).WaitFor(Duration::max());
    machinery_->loop->Stop();
    driver_->Disconnect();
  }
  machinery_.reset();
}

}  // namespace plait
