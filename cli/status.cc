#include "status.h"

#include <fmt/core.h>

#include <filesystem>
#include <future>

#include "base/try.h"
#include "membership/status_service.h"
#include "plait/rpc.h"
#include "remote/protocol/address.h"

namespace plait::cli {
namespace {

struct Asked {
  std::string name;
  std::string address;
  std::future<Result<WorkerStats>> answer;
};

Asked Ask(std::string name, const std::string& address) {
  return {std::move(name), address, std::async(std::launch::async, AskWorker, address)};
}

// A line for each name, over all its shards.
void ShowShared(const std::vector<SharedStats>& shards) {
  constexpr std::string_view kRow = "{:<22} {:<8} {:>6} {:>12} {:>14}{}\n";
  std::map<std::string, std::pair<SharedStats, int>> by_name;
  for (const SharedStats& shard : shards) {
    auto& [sum, count] = by_name[shard.name];
    sum.kind = shard.kind;
    sum.rows += shard.rows;
    sum.bytes += shard.bytes;
    if (sum.note.empty() && !shard.note.empty())
      sum.note = fmt::format("  on {}, {}", shard.device, shard.note);
    ++count;
  }
  if (by_name.empty()) return;
  fmt::print("\n");
  fmt::print(kRow, "name", "kind", "shards", "rows", "bytes", "");
  for (const auto& [name, entry] : by_name) {
    const auto& [sum, count] = entry;
    fmt::print(kRow, name, sum.kind, count, sum.rows, sum.bytes, sum.note);
  }
}

Status ShowWorkers(std::vector<Asked> workers) {
  constexpr std::string_view kRow = "{:<22} {:<21} {:>7} {:>7} {:>8} {:>12} {:>6} {:>6}\n";
  std::vector<Status> failures;
  std::string rows;
  std::vector<SharedStats> shared;
  for (Asked& worker : workers) {
    const Result<WorkerStats> stats = worker.answer.get();
    if (stats.ok()) {
      rows += fmt::format(kRow, stats->task, worker.address, stats->pid, stats->contexts,
                          stats->live_tensors, stats->live_bytes, stats->live_steps,
                          stats->queue_depth);
      shared.insert(shared.end(), stats->shared.begin(), stats->shared.end());
    } else {
      failures.push_back(stats.status().WithContext(worker.name + " at " + worker.address));
    }
  }
  if (!rows.empty()) {
    fmt::print(kRow, "task", "address", "pid", "clients", "tensors", "bytes", "steps", "queue");
    fmt::print("{}", rows);
    ShowShared(shared);
    std::fflush(stdout);
  }
  return Combine(failures);
}

}  // namespace

Status ShowStatus(const std::string& target) {
  std::vector<Asked> workers;
  if (std::error_code ignored;
      target.ends_with(".json") || std::filesystem::exists(target, ignored)) {
    PLAIT_TRY(const ClusterSpec spec, ClusterSpec::Read(target));
    for (const auto& [job, tasks] : spec.jobs) {
      for (const auto& [task, address] : tasks) {
        workers.push_back(Ask(fmt::format("/job:{}/task:{}", job, task), address));
      }
    }
  } else if (!target.starts_with("unix:") && eager::Address::Parse(target).ok()) {
    workers.push_back(Ask("the worker", target));
  } else {
    PLAIT_TRY(const std::string table, AskForStatus(target));
    fmt::print("{}", table);
  }
  return ShowWorkers(std::move(workers));
}

}  // namespace plait::cli
