#include "table/catalog.h"

#include "base/random.h"
#include "base/try.h"
#include "table/names.h"

namespace plait::table {
namespace {

Json EntryOf(const std::string& name, Json spec, std::size_t shard, const Identity& identity) {
  return {{"name", name},
          {"spec", std::move(spec)},
          {"shard", shard},
          {"own", identity.own},
          {"agreed", identity.agreed}};
}

}  // namespace

std::int64_t DrawIdentity() {
  std::int64_t identity = 0;
  SystemRandom().Bytes(sizeof identity).copy(reinterpret_cast<char*>(&identity), sizeof identity);
  return identity | 1;
}

Catalog::Catalog(std::shared_ptr<Ledger> ledger, std::vector<std::string> devices)
    : ledger_(std::move(ledger)), devices_(std::move(devices)), partitions_(devices_.size()) {}

Result<Partition*> Catalog::PartitionOn(std::string_view device) {
  const auto found = std::ranges::find(devices_, device);
  if (found != devices_.end()) return &partitions_[found - devices_.begin()];
  return Invalid("shared state lives on CPUs, and {} is none of this worker's", device);
}

Json Catalog::Claim(const std::string& name, const Json& spec) {
  const MutexLock lock(mutex_);
  return claims_.try_emplace(name, spec).first->second;
}

void Catalog::Unclaim(const std::string& name) {
  const MutexLock lock(mutex_);
  claims_.erase(name);
}

Json Catalog::List(std::string_view name) {
  Json entries = Json::array();
  for (Partition& partition : partitions_) {
    const MutexLock lock(partition.mutex);
    for (const auto& [own, shard] : partition.shards) {
      if (!name.empty() && own != name) continue;
      entries.push_back(EntryOf(own, shard->spec, shard->index, shard->identity));
      entries.back()["spec"]["options"] = shard->config.ToJson();
    }
  }
  const MutexLock lock(mutex_);
  for (const auto& [own, cell] : variables_) {
    if (name.empty() || own == name) entries.push_back(EntryOf(own, cell->spec, 0, cell->identity));
  }
  return entries;
}

Status Catalog::Create(const std::string& name, const Json& spec, std::size_t shard,
                       const Value& initial) {
  PLAIT_RETURN_IF_ERROR(CheckName("shared state", name));
  PLAIT_TRY(Partition * partition, PartitionOn(spec.at("devices").at(shard).get<std::string>()));
  if (spec.at("kind") == "table") {
    PLAIT_TRY(const Config config, Config::From(spec.at("options")));
    const MutexLock lock(partition->mutex);
    if (partition->shards.contains(name)) return {};
    const auto made = std::make_shared<Shard>(spec, config, shard, ledger_);
    made->identity.own = DrawIdentity();
    partition->shards[name] = made;
    return {};
  }
  if (FindVariable(name)) return {};
  if (!initial)
    return Invalid("the variable \"{}\" does not exist, and has no initial value", name);
  PLAIT_TRY(Value copy, Value::Copy(ledger_, *initial));
  const auto made = std::make_shared<NamedCell>(spec, std::move(copy));
  made->identity.own = DrawIdentity();
  const MutexLock lock(mutex_);
  variables_.emplace(name, made);
  return {};
}

void Catalog::Seal(const std::string& name, std::int64_t identity) {
  const auto seal = [&](auto& by_name) {
    const auto found = by_name.find(name);
    if (found != by_name.end() && found->second->identity.agreed == 0)
      found->second->identity.agreed = identity;
  };
  for (Partition& partition : partitions_) {
    const MutexLock lock(partition.mutex);
    seal(partition.shards);
  }
  const MutexLock lock(mutex_);
  seal(variables_);
}

void Catalog::Drop(const std::string& name) {
  for (Partition& partition : partitions_) partition.Replace(name, nullptr);
  const MutexLock lock(mutex_);
  claims_.erase(name);
  if (const auto dropped = variables_.extract(name))
    dropped.mapped()->variable.variable()->dropped.store(true, std::memory_order_relaxed);
}

Result<Value> Catalog::OpenVariable(const std::string& name, std::int64_t identity) {
  const MutexLock lock(mutex_);
  const auto found = variables_.find(name);
  if (found != variables_.end() && found->second->identity.Admits(identity))
    return found->second->variable;
  return Status(Code::kPeerFailed,
                fmt::format("the variable \"{}\" is gone: the worker has restarted, or it was "
                            "dropped. Restore a checkpoint, or make it anew",
                            name));
}

std::shared_ptr<const NamedCell> Catalog::FindVariable(const std::string& name) {
  const MutexLock lock(mutex_);
  const auto found = variables_.find(name);
  return found != variables_.end() ? found->second : nullptr;
}

void Catalog::RestoreVariable(const std::string& name, const Json& spec, Value value,
                              const Identity& identity) {
  const MutexLock lock(mutex_);
  std::shared_ptr<NamedCell>& named = variables_[name];
  if (named) {
    Cell& cell = *named->variable.variable();
    const MutexLock of_cell(cell.mutex);
    if (cell.current->dtype() == value->dtype() && cell.current->shape() == value->shape()) {
      cell.current = std::move(value);
      named->identity = {named->identity.own, identity.agreed, true};
      return;
    }
    cell.dropped.store(true, std::memory_order_relaxed);
  }
  named = std::make_shared<NamedCell>(spec, std::move(value));
  named->identity = identity;
}

std::vector<SharedStats> Catalog::Stats() {
  std::vector<SharedStats> all;
  for (std::size_t device = 0; device < devices_.size(); ++device) {
    Partition& partition = partitions_[device];
    const MutexLock lock(partition.mutex);
    for (const auto& [name, shard] : partition.shards) {
      all.push_back(
          {name, "table", devices_[device], shard->rows.size(),
           shard->rows.bytes() + shard->sightings.bytes(),
           shard->identity.agreed == 0 ? "it lacks its rows" : partition.DescribeRound(name)});
    }
  }
  const MutexLock lock(mutex_);
  for (const auto& [name, cell] : variables_) {
    const Value value = cell->variable.variable()->Read();
    all.push_back({name, "variable", cell->spec["devices"][0],
                   static_cast<std::uint64_t>(value->shape().empty() ? 1 : value->shape()[0]),
                   value->bytes()});
  }
  return all;
}

}  // namespace plait::table
