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

Status ShowWorkers(std::vector<Asked> workers) {
  constexpr std::string_view kRow = "{:<22} {:<21} {:>7} {:>7} {:>8} {:>12} {:>6} {:>6}\n";
  std::vector<Status> failures;
  std::string rows;
  for (Asked& worker : workers) {
    const Result<WorkerStats> stats = worker.answer.get();
    if (stats.ok()) {
      rows += fmt::format(kRow, stats->task, worker.address, stats->pid, stats->contexts,
                          stats->live_tensors, stats->live_bytes, stats->live_steps,
                          stats->queue_depth);
    } else {
      failures.push_back(stats.status().WithContext(worker.name + " at " + worker.address));
    }
  }
  if (!rows.empty()) {
    fmt::print(kRow, "task", "address", "pid", "clients", "tensors", "bytes", "steps", "queue");
    fmt::print("{}", rows);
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
