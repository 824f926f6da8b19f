// The shards on one device, and the order in which updates reach them.
//
// An update may have to wait for two things. While a checkpoint looks for its cut, the *gate* lets
// through only the updates that other devices have applied. And an update of synchronous tables
// joins a *round*, which is applied when every trainer has joined.
#pragma once

#include <list>
#include <map>

#include "base/mutex.h"
#include "plait/cancellation.h"
#include "plait/future.h"
#include "table/request.h"
#include "table/shard.h"

namespace plait::table {

// By context: an id of its items.
using Marks = std::map<std::uint64_t, std::uint64_t>;

// Thread-safe.
class Partition {
 public:
  Status Lookup(const Request& request, bool read_only, float* values);
  Future<> Submit(Update update, const CancellationScope& scope);
  // Runs `use` under the lock, unless the shard is not the one that the client means.
  Status With(const ShardName& name, const std::function<void(Shard&)>& use);

  // Closes the gate to all but the items up to `limits`. Without them it opens.
  void SetGate(std::optional<Marks> limits);
  // Adds, for each device, the latest item there that belongs to an update which was applied here.
  void ReportApplied(std::map<std::string, Marks>& by_device);
  // Fails the rounds that were counting on that client.
  void ForgetClient(std::uint64_t context);

  // Puts `shard`, which may be null, in the place of the one that it returns.
  std::shared_ptr<Shard> Replace(const std::string& table, std::shared_ptr<Shard> shard);
  // Who has joined the round of that table, if one has begun.
  std::string DescribeRound(const std::string& table) const PLAIT_REQUIRES(mutex);

  Mutex mutex;
  std::map<std::string, std::shared_ptr<Shard>, std::less<>> shards PLAIT_GUARDED_BY(mutex);

 private:
  struct Pending {
    Update update;
    CancellationScope scope;
    std::optional<CancellationScope::Token> token;
    Promise<> promise;
  };
  using PendingPtr = std::shared_ptr<Pending>;
  // Promises are kept after the lock has been given back.
  class Outcomes;
  struct Round {
    std::vector<PendingPtr> joined;
    std::map<std::uint64_t, std::string> members;  // Of the last round, by context.
    std::string left;                              // One of those, if it has gone since.
  };
  using Tables = std::vector<std::string>;

  Result<Shard*> Find(const ShardName& name) PLAIT_REQUIRES(mutex);
  void Advance(const PendingPtr& pending, Outcomes& outcomes) PLAIT_REQUIRES(mutex);
  Status JoinRound(const PendingPtr& pending, std::size_t trainers, Outcomes& outcomes)
      PLAIT_REQUIRES(mutex);
  Status Apply(std::span<const PendingPtr> updates) PLAIT_REQUIRES(mutex);
  void Cancel(const Pending* pending);

  std::optional<Marks> gate_ PLAIT_GUARDED_BY(mutex);
  std::list<PendingPtr> held_ PLAIT_GUARDED_BY(mutex);
  std::map<Tables, Round> rounds_ PLAIT_GUARDED_BY(mutex);
  // By context, devices and stride: the first device's item of the latest update.
  std::map<std::tuple<std::uint64_t, std::string, std::uint64_t>, std::uint64_t> applied_
      PLAIT_GUARDED_BY(mutex);
};

}  // namespace plait::table
