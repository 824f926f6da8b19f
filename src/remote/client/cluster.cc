#include "plait/cluster.h"

#include <fmt/format.h>

#include <algorithm>

#include "graph/collectives.h"
#include "remote/client/driver.h"

namespace plait {
namespace {

using eager::Driver;
using eager::IssueOptions;
using eager::RefPtr;
using eager::Refs;

IssueOptions IssueOptionsOf(std::string_view device, std::optional<Duration> timeout, Site site) {
  Result<DeviceName> name = DeviceName::Parse(device);
  if (!name.ok()) return {.site = site, .mistake = name.status()};
  if (timeout && *timeout <= Duration::zero()) {
    return {.site = site,
            .mistake = Invalid("the timeout must be above zero, not {:g} s", Seconds(*timeout))};
  }
  return {*std::move(name), timeout, site};
}

// In a forked child, where the client's lock may be held for good.
Refs Orphans(std::size_t count) {
  Refs refs(count);
  for (RefPtr& ref : refs) {
    ref = std::make_shared<eager::Ref>();
    ref->op = std::make_shared<eager::Op>();
  }
  return refs;
}

}  // namespace

const Spec& Handle::spec() const { return ref_->spec; }

std::string Handle::device() const {
  if (driver_->inherited()) return "";
  const Reactor::Turn turn(*driver_->reactor);
  const int device = ref_->op->outputs[ref_->output].device;
  return device < 0 ? "" : driver_->client->directory().devices[device].text;
}

bool Handle::ready() const {
  if (driver_->inherited()) return true;
  const Reactor::Turn turn(*driver_->reactor);
  return ref_->op->settled;
}

Future<> Handle::Ready() const {
  driver_->LookForLost();
  return driver_->Begin<void>(ref_->op, [&](const auto& result) {
    ref_->op->observed = true;
    eager::Tracker::Watch(
        ref_->op, [result, ref = ref_] { result->Set(result->driver->client->Check(*ref)); });
  });
}

Result<Dims> Handle::shape() const {
  const Future<> ready = Ready();
  PLAIT_RETURN_IF_ERROR(driver_->Await(ready));
  PLAIT_RETURN_IF_ERROR(ready.Wait());
  return ref_->op->outputs[ref_->output].shape;
}

Future<Tensor> Handle::Fetch() const {
  driver_->LookForLost();
  return driver_->Begin<Tensor>(ref_->op, [&](const auto& result) {
    driver_->client->Fetch(ref_, [result](Result<Value> value) {
      // One from a worker in this process is still that worker's own.
      if (value.ok() && value->charged()) value = Value::Copy(nullptr, **value);
      value.ok() ? result->Set(value->Share()) : result->Set(value.status());
    });
  });
}

void Handle::Cancel() const {
  if (driver_->inherited()) return;
  const Reactor::Turn turn(*driver_->reactor);
  driver_->client->Cancel(ref_->op);
}

Cluster::Cluster(const std::shared_ptr<Driver>& driver)
    : driver_(driver),
      closer_(nullptr, [driver](void* /*none*/) { driver->CloseFromAnywhere(); }) {}

void Cluster::Close() const { driver_->CloseFromAnywhere(); }

Handles Cluster::Wrap(Refs refs) const {
  Handles handles;
  handles.reserve(refs.size());
  for (RefPtr& ref : refs) handles.push_back({driver_, std::move(ref)});
  return handles;
}

template <typename Owned>
Status Cluster::Own(const Operands& operands, std::vector<Owned>& owned) const {
  const auto ours = [this](const Handle& handle) -> Result<RefPtr> {
    if (handle.driver_ == driver_) return handle.ref_;
    return Invalid("an input belongs to another cluster");
  };
  owned.reserve(operands.size());
  for (const Operand& operand : operands) {
    PLAIT_TRY(Owned one, kernels::Own<RefPtr>(operand, ours));
    owned.push_back(std::move(one));
  }
  return {};
}

std::vector<std::string> Cluster::devices() const {
  std::vector<std::string> names;
  if (driver_->inherited()) return names;
  std::vector<graph::Directory::Device> devices;
  {
    const Reactor::Turn turn(*driver_->reactor);
    devices = driver_->client->directory().devices;
  }
  std::ranges::sort(devices, {}, [](const auto& it) {
    return std::tie(it.name.job, it.name.task, it.name.type, it.name.index);
  });
  for (auto& device : devices) names.push_back(std::move(device.text));
  return names;
}

Handle Cluster::Upload(const Tensor& tensor, const OpOptions& options, Site site) const {
  return Put(tensor, false, options, site);
}

Handle Cluster::UploadInPlace(const Tensor& tensor, const OpOptions& options, Site site) const {
  return Put(tensor, true, options, site);
}

Handle Cluster::Put(const Tensor& tensor, bool in_place, const OpOptions& options,
                    Site site) const {
  if (driver_->inherited()) return Wrap(Orphans(1))[0];
  IssueOptions how = IssueOptionsOf(options.device, options.timeout, site);
  Result<Value> copy = in_place && tensor.accelerator() == nullptr ? Value::Adopt(nullptr, tensor)
                                                                   : Value::Copy(nullptr, tensor);
  if (how.mistake.ok()) how.mistake = copy.status();
  RefPtr ref;
  driver_->Issue(
      [&] { ref = driver_->client->Upload(copy.ok() ? *std::move(copy) : Value(), how); });
  return {driver_, std::move(ref)};
}

Handle Cluster::Run(std::string_view op, const Operands& inputs, const Attributes& attributes,
                    const OpOptions& options, Site site) const {
  return std::move(RunMany(op, inputs, attributes, options, site)[0]);
}

Handles Cluster::RunMany(std::string_view op, const Operands& inputs, const Attributes& attributes,
                         const OpOptions& options, Site site) const {
  if (driver_->inherited()) return Wrap(Orphans(1));
  IssueOptions how = IssueOptionsOf(options.device, options.timeout, site);
  eager::Operands owned;
  if (how.mistake.ok()) how.mistake = Own(inputs, owned);
  Refs refs;
  driver_->Issue([&] { refs = driver_->client->Run(op, std::move(owned), attributes, how); });
  return Wrap(std::move(refs));
}

Handle Cluster::Copy(const Handle& handle, const OpOptions& to, Site site) const {
  if (driver_->inherited() || handle.driver_ != driver_)
    return Run("identity", {handle}, {}, to, site);
  const IssueOptions how = IssueOptionsOf(to.device, to.timeout, site);
  RefPtr ref;
  driver_->Issue([&] { ref = driver_->client->Copy(handle.ref_, how); });
  return {driver_, std::move(ref)};
}

Handles Cluster::Collect(CollectiveOp collective, const Handles& members, ReduceOp op,
                         std::optional<Duration> timeout, Site site) const {
  return Collect({collective, op}, members, timeout, site);
}

Handles Cluster::Collect(const CollectiveCall& call, const Handles& members,
                         std::optional<Duration> timeout, Site site) const {
  constexpr std::size_t kMostKept = 256;
  if (driver_->inherited()) return Wrap(Orphans(members.size()));
  const std::string name(graph::NameOf(call.collective));
  std::vector<Spec> specs;
  std::string key = fmt::format("{} {} {} {} [{}]", name, Name(call.op), Name(call.algorithm),
                                call.subdivisions, fmt::join(call.subdivision_offsets, " "));
  for (const Handle& member : members) {
    key += specs.emplace_back(Spec{member.dtype(), member.spec().shape}).ToString();
  }
  const Result<Function> function = [&]() -> Result<Function> {
    const MutexLock lock(driver_->mutex);
    auto& kept = driver_->collectives;
    if (const auto known = kept.find(key); known != kept.end()) return known->second;
    PLAIT_TRY(graph::Draft draft, graph::DraftCollective(call, specs));
    if (kept.size() == kMostKept) kept.clear();
    return kept.emplace(key, std::make_shared<Function::Impl>(std::move(draft))).first->second;
  }();
  const Operands arguments(members.begin(), members.end());
  if (function.ok()) return Call(*function, arguments, {.timeout = timeout}, site).results();
  eager::Operands owned;
  const Status foreign = Own(arguments, owned);
  Refs refs;
  driver_->Issue([&] {
    refs = driver_->client->Refuse(name, specs, {.site = site},
                                   foreign.ok() ? function.status() : foreign, owned);
  });
  return Wrap(std::move(refs));
}

Called Cluster::Call(const Function& function, const Operands& arguments,
                     const FunctionOptions& options, Site site) const {
  const std::shared_ptr<const graph::Draft>& draft = function.impl()->draft;
  Called called;
  called.driver_ = driver_;
  if (driver_->inherited()) {
    called.results_ = Wrap(Orphans(draft->results.size()));
    return called;
  }
  eager::Client& client = *driver_->client;
  IssueOptions how = IssueOptionsOf(options.device, options.timeout, site);
  eager::Operands owned;
  if (how.mistake.ok()) how.mistake = Own(arguments, owned);
  for (std::size_t i = 0; i < owned.size() && i < draft->arguments.size(); ++i) {
    // The function depends on a shape that only the op's end will tell.
    const Handle* handle = std::get_if<Handle>(&arguments[i]);
    if (handle != nullptr && !handle->spec().shape && draft->SpecOf({draft->arguments[i]}).shape &&
        !Reactor::InDeferredTask()) {
      static_cast<void>(handle->shape());
    }
  }
  Result<std::vector<int>> devices = std::vector<int>();
  std::shared_ptr<const eager::ClusterView> cluster_view;
  driver_->Issue([&] {
    devices = client.Bind(*draft, owned, how);
    cluster_view = client.cluster_view();
  });
  const auto instance =
      devices.ok() ? function.impl()->Instantiate(client.context(), *cluster_view,
                                                  *std::move(devices), how.device, options.fuse)
                   : devices.status();
  std::pair<eager::OpPtr, Refs> call;
  driver_->Issue([&] { call = client.Call(draft, instance, owned, how, options.collect_stats); });
  called.op_ = std::move(call.first);
  called.results_ = Wrap(std::move(call.second));
  return called;
}

Future<CallStats> Called::Done() const {
  return driver_->Begin<CallStats>(op_, [&](const auto& result) {
    op_->observed = true;
    eager::Tracker::Watch(op_, [result] {
      const eager::Op& call = *result->op;
      call.error.ok() ? result->Set(result->driver->client->StatsOf(call))
                      : result->Set(call.error);
    });
  });
}

Result<std::string> Cluster::Explain(const Function& function, const Operands& arguments,
                                     const FunctionOptions& options, bool graphviz) const {
  if (driver_->inherited()) return Driver::Inherited();
  const graph::Draft& draft = *function.impl()->draft;
  IssueOptions how = IssueOptionsOf(options.device, {}, {});
  eager::Operands owned;
  PLAIT_RETURN_IF_ERROR(Own(arguments, owned));
  Result<std::vector<int>> devices = std::vector<int>();
  std::shared_ptr<const graph::Directory> directory;
  driver_->Issue([&] {
    devices = driver_->client->Bind(draft, owned, how);
    directory = driver_->client->cluster_view()->directory;
  });
  const Result<graph::Plan> plan =
      devices.ok() ? eager::PlanFor(draft, *directory, *devices, how.device, options.fuse)
                   : devices.status();
  if (!plan.ok()) return plan.status().WithContext(draft.Title());
  return (graphviz ? graph::Graphviz : graph::Explain)(draft, *plan, *directory);
}

void Cluster::Seed(std::uint64_t seed) const {
  if (!driver_->inherited()) driver_->Issue([&] { driver_->client->Seed(seed); });
}

Future<> Cluster::Sync() const {
  return driver_->Begin<void>(nullptr, [&](const auto& result) {
    driver_->client->tracker().WatchAll([result] { result->Set({}); });
  });
}

Status Cluster::TakeLostEffect() const {
  if (driver_->inherited()) return Driver::Inherited();
  const Reactor::Turn turn(*driver_->reactor);
  return driver_->client->tracker().TakeLostEffect();
}

Result<std::map<std::string, WorkerStats>> Cluster::Stats() const {
  using All = std::map<std::string, WorkerStats>;
  driver_->LookForLost();
  const Future<All> all = driver_->Begin<All>(nullptr, [&](const auto& result) {
    driver_->client->Stats([result](All stats) { result->Set(std::move(stats)); });
  });
  PLAIT_RETURN_IF_ERROR(driver_->Await(all));
  return all.Wait();
}

Status Cluster::AddWorker(const std::string& job, int task, const std::string& address) const {
  return driver_->Join({{job, task, address}});
}

}  // namespace plait
