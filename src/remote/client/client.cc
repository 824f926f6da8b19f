// The Client's workers: joining and losing them, and releasing what they hold.

#include "remote/client/client.h"

#include <algorithm>

namespace plait::eager {
namespace {

// How long a release may wait for an op to travel with.
constexpr Duration kReleaseDelay = std::chrono::milliseconds(2);

bool HasPartOn(const Op& op, const Queue& queue) {
  return std::ranges::count(op.parts, queue.number(), &Op::Part::worker) > 0;
}

Status NoRoom(std::string_view who, const Queue& peer, std::string_view why) {
  return {Code::kResourceExhausted,
          fmt::format("{} has no room for its link to {}: {}", who, peer.task(), why)};
}

}  // namespace

Client::Client(Scheduler& scheduler, Platform node, Dialer& dialer, const Terms& terms,
               std::function<void()> wake)
    : scheduler_(scheduler),
      queue_terms_{scheduler_,
                   dialer,
                   *this,
                   {.context = rendezvous::DrawId(node.random), .lease = terms.lease},
                   terms.settings.peer_timeout},
      registry_(kernels::Registry::Shared()),
      cluster_view_(std::make_shared<ClusterView>(ClusterView{directory_})),
      tracker_(scheduler_, queues_, directory_, terms.op_timeout),
      peer_pool_(scheduler, node, terms.settings, terms.host_id,
                 {nullptr,
                  [this](rendezvous::StepId id) {
                    return id.context == context() && id.step <= steps_.last()
                               ? steps_.Find(id.step)
                               : nullptr;
                  },
                  std::move(wake)},
                 [this](std::uint64_t peer, const Status& cause) { OnOwnLinkBroken(peer, cause); }),
      releases_(std::make_shared<DeferredReleases>([this] {
        scheduler_.Post([this, alive = std::weak_ptr(releases_)] {
          if (const auto open = alive.lock(); open && !open->closed()) {
            patrol_.Start(kReleaseDelay, [this] { Patrol(); });
          }
        });
      })),
      patrol_(scheduler_) {
  queue_terms_.opening.client = peer_pool_.endpoint().incarnation;
  tracker_.Trace(terms.tracer, context());
  Seed(rendezvous::DrawId(node.random));
}

void Client::Join(const std::string& task, const std::string& address, Done done) {
  if (!closed_.ok()) return done(closed_);
  auto known = std::ranges::find(queues_, task, &Queue::task);
  if (known == queues_.end()) {
    const int number = static_cast<int>(queues_.size());
    known = queues_.insert(known, std::make_unique<Queue>(queue_terms_, number, task));
  }
  (*known)->Move(address);
  (*known)->Connect(std::move(done));
}

Status Client::MayJoin(const std::string& task) const {
  const auto known = std::ranges::find(queues_, task, &Queue::task);
  if (known == queues_.end() || !(*known)->up()) return closed_;
  return Invalid("{} is in the cluster already", (*known)->Describe());
}

void Client::LookForLost(std::function<void()> done) {
  const std::shared_ptr<void> last(nullptr, [done = std::move(done)](void*) { done(); });
  bool any_lost = false;
  for (const auto& queue : queues_) {
    if (queue->up() || queue->generation() == 0 || !closed_.ok()) continue;
    any_lost = true;
    if (queue->worth_a_look()) queue->Connect([last](const Status& /*either*/) {});
  }
  any_lost_.store(any_lost, std::memory_order_relaxed);
}

Status Client::OnWelcome(Queue& queue) {
  const Welcome& welcome = queue.welcome();
  if (!welcome.ops.empty()) {
    const auto registry = std::make_shared<kernels::Registry>(*registry_);
    for (const OpSignature& signature : welcome.ops) {
      PLAIT_RETURN_IF_ERROR(kernels::CheckSignature(signature));
      registry->Add({{signature}});
    }
    registry_ = registry;
  }
  const auto directory = std::make_shared<graph::Directory>(*directory_);
  PLAIT_TRY(const DeviceName task, DeviceName::Parse(queue.task()));
  queue.devices =
      directory->Enter(task, queue.number(), welcome.devices, welcome.gpus, welcome.no_gpus);
  directory_ = directory;
  ClusterView cluster_view = {directory_, {}, cluster_view_->epoch + 1};
  std::map<std::string, int> hosts;
  for (const auto& each : queues_) {
    const rendezvous::Endpoint& endpoint = each->welcome().endpoint;
    cluster_view.incarnations.push_back(endpoint.incarnation);
    cluster_view.hosts.push_back(
        endpoint.unix_address.empty()
            ? each->number()
            : hosts.emplace(endpoint.host_id, each->number()).first->second);
  }
  cluster_view_ = std::make_shared<ClusterView>(std::move(cluster_view));
  return {};
}

// A worker is told of the others only when it is about to deal with one.
void Client::Announce(Queue& queue) {
  if (std::exchange(queue.announced_epoch, cluster_view_->epoch) == cluster_view_->epoch) return;
  View view = {queue.NextView()};
  for (const auto& member : queues_) {
    if (member->up()) view.members.push_back(member->welcome().endpoint);
  }
  queue.Push({.id = tracker_.NextId(), .body = std::move(view)});
}

Queue* Client::QueueOf(std::uint64_t incarnation) const {
  const auto queue = std::ranges::find(queues_, incarnation, &Queue::incarnation);
  return queue != queues_.end() && (*queue)->up() ? queue->get() : nullptr;
}

void Client::OnLost(Queue& queue) {
  any_lost_.store(true, std::memory_order_relaxed);
  peer_pool_.Forget(queue.incarnation());
  tracker_.FailIf([&](const Op& op) { return HasPartOn(op, queue); }, queue.loss());
}

void Client::OnBrokenLink(Queue& queue, const BrokenLink& link) {
  const Queue* peer = QueueOf(link.peer);
  if (peer == nullptr) return;
  const Status cause =
      link.exhausted
          ? NoRoom(queue.Describe(), *peer, link.cause).WithTask(queue.task())
          : Status(Code::kPeerFailed, fmt::format("{} was lost to {}, whose link to it broke: {}",
                                                  peer->Describe(), queue.task(), link.cause))
                .WithTask(peer->task());
  tracker_.FailIf([&](const Op& op) { return HasPartOn(op, queue) && HasPartOn(op, *peer); },
                  cause);
}

void Client::OnOwnLinkBroken(std::uint64_t peer, const Status& cause) {
  const Queue* queue = QueueOf(peer);
  if (queue == nullptr) return;
  const Status error =
      cause.code() == Code::kResourceExhausted
          ? NoRoom("this client", *queue, cause.message())
          : Status(Code::kPeerFailed,
                   fmt::format("the link to {} broke: {}", queue->Describe(), cause.message()))
                .WithTask(queue->task());
  tracker_.FailIf([&](const Op& op) { return op.uses_link && HasPartOn(op, *queue); }, error);
}

void Client::Sweep() {
  if (releases_->empty()) return;
  for (const auto& [worker, generation, handle] : releases_->Collect()) {
    Queue& queue = *queues_[worker];
    if (queue.up() && queue.generation() == generation) queue.Push({.body = Release{handle}});
  }
  swept_ = true;
}

// It goes on while references are being dropped, so that dropping one need not wake a thread.
void Client::Patrol() {
  if (!swept_) Sweep();  // Otherwise ops are being issued, and take the releases along.
  for (const auto& queue : queues_) queue->Flush();
  if (std::exchange(swept_, false) || !releases_->Rest()) {
    patrol_.Start(kReleaseDelay, [this] { Patrol(); });
  }
}

void Client::Stats(std::function<void(std::map<std::string, WorkerStats>)> done) {
  using All = std::map<std::string, WorkerStats>;
  const std::shared_ptr<All> all(new All, [done = std::move(done)](All* finished) {
    done(std::move(*std::unique_ptr<All>(finished)));
  });
  Sweep();
  for (const auto& queue : queues_) {
    if (queue->generation() == 0) continue;
    WorkerStats& stats = (*all)[queue->task()] = {Usable(*queue), queue->task(), queue->address(),
                                                  queue->welcome().host, queue->welcome().pid};
    if (!stats.status.ok()) continue;
    const OpPtr op = tracker_.Make("stats", {});
    tracker_.AddPart(op, *queue, {.body = Report()}, {});
    Tracker::Watch(op, [all, &stats, &op = *op] {
      stats.status = op.error;
      if (op.details.empty() || !op.details[0].second->stats) return;
      op.details[0].second->stats->address = stats.address;
      stats = *op.details[0].second->stats;
    });
    tracker_.Begin(op, kNever.time_since_epoch());
  }
}

void Client::Close() {
  if (!closed_.ok()) return;
  closed_ = {Code::kFailedPrecondition, "the cluster is closed"};
  releases_->Close();
  patrol_.Stop();
  for (const auto& queue : queues_) queue->Close(closed_);
  tracker_.FailIf([](const Op&) { return true; }, {Code::kCancelled, "the cluster was closed"});
  tracker_.Stop();
  for (const auto& queue : queues_) peer_pool_.Forget(queue->incarnation());
  peer_pool_.Close();
}

}  // namespace plait::eager
