// A function as it is placed for one call site, and the cache of those.
#pragma once

#include "base/mutex.h"
#include "graph/partitioner.h"
#include "remote/client/op.h"

namespace plait::eager {

// What placing needs to know of a cluster. Immutable.
struct ClusterView {
  std::shared_ptr<const graph::Directory> directory;
  std::vector<std::uint64_t> incarnations;  // By worker.
  std::uint64_t epoch = 0;
  std::vector<int> hosts;  // By worker: equal for those that share memory.
};

struct Instance {
  // One worker's share. Its graphs number its own arguments and results from 0.
  struct Component {
    int worker = 0;
    std::uint64_t incarnation = 0;
    std::size_t bytes = 0;   // About what its code takes.
    std::size_t inflow = 0;  // The bytes that other workers send it in a call, as far as is known.
    bool unknown_inflow = false;
    std::vector<int> arguments;
    std::vector<int> results;
    Register code;   // Until it has been shipped,
    RefPtr shipped;  // and then what keeps it on the worker.
  };

  // Pure, and so for any thread. It takes long for a large function.
  static Result<std::shared_ptr<Instance>> Make(std::shared_ptr<const graph::Draft> function,
                                                const ClusterView& cluster_view,
                                                std::span<const int> argument_devices,
                                                const DeviceName& scope, bool fuse);

  std::shared_ptr<const graph::Draft> function;
  std::uint64_t epoch = 0;
  std::vector<Component> components;
  std::vector<int> result_devices;
  std::atomic<bool> spoilt{false};  // Shipping it has failed. Publishes nothing.
};

Result<graph::Plan> PlanFor(const graph::Draft& function, const graph::Directory& directory,
                            std::span<const int> argument_devices, const DeviceName& scope,
                            bool fuse);

}  // namespace plait::eager

namespace plait {

struct Function::Impl {
  // The client's context, the arguments' devices, the default device, and whether to fuse.
  using Key = std::tuple<std::uint64_t, std::vector<int>, std::string, bool>;

  explicit Impl(graph::Draft made) : draft(std::make_shared<graph::Draft>(std::move(made))) {}

  // Failures are not kept, and neither is what was made for an earlier membership.
  Result<std::shared_ptr<eager::Instance>> Instantiate(std::uint64_t context,
                                                       const eager::ClusterView& cluster_view,
                                                       std::vector<int> argument_devices,
                                                       const DeviceName& scope, bool fuse);

  const std::shared_ptr<const graph::Draft> draft;
  Mutex mutex;  // Held while an instance is made.
  std::map<Key, std::shared_ptr<eager::Instance>> instances PLAIT_GUARDED_BY(mutex);
};

}  // namespace plait
