#include "sim/cluster.h"

#include <numeric>

namespace plait::sim {
namespace {

std::vector<int> Everybody(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

Node::Node(World& world, const std::shared_ptr<const Roster>& roster, int rank)
    : roster_(roster),
      rank_(rank),
      host_(world, [this] { Wake(); }),
      mesh_({host_, host_, host_}),
      executor_(mesh_, host_, roster, rank, kPeerTimeout),
      group_(executor_.AddGroup(0, "world", Everybody(roster->size()), std::chrono::minutes(1))),
      step_(host_),
      alarm_(host_) {
  (void)mesh_.Listen(roster->members[rank].tcp_address);
}

Node::~Node() {
  host_.Kill();
  executor_.Shutdown("");
  while (executor_.in_flight() > 0) executor_.Poll();
  Deliver();
}

Future<> Node::Connect() {
  return mesh_.Start({roster_, rank_, kPeerTimeout, nullptr}, [this](MeshEvent event) {
    executor_.Handle(std::move(event));
    Wake();
  });
}

Future<> Node::Start(const Call& call) {
  auto detached = std::make_unique<Operation::Detached>();
  Future<> future = detached->promise.emplace().future();
  const Result<Operation*> submitted = executor_.Submit(group_, call, std::move(detached));
  Wake();
  return submitted.ok() ? future : Future<>::Ready(submitted.status());
}

void Node::Abort(std::string_view reason) {
  executor_.Abort(group_, reason);
  Wake();
}

void Node::Leave() {
  mesh_.Leave(executor_.Shutdown("")).OnReady([this](const Status& /*status*/) {
    host_.Post([this] { host_.Kill(); });
  });
  Wake();
}

void Node::Wake() {
  if (!std::exchange(awake_, true)) step_.Start(host_.world().Delay() / 10, [this] { Step(); });
}

void Node::Step() {
  awake_ = false;
  executor_.RunTimers(host_.Now());
  const bool moved = executor_.Poll();
  if (Deliver() || moved) return Wake();
  const TimePoint next = std::max(executor_.next_timer(), host_.Now());
  alarm_.Start(next - host_.Now(), [this] { Wake(); });
}

bool Node::Deliver() {
  bool any = false;
  while (Operation* operation = executor_.TakeFinished()) {
    const std::unique_ptr<Operation::Detached> detached = operation->TakeDetached();
    const Status outcome = std::move(operation->outcome);
    executor_.Recycle(operation);
    if (auto& promise = detached->promise) promise->Set(outcome);
    any = true;
  }
  return any;
}

Cluster::Cluster(std::uint64_t seed, int size) : world_(seed) {
  const auto roster = std::make_shared<Roster>();
  for (int rank = 0, task = 0, host = 0; rank < size; ++rank) {
    const std::uint64_t step = rank == 0 ? 0 : world_.Draw(2);
    task += step > 0 ? 1 : 0;
    host += step > 1 ? 1 : 0;
    roster->members.push_back({fmt::format("h{}", host), 100 + task, host, task, Transport::kTcp,
                               "", fmt::format("sim:{}", rank)});
  }
  for (int rank = 0; rank < size; ++rank) nodes_.emplace_back(world_, roster, rank);
}

bool Cluster::Join() {
  const auto joined = std::make_shared<int>(0);
  for (Node& node : nodes_) {
    node.Connect().OnReady([&node, joined](const Status& connected) {
      if (!connected.ok()) return;
      const CallOptions options;
      node.Start({.kind = Collective::kBarrier, .options = &options})
          .OnReady([joined](const Status& status) { *joined += status.ok() ? 1 : 0; });
    });
  }
  return world_.RunUntil([&] { return *joined == size(); }, std::chrono::seconds(10));
}

}  // namespace plait::sim
