#include "table/partition.h"

#include <absl/container/flat_hash_map.h>
#include <fmt/format.h>

#include "base/try.h"

namespace plait::table {
namespace {

Status InTable(const Status& status, const ShardName& name) {
  if (status.ok()) return status;
  return status.WithContext(fmt::format("the table \"{}\" has no room for new rows", name.table));
}

Status TrainerLeft(const std::string& trainer) {
  return {Code::kPeerFailed,
          fmt::format("the update is synchronous, and the trainer ({}) has left", trainer)};
}

// In double, so that the order in which the trainers came hardly ever shows.
class GradientSum {
 public:
  explicit GradientSum(std::size_t width) : width_(width) {}

  void Add(Ids ids, const float* gradients) {
    for (const std::int64_t id : ids) {
      const auto [place, first] = places_.try_emplace(id, sums_.size());
      if (first) {
        ids_.push_back(id);
        sums_.resize(sums_.size() + width_);
      }
      for (std::size_t i = 0; i < width_; ++i) sums_[place->second + i] += *gradients++;
    }
  }
  Ids ids() const { return ids_; }
  std::vector<float> Rounded() const { return {sums_.begin(), sums_.end()}; }

 private:
  const std::size_t width_;
  absl::flat_hash_map<std::int64_t, std::size_t> places_;
  std::vector<std::int64_t> ids_;
  std::vector<double> sums_;
};

}  // namespace

class Partition::Outcomes {
 public:
  Outcomes() = default;
  Outcomes(const Outcomes&) = delete;
  Outcomes& operator=(const Outcomes&) = delete;
  ~Outcomes() {
    for (const auto& [pending, status] : ended_) {
      if (pending->token) pending->scope.TryDeregister(*pending->token);
      pending->promise.Set(status);
    }
  }

  void Add(const PendingPtr& pending, const Status& status) {
    ended_.emplace_back(pending, status);
  }
  void Take(std::vector<PendingPtr>& all, const Status& status) {
    for (const PendingPtr& pending : std::exchange(all, {})) Add(pending, status);
  }

 private:
  std::vector<std::pair<PendingPtr, Status>> ended_;
};

Result<Shard*> Partition::Find(const ShardName& name) {
  const auto found = shards.find(name.table);
  if (found == shards.end() || !found->second->identity.Admits(name.identity)) {
    return Status(Code::kPeerFailed,
                  fmt::format("its rows of the table \"{}\" are gone: the worker has restarted, or "
                              "the table was dropped. Restore a checkpoint, or drop the table",
                              name.table));
  }
  Shard& shard = *found->second;
  if (std::cmp_equal(name.index, shard.index) && std::cmp_equal(name.shards, shard.shards) &&
      name.width == shard.config.width) {
    return &shard;
  }
  return Invalid(
      "the table \"{}\" was opened with width {} on {} devices, but has been restored with width "
      "{} "
      "on {}: open it again",
      name.table, name.width, name.shards, shard.config.width, shard.shards);
}

Status Partition::With(const ShardName& name, const std::function<void(Shard&)>& use) {
  const MutexLock lock(mutex);
  PLAIT_TRY(Shard * shard, Find(name));
  use(*shard);
  return {};
}

Status Partition::Lookup(const Request& request, bool read_only, float* values) {
  const MutexLock lock(mutex);
  for (const Request::Part& part : request.parts) {
    PLAIT_TRY(Shard * shard, Find(part.shard));
    PLAIT_RETURN_IF_ERROR(
        InTable(shard->Lookup(part.ids, part.counts, read_only, values + part.offset), part.shard));
  }
  return {};
}

Future<> Partition::Submit(Update update, const CancellationScope& scope) {
  const auto pending =
      std::make_shared<Pending>(Pending{std::move(update), scope, {}, Promise<>()});
  Future<> future = pending->promise.future();
  Outcomes outcomes;
  const MutexLock lock(mutex);
  pending->token = scope.Register([this, which = pending.get()] { Cancel(which); });
  pending->token ? Advance(pending, outcomes)
                 : outcomes.Add(pending, {Code::kCancelled, "it was cancelled", {}, true});
  return future;
}

void Partition::Cancel(const Pending* pending) {
  Outcomes outcomes;
  const MutexLock lock(mutex);
  const auto ends = [&](const PendingPtr& it) {
    if (it.get() != pending || !it->scope.cancelled()) return false;
    outcomes.Add(it, {Code::kCancelled, "it was cancelled", {}, true});
    return true;
  };
  held_.remove_if(ends);
  for (auto& [tables, round] : rounds_) std::erase_if(round.joined, ends);
}

void Partition::Advance(const PendingPtr& pending, Outcomes& outcomes) {
  const Update& update = pending->update;
  if (gate_) {
    const auto limit = gate_->find(update.origin.context);
    if (limit == gate_->end() || update.origin.item > limit->second)
      return held_.push_back(pending);
  }
  std::int64_t trainers = 0;
  for (const Request::Part& part : update.request.parts) {
    const Result<Shard*> shard = Find(part.shard);
    if (!shard.ok()) return outcomes.Add(pending, shard.status());
    trainers = std::max(trainers, (*shard)->config.trainers);
  }
  if (trainers == 1) return outcomes.Add(pending, Apply({&pending, 1}));
  if (const Status refused = JoinRound(pending, trainers, outcomes); !refused.ok())
    outcomes.Add(pending, refused);
}

Status Partition::JoinRound(const PendingPtr& pending, std::size_t trainers, Outcomes& outcomes) {
  const Update& update = pending->update;
  Tables tables;
  for (const Request::Part& part : update.request.parts) tables.push_back(part.shard.table);
  Round& round = rounds_[tables];
  for (const auto& [theirs, other] : rounds_) {
    if (other.joined.empty() || theirs == tables) continue;
    // Otherwise they may be two jobs, which do not wait for each other.
    const bool colleagues = other.members.contains(update.origin.context) ||
                            round.members.contains(other.joined[0]->update.origin.context);
    if (!colleagues && std::ranges::find_first_of(theirs, tables) == theirs.end()) continue;
    const Status mismatch(
        Code::kMismatch,
        fmt::format("synchronous trainers must update the same tables together, but ({}) updates "
                    "\"{}\" and ({}) updates \"{}\"",
                    other.joined[0]->update.trainer, fmt::join(theirs, "\", \""), update.trainer,
                    fmt::join(tables, "\", \"")));
    outcomes.Take(rounds_[theirs].joined, mismatch);
    return mismatch;
  }
  // Each of those that remain hears of it once, and may then wait for a successor.
  if (!round.left.empty() && round.members.erase(update.origin.context) > 0)
    return TrainerLeft(round.left);
  round.joined.push_back(pending);
  if (round.joined.size() < trainers) return {};
  round.members.clear();
  round.left.clear();
  for (const PendingPtr& it : round.joined)
    round.members[it->update.origin.context] = it->update.trainer;
  outcomes.Take(round.joined, Apply(round.joined));
  return {};
}

Status Partition::Apply(std::span<const PendingPtr> updates) {
  struct Resolved {
    Shard* shard;
    std::vector<Rows::Number> rows;
    const float* gradients;
    std::vector<float> sum;
  };
  const Update& first = updates[0]->update;
  std::vector<Resolved> resolved;
  try {
    for (std::size_t i = 0; i < first.request.parts.size(); ++i) {
      const Request::Part& part = first.request.parts[i];
      Resolved& own = resolved.emplace_back(Resolved{.gradients = first.gradients + part.offset});
      GradientSum sum(part.shard.width);
      for (const PendingPtr& pending : updates) {
        const Request::Part& theirs = pending->update.request.parts[i];
        PLAIT_TRY(own.shard, Find(theirs.shard));
        if (updates.size() > 1) sum.Add(theirs.ids, pending->update.gradients + theirs.offset);
      }
      if (updates.size() > 1) own.gradients = (own.sum = sum.Rounded()).data();
      auto rows = own.shard->Resolve(updates.size() > 1 ? sum.ids() : part.ids);
      PLAIT_RETURN_IF_ERROR(InTable(rows.status(), part.shard));
      own.rows = *std::move(rows);
    }
  } catch (const std::bad_alloc&) {
    return {Code::kResourceExhausted, "the update ran out of memory"};
  }
  for (const Resolved& own : resolved) own.shard->Update(own.rows, own.gradients);
  for (const PendingPtr& pending : updates) {
    const Update& update = pending->update;
    applied_[{update.origin.context, update.devices, update.stride}] =
        update.origin.item - update.stride * update.position;
  }
  return {};
}

void Partition::SetGate(std::optional<Marks> limits) {
  Outcomes outcomes;
  const MutexLock lock(mutex);
  gate_ = std::move(limits);
  for (const PendingPtr& pending : std::exchange(held_, {})) Advance(pending, outcomes);
}

void Partition::ReportApplied(std::map<std::string, Marks>& by_device) {
  const MutexLock lock(mutex);
  for (const auto& [key, first] : applied_) {
    const auto& [context, devices, stride] = key;
    for (std::uint64_t item = first; const std::string& device : Split(devices, '\n')) {
      std::uint64_t& latest = by_device[device][context];
      latest = std::max(latest, std::exchange(item, item + stride));
    }
  }
}

void Partition::ForgetClient(std::uint64_t context) {
  Outcomes outcomes;
  const MutexLock lock(mutex);
  std::erase_if(applied_, [&](const auto& it) { return std::get<0>(it.first) == context; });
  for (auto& [tables, round] : rounds_) {
    const auto member = round.members.extract(context);
    if (!member) continue;
    round.left = member.mapped();
    for (const PendingPtr& it : round.joined) round.members.erase(it->update.origin.context);
    outcomes.Take(round.joined, TrainerLeft(round.left));
  }
  std::erase_if(rounds_, [](const auto& it) {
    return it.second.members.empty() && it.second.joined.empty();
  });
}

std::shared_ptr<Shard> Partition::Replace(const std::string& table, std::shared_ptr<Shard> shard) {
  Outcomes outcomes;
  const MutexLock lock(mutex);
  for (auto round = rounds_.begin(); round != rounds_.end();) {
    if (std::ranges::count(round->first, table) == 0) {
      ++round;
      continue;
    }
    outcomes.Take(round->second.joined,
                  {Code::kCancelled, fmt::format("the table \"{}\" has been {} meanwhile", table,
                                                 shard ? "restored" : "dropped")});
    round = rounds_.erase(round);
  }
  shards[table].swap(shard);
  if (!shards[table]) shards.erase(table);
  return shard;
}

std::string Partition::DescribeRound(const std::string& table) const {
  std::vector<std::string_view> trainers;
  for (const auto& [tables, round] : rounds_) {
    if (std::ranges::count(tables, table) == 0) continue;
    for (const PendingPtr& it : round.joined) trainers.emplace_back(it->update.trainer);
  }
  if (trainers.empty()) return "";
  return fmt::format("{} of {} trainers wait: ({})", trainers.size(),
                     shards.find(table)->second->config.trainers, fmt::join(trainers, "), ("));
}

}  // namespace plait::table
