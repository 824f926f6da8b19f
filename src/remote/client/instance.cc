#include "remote/client/instance.h"

#include "graph/placement.h"
#include "kernels/rules.h"

namespace plait {
namespace eager {

using graph::Kind;

namespace {

void ExpectValue(const Spec& spec, Instance::Component& component) {
  component.unknown_inflow |= !spec.shape;
  if (spec.shape)
    component.inflow += kernels::Product(*spec.shape, 0, spec.shape->size()) * SizeOf(spec.dtype);
}

// A worker knows the other members of a collective by their workers.
Attributes WithPeers(const Attributes& attributes, const ClusterView& cluster_view) {
  Attributes told;
  for (const auto& [name, value] : attributes.entries()) {
    if (name != "devices") told.Add(name, value);
  }
  Ints peers;
  Ints hosts;
  for (const std::int64_t device : std::get<Ints>(*attributes.Find("devices"))) {
    const int worker = cluster_view.directory->devices[device].worker;
    peers.push_back(static_cast<std::int64_t>(cluster_view.incarnations[worker]));
    hosts.push_back(cluster_view.hosts[worker]);
  }
  told.Add("peers", std::move(peers));
  told.Add("hosts", std::move(hosts));
  return told;
}

}  // namespace

Result<graph::Plan> PlanFor(const graph::Draft& function, const graph::Directory& directory,
                            std::span<const int> argument_devices, const DeviceName& scope,
                            bool fuse) {
  PLAIT_TRY(std::vector<int> placed, graph::Place(function, directory, argument_devices, scope));
  return graph::Cut(function, directory, std::move(placed), fuse);
}

Result<std::shared_ptr<Instance>> Instance::Make(std::shared_ptr<const graph::Draft> function,
                                                 const ClusterView& cluster_view,
                                                 std::span<const int> argument_devices,
                                                 const DeviceName& scope, bool fuse) {
  const auto& devices = cluster_view.directory->devices;
  PLAIT_TRY(graph::Plan plan,
            PlanFor(*function, *cluster_view.directory, argument_devices, scope, fuse));
  const auto instance = std::make_shared<Instance>();
  instance->epoch = cluster_view.epoch;
  instance->result_devices.resize(function->results.size());
  instance->function = std::move(function);
  std::map<int, Component> components;
  for (graph::Partition& partition : plan.partitions) {
    Component& component = components[devices[partition.device].worker];
    for (graph::Node& node : partition.graph.nodes) {
      component.bytes += 64 + (node.constant ? node.constant->bytes() : 0);
      if (node.kind == Kind::kSend || node.kind == Kind::kReceive) {
        node.peer = cluster_view.incarnations[devices[node.peer].worker];
      } else if (node.kind == Kind::kCollective) {
        node.attributes = WithPeers(node.attributes, cluster_view);
        ExpectValue(instance->function->SpecOf({node.origin}), component);
      } else if (node.kind == Kind::kArgument || node.kind == Kind::kResult) {
        if (node.kind == Kind::kResult) instance->result_devices[node.number] = partition.device;
        auto& numbers = node.kind == Kind::kResult ? component.results : component.arguments;
        numbers.push_back(std::exchange(node.number, static_cast<int>(numbers.size())));
      }
    }
    partition.device = devices[partition.device].index;
    component.code.partitions.push_back(std::move(partition));
  }
  for (const graph::Transfer& transfer : plan.transfers) {
    if (devices[transfer.from].worker == devices[transfer.to].worker) continue;
    Component& component = components[devices[transfer.to].worker];
    for (const graph::Edge edge : transfer.edges) {
      if (edge.output != graph::kControl) ExpectValue(instance->function->SpecOf(edge), component);
    }
  }
  for (auto& [worker, component] : components) {
    component.worker = worker;
    component.incarnation = cluster_view.incarnations[worker];
    instance->components.push_back(std::move(component));
  }
  return instance;
}

}  // namespace eager

Result<std::shared_ptr<eager::Instance>> Function::Impl::Instantiate(
    std::uint64_t context, const eager::ClusterView& cluster_view,
    std::vector<int> argument_devices, const DeviceName& scope, bool fuse) {
  Key key = {context, std::move(argument_devices), scope.ToString(), fuse};
  const auto stale = [&](const auto& entry) {
    return entry.second->spoilt.load(std::memory_order_relaxed) ||
           (std::get<0>(entry.first) == context && entry.second->epoch != cluster_view.epoch);
  };
  const MutexLock lock(mutex);
  const auto known = instances.find(key);
  if (known != instances.end() && !stale(*known)) return known->second;
  std::erase_if(instances, stale);
  PLAIT_TRY(auto instance,
            eager::Instance::Make(draft, cluster_view, std::get<1>(key), scope, fuse));
  return instances[std::move(key)] = std::move(instance);
}

const std::string& Function::name() const { return impl_->draft->name; }

std::vector<Spec> Function::arguments() const {
  std::vector<Spec> specs;
  for (const int node : impl_->draft->arguments) specs.push_back(impl_->draft->SpecOf({node}));
  return specs;
}

std::vector<Spec> Function::results() const { return impl_->draft->ResultSpecs(); }

}  // namespace plait
