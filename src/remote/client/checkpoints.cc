// The client leads a save or a restore, and the workers do the reading and writing.
//
// A save needs a *cut* in which each update is on all its devices or on none. The workers close
// their gates, and report for each device the latest item of each client that belongs to an update
// which they have applied. The gates then let just those through, until all have ended and the
// reports no longer change. There the workers take their snapshots, and open the gates again.

#include <set>

#include "base/random.h"
#include "remote/client/state_requests.h"
#include "table/manifest.h"
#include "table/names.h"

namespace plait {
namespace {

using eager::Json;
using eager::Listed;
using eager::Requests;
using ItemsByContext = std::map<std::uint64_t, std::uint64_t>;

// Has every worker to itself for as long as it lives.
class CheckpointJob {
 public:
  CheckpointJob(const Cluster& cluster, std::string name, const CheckpointOptions& options)
      : cluster_(cluster),
        name_(std::move(name)),
        options_(options),
        id_(Hash().AddAll(SystemRandom().Bytes(8)).value() | 1) {}
  CheckpointJob(const CheckpointJob&) = delete;
  CheckpointJob& operator=(const CheckpointJob&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): it only builds an object of its own.
  ~CheckpointJob() { eager::Tell(cluster_, ToAll(begun_, "end", {{"outcome", outcome_}})); }

  Status Save();
  Status Restore();

 private:
  Requests ToAll(const std::vector<std::string>& servers, const char* action,
                 Json request = Json::object()) const {
    request["do"] = action;
    request["id"] = id_;
    return eager::ToAll(servers, request);
  }
  Result<Requests> AskAll(const std::vector<std::string>& servers, const char* action,
                          Json request = Json::object()) const {
    return eager::Ask(cluster_, ToAll(servers, action, std::move(request)));
  }

  Result<std::map<std::string, Listed>> Begin();
  Status End();
  Status FindCut(const std::vector<std::string>& servers) const;
  Result<Requests> AwaitFiles(const std::vector<std::string>& servers) const;
  Result<Json> ReadManifest() const;
  Status CheckReplaceable(const std::vector<std::string>& names) const;
  Result<Json> SpecToRestore(const std::string& name, Json saved, const Listed* present) const;

  const Cluster& cluster_;
  const std::string name_;
  const CheckpointOptions& options_;
  const std::uint64_t id_;
  std::vector<std::string> begun_;
  std::vector<std::string> with_data_dir_;
  const char* outcome_ = "unsaved";
};

// All clients take the workers in one order, so two cannot each wait for the other.
Result<std::map<std::string, Listed>> CheckpointJob::Begin() {
  eager::Driver& driver = eager::Internals::DriverOf(cluster_);
  if (driver.inherited()) return eager::Driver::Inherited();
  PLAIT_RETURN_IF_ERROR(driver.Await(cluster_.Sync()));
  const TimePoint end = Later(SystemClock().Now(), driver.options.op_timeout);
  for (const std::string& server : eager::Servers(cluster_)) {
    begun_.push_back(server);
    while (true) {
      PLAIT_TRY(Requests answers, AskAll({server}, "begin", {{"name", name_}}));
      if (answers[server].at("busy") == false) {
        if (answers[server].at("data_dir") == true) with_data_dir_.push_back(server);
        break;
      }
      if (SystemClock().Now() >= end) {
        return Status(
            Code::kDeadlineExceeded,
            fmt::format("another save or restore has kept {} until the deadline", server));
      }
      PLAIT_RETURN_IF_ERROR(eager::Pause(cluster_, std::chrono::milliseconds(10)));
    }
  }
  PLAIT_TRY(const Requests listings,
            eager::Ask(cluster_, eager::ToAll(begun_, {{"do", "list"}, {"name", ""}})));
  return eager::Collate(listings);
}

Status CheckpointJob::End() {
  return AskAll(std::exchange(begun_, {}), "end", {{"outcome", outcome_}}).status();
}

Status CheckpointJob::FindCut(const std::vector<std::string>& servers) const {
  const Duration patience = *eager::Internals::DriverOf(cluster_).options.connect_timeout;
  const TimePoint end = Later(SystemClock().Now(), patience);
  std::map<std::string, ItemsByContext> targets;  // By device.
  ItemsByContext limits;
  for (bool closed = true;;) {
    Requests requests = ToAll(servers, "cut", {{"limits", closed ? ItemsByContext() : limits}});
    for (auto& [server, request] : requests) {
      ItemsByContext own;
      for (const auto& [device, items] : targets) {
        if (eager::ServerOf(device) != server) continue;
        for (const auto& [context, item] : items) own[context] = std::max(own[context], item);
      }
      request["targets"] = own;
    }
    PLAIT_TRY(const Requests reports, eager::Ask(cluster_, requests));
    bool changed = false;
    std::string slow;
    for (const auto& [server, report] : reports) {
      if (!report.at("behind").empty()) slow = server;
      for (const auto& [device, items] : report.at("applied").items()) {
        for (const auto& [context, item] : items.get<ItemsByContext>()) {
          changed |= item > targets[device][context];
          targets[device][context] = std::max(targets[device][context], item);
          limits[context] = std::max(limits[context], item);
        }
      }
    }
    const bool settled = slow.empty() && !changed;
    if (settled && closed) return {};
    closed = slow.empty();
    if (slow.empty()) continue;
    if (SystemClock().Now() >= end) {
      return {Code::kDeadlineExceeded,
              fmt::format("a trainer's update has reached other devices, but not {} in {:g} s",
                          slow, Seconds(patience))};
    }
    PLAIT_RETURN_IF_ERROR(eager::Pause(cluster_, std::chrono::microseconds(200)));
  }
}

Result<Requests> CheckpointJob::AwaitFiles(const std::vector<std::string>& servers) const {
  const TimePoint began = SystemClock().Now();
  while (true) {
    PLAIT_TRY(const Requests news, AskAll(servers, "poll"));
    std::uint64_t done = 0;
    std::uint64_t total = 0;
    Requests results;
    for (const auto& [server, own] : news) {
      done += own.at("done").get<std::uint64_t>();
      total += own.at("total").get<std::uint64_t>();
      if (own.contains("result")) results[server] = own["result"];
    }
    if (options_.progress) options_.progress(done, total);
    if (results.size() == servers.size()) return results;
    const Duration pause =
        std::clamp<Duration>((SystemClock().Now() - began) / 32, std::chrono::milliseconds(1),
                             std::chrono::milliseconds(100));
    PLAIT_RETURN_IF_ERROR(eager::Pause(cluster_, pause));
  }
}

Json ManifestOf(const Requests& written) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  Json manifest = {{"time", std::chrono::duration_cast<Duration>(now).count()},
                   {"tables", Json::object()},
                   {"variables", Json::object()}};
  for (const auto& [server, entries] : written) {
    for (const Json& entry : entries) {
      const Json& spec = entry.at("spec");
      const std::string name = entry.at("name");
      if (spec.at("kind") == "table") {
        Json& table = manifest["tables"][name];
        table["options"] = spec.at("options");
        table["devices"] = spec.at("pattern");
        table["shards"][entry.at("shard").get<std::size_t>()] = {{"step", entry.at("step")},
                                                                 {"files", entry.at("files")}};
      } else {
        manifest["variables"][name] = {{"dtype", spec.at("dtype")},
                                       {"shape", spec.at("shape")},
                                       {"device", spec.at("devices").at(0)},
                                       {"file", entry.at("files").at(0)}};
      }
    }
  }
  return manifest;
}

// After a restart, the checkpoint that a save would replace may have the only copy of a name.
Status CheckpointJob::CheckReplaceable(const std::vector<std::string>& names) const {
  if (with_data_dir_.empty()) return {};  // The workers will say so.
  const Result<Json> old = ReadManifest();
  // Nobody could restore a damaged one. One of a later release may be whole.
  if (old.ok() ? old->is_null() : old.status().message().find(" is damaged") != std::string::npos)
    return {};
  if (!old.ok()) return old.status();
  eager::Driver& driver = eager::Internals::DriverOf(cluster_);
  const MutexLock lock(driver.mutex);
  for (const char* kind : {"tables", "variables"}) {
    for (const auto& [name, saved] : old->at(kind).items()) {
      if (std::ranges::binary_search(names, name) || driver.dropped.contains(name)) continue;
      return Invalid(
          "it has \"{}\", which the workers lack: restore it first, or save under another name",
          name);
    }
  }
  return {};
}

Status CheckpointJob::Save() {
  PLAIT_TRY(const auto listed, Begin());
  PLAIT_RETURN_IF_ERROR(eager::CheckNoneLost(cluster_, listed));
  std::vector<std::string> names;
  std::set<std::string> holders;
  std::size_t shards = 0;
  for (const auto& [name, one] : listed) {
    if (one.identity() == 0) continue;  // It is only being made.
    PLAIT_RETURN_IF_ERROR(one.CheckWhole(name));
    names.push_back(name);
    shards += one.shards.size();
    for (const std::string device : one.spec.at("devices")) holders.insert(eager::ServerOf(device));
  }
  if (names.empty()) return Invalid("there is no table and no named variable");
  PLAIT_RETURN_IF_ERROR(CheckReplaceable(names));
  const std::vector<std::string> servers(holders.begin(), holders.end());
  Requests requests =
      ToAll(servers, "prepare", {{"names", names}, {"incremental", options_.incremental}});
  for (int number = 0; auto& [server, request] : requests) request["worker"] = number++;
  PLAIT_RETURN_IF_ERROR(eager::Ask(cluster_, requests).status());
  PLAIT_RETURN_IF_ERROR(FindCut(servers));
  PLAIT_RETURN_IF_ERROR(AskAll(servers, "write").status());
  PLAIT_TRY(const Requests written, AwaitFiles(servers));
  for (const auto& [server, entries] : written) shards -= entries.size();
  if (shards != 0) return Invalid("a table or a variable was dropped meanwhile");

  outcome_ = "unknown";
  const std::string manifest = table::EncodeManifest(ManifestOf(written));
  PLAIT_RETURN_IF_ERROR(AskAll(servers, "commit", {{"manifest", manifest}}).status());
  outcome_ = "saved";
  // A worker that is lost now has only left some old files behind.
  const Status ended = End();
  return ended.code() == Code::kPeerFailed ? Status() : ended;
}

// Where workers have folders of their own, a save that was cut short may have reached only some.
// Null if there is none.
Result<Json> CheckpointJob::ReadManifest() const {
  if (with_data_dir_.empty()) return Invalid("no worker was started with --data-dir");
  PLAIT_TRY(const Requests manifests, AskAll(with_data_dir_, "manifest"));
  Json latest;
  for (const auto& [server, own] : manifests) {
    if (!own.is_null() && (latest.is_null() || own.at("time") > latest["time"])) latest = own;
  }
  return latest;
}

Result<Json> CheckpointJob::SpecToRestore(const std::string& name, Json saved,
                                          const Listed* present) const {
  const bool is_table = saved.contains("options");
  Json spec = {{"kind", is_table ? "table" : "variable"}};
  for (const char* key : {"options", "dtype", "shape"}) {
    if (saved.contains(key)) spec[key] = saved[key];
  }
  if (present != nullptr) {
    if (eager::DescribeSpec(spec) != eager::DescribeSpec(present->spec)) {
      return Invalid("\"{}\" is {}, but was saved as {}", name, eager::DescribeSpec(present->spec),
                     eager::DescribeSpec(spec));
    }
    spec = present->spec;
    for (const char* key : {"lr", "seed", "init_scale"}) {
      if (is_table) spec["options"][key] = saved["options"].at(key);
    }
    return spec;
  }
  if (is_table) {
    spec["pattern"] = saved.at("devices");
    const auto devices = eager::MatchingCpus(cluster_, saved["devices"]);
    if (!devices.ok()) {
      return devices.status().WithContext(
          fmt::format("open the table \"{}\" first, to say where it goes now", name));
    }
    spec["devices"] = *devices;
    return spec;
  }
  // Its own device, or else one of its job, or else of the servers.
  PLAIT_TRY(const DeviceName was, DeviceName::Parse(saved.at("device").get<std::string>()));
  for (const std::string& pattern :
       {was.ToString(), DeviceName{was.job}.ToString(), std::string()}) {
    const auto devices = eager::MatchingCpus(cluster_, pattern);
    if (!devices.ok() || spec.contains("devices")) continue;
    spec["devices"][0] = (*devices)[std::max(was.task, 0) % devices->size()];
  }
  return spec;
}

Status CheckpointJob::Restore() {
  PLAIT_TRY(const auto listed, Begin());
  PLAIT_TRY(const Json manifest, ReadManifest());
  if (manifest.is_null()) return Invalid("no worker's data folder has a checkpoint of that name");
  std::map<std::string, Json> entries;  // By server.
  for (const char* kind : {"tables", "variables"}) {
    for (const auto& [name, saved] : manifest.at(kind).items()) {
      const auto present = listed.find(name);
      PLAIT_TRY(const Json spec,
                SpecToRestore(name, saved, present != listed.end() ? &present->second : nullptr));
      for (std::size_t shard = 0; const std::string device : spec.at("devices")) {
        entries[eager::ServerOf(device)].push_back(
            {{"name", name}, {"spec", spec}, {"shard", shard++}, {"saved", saved}});
      }
    }
  }
  std::vector<std::string> servers;
  Requests requests;
  for (auto& [server, own] : entries) {
    servers.push_back(server);
    requests.merge(ToAll({server}, "load", {{"entries", std::move(own)}}));
  }
  PLAIT_RETURN_IF_ERROR(eager::Ask(cluster_, requests).status());
  PLAIT_RETURN_IF_ERROR(AwaitFiles(servers).status());
  PLAIT_RETURN_IF_ERROR(AskAll(servers, "swap").status());
  // The updates that were lost before this have no bearing any more.
  static_cast<void>(cluster_.TakeLostEffect());
  return End();
}

Status RunCheckpointJob(const Cluster& cluster, const std::string& name,
                        const CheckpointOptions& options, const char* verb,
                        Status (CheckpointJob::*work)()) {
  PLAIT_RETURN_IF_ERROR(table::CheckFileName("a checkpoint", name));
  CheckpointJob job(cluster, name, options);
  Status status =
      table::ReadingJson("a worker's answer is malformed", [&] { return (job.*work)(); });
  if (status.ok()) return status;
  return status.WithContext(fmt::format("cannot {} the checkpoint \"{}\"", verb, name));
}

}  // namespace

Status Cluster::Save(const std::string& name, const CheckpointOptions& options) const {
  return RunCheckpointJob(*this, name, options, "save", &CheckpointJob::Save);
}

Status Cluster::Restore(const std::string& name, const CheckpointOptions& options) const {
  return RunCheckpointJob(*this, name, options, "restore", &CheckpointJob::Restore);
}

}  // namespace plait
