#include "sim/cluster.h"

namespace plait::sim {

Process::Process(World& world, int rank) : rank_(rank), main_(world) { AddNode(); }

Runtime& Process::AddNode() {
  Runtime& node =
      nodes_.emplace_back(main_.world(), fmt::format("sim:{}.{}", rank_, nodes_.size()));
  node.host().side = main_.side;
  return node;
}

void Process::Freeze() {
  main_.Freeze();
  for (Runtime& node : nodes_) node.host().Freeze();
}

void Process::Thaw() {
  for (Runtime& node : nodes_) {
    if (node.started()) node.host().Thaw();
  }
  main_.Thaw();
}

void Process::Kill() {
  killed_ = true;
  main_.Kill();
  for (Runtime& node : nodes_) node.host().Kill();
}

void Process::SetSide(int side) {
  main_.side = side;
  for (Runtime& node : nodes_) node.host().side = side;
}

Cluster::Cluster(std::uint64_t seed, int size) : world_(seed) {
  for (int rank = 0, task = 0, host = 0; rank < size; ++rank) {
    const std::uint64_t step = rank == 0 ? 0 : world_.Draw(2);
    task += step > 0 ? 1 : 0;
    host += step > 1 ? 1 : 0;
    Add(host, task);
  }
}

Cluster::Cluster(int size, int ranks_on_a_host, const Model& model) : world_(1) {
  world_.model = model;
  for (int rank = 0; rank < size; ++rank) Add(rank / ranks_on_a_host, rank);
}

void Cluster::Add(int host, int task) {
  const int rank = size();
  roster_->members.push_back({fmt::format("h{}", host), 100 + task, host, task, Transport::kTcp, "",
                              fmt::format("sim:{}.0", rank), rank});
  processes_.emplace_back(world_, rank).first().host().machine = host;
}

Cluster::~Cluster() {
  for (Process& process : processes_) process.Kill();
  world_.Clear();
}

bool Cluster::Join(Duration deadline) {
  const auto joined = std::make_shared<int>(0);
  for (int rank = 0; rank < size(); ++rank) {
    Runtime& own = node(rank);
    own.Connect(roster_, rank, deadline).OnReady([&own, joined](const Status& connected) {
      if (!connected.ok()) return;
      const CallOptions options;
      own.Start({.kind = Collective::kBarrier, .options = &options})
          .OnReady([joined](const Status& status) { *joined += status.ok() ? 1 : 0; });
    });
  }
  return world_.RunUntil([&] { return *joined == size(); }, std::chrono::seconds(10));
}

}  // namespace plait::sim
