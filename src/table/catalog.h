// A worker's tables and variables, by name.
//
// Each has a *spec* in JSON, which all its shards share: its "kind" and "devices"; for a table also
// its "options" and the "pattern" that chose the devices; for a variable its "dtype" and "shape".
#pragma once

#include <deque>

#include "plait/cluster.h"
#include "table/partition.h"

namespace plait::table {

struct NamedCell {
  NamedCell(Json own_spec, Value initial)
      : spec(std::move(own_spec)), variable(Value::Variable(std::move(initial))), pin(variable) {}

  const Json spec;
  const Value variable;
  const Value::Pin pin;
  Identity identity;
};

// Thread-safe.
class Catalog {
 public:
  Catalog(std::shared_ptr<Ledger> ledger, std::vector<std::string> devices);

  const std::shared_ptr<Ledger>& ledger() const { return ledger_; }
  std::deque<Partition>& partitions() { return partitions_; }
  Result<Partition*> PartitionOn(std::string_view device);

  // Of the clients that are making a name at once, all get the spec of the first.
  Json Claim(const std::string& name, const Json& spec);
  void Unclaim(const std::string& name);

  // An entry for each shard and variable, or for those with `name` if that is not empty.
  Json List(std::string_view name);
  // Makes it unless it exists. It serves nobody until Seal.
  Status Create(const std::string& name, const Json& spec, std::size_t shard, const Value& initial);
  void Seal(const std::string& name, std::int64_t identity);
  void Drop(const std::string& name);

  Result<Value> OpenVariable(const std::string& name, std::int64_t identity);
  std::shared_ptr<const NamedCell> FindVariable(const std::string& name);
  // Handles to a variable of that name, which must have the same type and shape, see the value.
  void RestoreVariable(const std::string& name, const Json& spec, Value value,
                       const Identity& identity);

  std::vector<SharedStats> Stats();

 private:
  const std::shared_ptr<Ledger> ledger_;
  const std::vector<std::string> devices_;
  std::deque<Partition> partitions_;  // By device.
  Mutex mutex_;
  std::map<std::string, std::shared_ptr<NamedCell>> variables_ PLAIT_GUARDED_BY(mutex_);
  std::map<std::string, Json> claims_ PLAIT_GUARDED_BY(mutex_);
};

// Never 0.
std::int64_t DrawIdentity();

}  // namespace plait::table
