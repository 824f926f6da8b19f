// Opening and dropping tables and named variables.
//
// A client first *claims* the name on one worker, so that racing creators agree on a spec. It then
// looks on all workers for what exists, and makes the shards that are missing. Each new shard draws
// a number, and the hash of those, with which the client *seals* them, is the table's identity. A
// shard that is made after a restart draws another number, is never sealed, and serves nobody.

#include <fmt/format.h>

#include "remote/client/state_requests.h"
#include "remote/client/table_impl.h"
#include "table/config.h"
#include "table/names.h"

namespace plait {

struct NamedVariable::Impl {
  std::string name;
  Mutex mutex;
  table::Json spec PLAIT_GUARDED_BY(mutex);
  std::int64_t own PLAIT_GUARDED_BY(mutex) = 0;
  std::int64_t identity PLAIT_GUARDED_BY(mutex) = 0;
  // One for all who ask, since a worker keeps a client's uses in order by their handle.
  std::optional<Handle> handle PLAIT_GUARDED_BY(mutex);
};

namespace {

using eager::Ask;
using eager::Internals;
using eager::Json;
using eager::Listed;
using eager::Requests;
using eager::ToAll;

// `wanted` has only what the caller has asked for.
Status CheckAgreement(const Json& wanted, const Json& found) {
  const auto differs = [&](const char* key) {
    return wanted.contains(key) && wanted[key] != found.at(key);
  };
  if (differs("kind") || differs("dtype") || differs("shape")) {
    return Invalid("it is {}, but was asked for as {}", eager::DescribeSpec(found),
                   eager::DescribeSpec(wanted));
  }
  if (wanted["kind"] != "table") return {};
  for (const auto& [option, value] : wanted["options"].items()) {
    const Json held = found.at("options").value(option, Json());
    if (option != "lr" && held != value)
      return Invalid("it has {} {}, but was asked for with {}", option, held.dump(), value.dump());
  }
  if (!differs("devices")) return {};
  return Invalid("it is on {}, but was asked for on {}",
                 fmt::join(found["devices"].get<std::vector<std::string>>(), ", "),
                 fmt::join(wanted["devices"].get<std::vector<std::string>>(), ", "));
}

Result<Listed> CreateShards(const Cluster& cluster, const std::string& name, const Json& spec,
                            const std::optional<Operand>& initial) {
  Requests requests;
  for (std::size_t shard = 0; const std::string device : spec.at("devices")) {
    const Json first = {{"do", "create"}, {"name", name}, {"spec", spec}};
    requests.try_emplace(eager::ServerOf(device), first).first->second["shards"].push_back(shard++);
  }
  PLAIT_TRY(Requests listings, Ask(cluster, requests, initial));
  const Listed made = eager::Collate(listings)[name];
  Hash hash;
  for (const auto& [index, shard] : made.shards) hash.Add(shard.at("own").get<std::int64_t>());
  const auto identity = static_cast<std::int64_t>(hash.value() | 1);
  if (made.identity() != 0 && made.identity() != identity) return made;
  for (auto& [server, request] : requests)
    request = {{"do", "seal"}, {"name", name}, {"identity", identity}};
  PLAIT_TRY(listings, Ask(cluster, requests));
  return eager::Collate(listings)[name];
}

// `fresh` is the spec for a new one, or why there can be none.
Result<Listed> OpenName(const Cluster& cluster, const std::string& name, const Json& wanted,
                        Result<Json> fresh, const std::optional<Operand>& initial = {}) {
  if (Internals::DriverOf(cluster).inherited()) return eager::Driver::Inherited();
  const std::vector<std::string> servers = eager::Servers(cluster);
  std::shared_ptr<void> claim;
  if (fresh.ok()) {
    claim = {nullptr, [&](void* /*none*/) {
               eager::Tell(cluster, {{servers[0], {{"do", "unclaim"}, {"name", name}}}});
             }};
    PLAIT_TRY(const Requests first,
              Ask(cluster, {{servers[0], {{"do", "claim"}, {"name", name}, {"spec", *fresh}}}}));
    fresh = first.begin()->second;
  }
  PLAIT_TRY(const Requests listings,
            Ask(cluster, ToAll(servers, {{"do", "list"}, {"name", name}})));
  const Listed found = eager::Collate(listings)[name];
  if (found.shards.empty()) PLAIT_RETURN_IF_ERROR(fresh.status());
  const Json& spec = found.shards.empty() ? *fresh : found.spec;
  PLAIT_RETURN_IF_ERROR(CheckAgreement(wanted, spec));
  if (found.identity() != 0 && found.CheckWhole(name).ok()) return found;
  PLAIT_TRY(const Listed made, CreateShards(cluster, name, spec, initial));
  if (made.identity() == 0) return Invalid("it was dropped while it was being made");
  PLAIT_RETURN_IF_ERROR(CheckAgreement(wanted, made.spec));
  return made;
}

void NoteOpened(const Cluster& cluster, const std::string& name, std::weak_ptr<const void> object) {
  eager::Driver& driver = Internals::DriverOf(cluster);
  const MutexLock lock(driver.mutex);
  for (auto [it, end] = driver.opened.equal_range(name); it != end;)
    it = it->second.expired() ? driver.opened.erase(it) : std::next(it);
  driver.opened.emplace(name, std::move(object));
  driver.dropped.erase(name);
}

template <typename Open>
auto Opening(const char* kind, const std::string& name, Open open) -> decltype(open()) {
  PLAIT_RETURN_IF_ERROR(table::CheckName(fmt::format("a {}", kind), name));
  auto opened = table::ReadingJson("a worker's answer is malformed", open);
  if (opened.ok()) return opened;
  return opened.status().WithContext(fmt::format("cannot open the {} \"{}\"", kind, name));
}

Result<Spec> SpecOfInitial(const Operand& initial) {
  if (const auto* tensor = std::get_if<Tensor>(&initial)) {
    PLAIT_RETURN_IF_ERROR(tensor->status());
    return Spec{tensor->dtype(), tensor->shape()};
  }
  const auto* handle = std::get_if<Handle>(&initial);
  if (handle == nullptr) return Invalid("its initial value must be a tensor or a handle");
  PLAIT_TRY(const Dims shape, handle->shape());
  return Spec{handle->dtype(), shape};
}

Result<std::string> ChooseCpu(const Cluster& cluster, const std::string& device) {
  eager::Driver& driver = Internals::DriverOf(cluster);
  if (driver.inherited()) return eager::Driver::Inherited();
  PLAIT_TRY(const DeviceName wanted, DeviceName::Parse(device));
  const Reactor::Turn turn(*driver.reactor);
  const graph::Directory& directory = driver.client->directory();
  PLAIT_TRY(const int chosen, directory.Choose(wanted));
  if (directory.devices[chosen].name.type == "CPU") return directory.devices[chosen].text;
  return Invalid("a named variable lives on a CPU, and not on {}", directory.devices[chosen].text);
}

Result<std::array<double, 2>> InspectShards(const Table::Impl& table, std::optional<double> lr) {
  std::vector<Future<Tensor>> answers;
  for (std::size_t index = 0; index < table.devices.size(); ++index) {
    Attributes attributes = table::Encode(std::array{table.ShardAt(index)});
    if (lr) attributes.Add("lr", *lr);
    answers.push_back(
        table.cluster.Run("table_inspect", {}, attributes, {table.devices[index]}, {}).Fetch());
  }
  std::array<double, 2> rows_and_rate = {};
  for (const Future<Tensor>& answer : answers) {
    PLAIT_TRY(const Tensor facts, eager::AwaitResult(table.cluster, answer));
    if (facts.count() != 2) return eager::Violation("it described a shard in another form");
    rows_and_rate = {rows_and_rate[0] + facts.elements<double>()[0], facts.elements<double>()[1]};
  }
  return rows_and_rate;
}

}  // namespace

Result<Table> Table::Open(const Cluster& cluster, const std::string& name,
                          const TableOptions& options) {
  return Opening("table", name, [&]() -> Result<Table> {
    Json wanted = {{"kind", "table"}, {"options", table::ToJson(options)}};
    PLAIT_TRY(const auto devices, eager::MatchingCpus(cluster, options.devices));
    if (!options.devices.empty()) wanted["devices"] = devices;
    const Result<table::Config> config = table::Config::From(wanted["options"]);
    const Result<Json> fresh = !config.ok() ? Result<Json>(config.status())
                                            : Json{{"kind", "table"},
                                                   {"options", config->ToJson()},
                                                   {"devices", devices},
                                                   {"pattern", options.devices}};
    if (options.lr) PLAIT_RETURN_IF_ERROR(table::CheckRate(*options.lr));
    PLAIT_TRY(const Listed found, OpenName(cluster, name, wanted, fresh));
    PLAIT_TRY(const table::Config held, table::Config::From(found.spec.at("options")));
    const auto impl = std::make_shared<Impl>(
        Impl{cluster, name, held.ToOptions(), found.spec.at("devices"), found.identity()});
    impl->options.devices = found.spec.at("pattern");
    NoteOpened(cluster, name, impl);
    return Table(impl);
  });
}

const std::string& Table::name() const { return impl_->name; }
const TableOptions& Table::options() const { return impl_->options; }
const std::vector<std::string>& Table::devices() const { return impl_->devices; }

Result<std::uint64_t> Table::size() const {
  PLAIT_TRY(const auto facts, InspectShards(*impl_, {}));
  return static_cast<std::uint64_t>(facts[0]);
}

Result<double> Table::lr() const {
  PLAIT_TRY(const auto facts, InspectShards(*impl_, {}));
  return facts[1];
}

Status Table::set_lr(double lr) const {
  PLAIT_RETURN_IF_ERROR(table::CheckRate(lr));
  return InspectShards(*impl_, lr).status();
}

Result<NamedVariable> NamedVariable::Open(const Cluster& cluster, const std::string& name,
                                          const Operand& initial, const OpOptions& options) {
  return Opening("variable", name, [&]() -> Result<NamedVariable> {
    PLAIT_TRY(const Spec spec, SpecOfInitial(initial));
    const Json wanted = {{"kind", "variable"},
                         {"dtype", Name(spec.dtype)},
                         {"shape", Ints(spec.shape->begin(), spec.shape->end())}};
    Json fresh = wanted;
    PLAIT_TRY(fresh["devices"][0], ChooseCpu(cluster, options.device));
    PLAIT_TRY(const Listed found, OpenName(cluster, name, wanted, fresh, initial));

    eager::Driver& driver = Internals::DriverOf(cluster);
    MutexLock of_driver(driver.mutex);
    std::shared_ptr<Impl> impl = driver.variables[name].lock();
    if (!impl) (impl = std::make_shared<Impl>())->name = name;
    driver.variables[name] = impl;
    of_driver.unlock();
    NoteOpened(cluster, name, impl);
    const MutexLock lock(impl->mutex);
    const std::int64_t own = found.shards.at(0).at("own");
    if (std::exchange(impl->own, own) != own) impl->handle.reset();
    impl->spec = found.spec;
    impl->identity = found.identity();
    return NamedVariable(cluster, impl);
  });
}

Handle NamedVariable::handle() const {
  eager::Driver& driver = Internals::DriverOf(cluster_);
  if (driver.inherited()) return cluster_.Run("named_variable", {});
  const MutexLock lock(impl_->mutex);
  if (impl_->handle) {
    const Reactor::Turn turn(*driver.reactor);
    if (driver.client->Check(*Internals::RefOf(*impl_->handle)).ok()) return *impl_->handle;
  }
  const Json& spec = impl_->spec;
  const Attributes attributes = {{"name", impl_->name},
                                 {"identity", impl_->identity},
                                 {"dtype", spec["dtype"].get<std::string>()},
                                 {"shape", spec["shape"].get<Ints>()}};
  return impl_->handle.emplace(
      cluster_.Run("named_variable", {}, attributes, {spec["devices"][0]}, {}));
}

Status Cluster::Drop(const std::string& name) const {
  PLAIT_RETURN_IF_ERROR(table::CheckName("a table or a variable", name));
  const Status status = table::ReadingJson("a worker's answer is malformed", [&]() -> Status {
    PLAIT_RETURN_IF_ERROR(driver_->Await(Sync()));
    PLAIT_TRY(const Requests were,
              Ask(*this, ToAll(eager::Servers(*this), {{"do", "drop"}, {"name", name}})));
    MutexLock lock(driver_->mutex);
    const bool was_open = driver_->opened.erase(name) > 0;
    driver_->dropped.insert(name);
    const auto known = driver_->variables.find(name);
    const auto variable = known != driver_->variables.end() ? known->second.lock() : nullptr;
    lock.unlock();
    if (variable) {
      const MutexLock of_variable(variable->mutex);
      variable->handle.reset();
    }
    return was_open || !eager::Collate(were).empty() ? Status() : Invalid("nothing has that name");
  });
  return status.ok() ? status : status.WithContext(fmt::format("cannot drop \"{}\"", name));
}

Status Cluster::AwaitWorkers(Duration timeout) const {
  const TimePoint end = Later(SystemClock().Now(), timeout);
  while (true) {
    PLAIT_TRY(const auto all, Stats());
    const auto lost =
        std::ranges::find_if(all, [](const auto& it) { return !it.second.status.ok(); });
    if (lost == all.end()) return {};
    const Status& why = lost->second.status;
    if (why.code() != Code::kPeerFailed) return why;
    if (SystemClock().Now() >= end)
      return why.WithContext(fmt::format("it has not come back in {:g} s", Seconds(timeout)));
    PLAIT_RETURN_IF_ERROR(eager::Pause(*this, std::chrono::milliseconds(25)));
  }
}

}  // namespace plait
