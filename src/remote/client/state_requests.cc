#include "remote/client/state_requests.h"

#include <set>

namespace plait::eager {
namespace {

Handle SendRequest(const Cluster& cluster, const std::string& server, const Json& request,
                   const std::optional<plait::Operand>& value) {
  return cluster.Run(request.at("do") == "cut" ? "shared_cut" : "shared_state",
                     value ? plait::Operands{*value} : plait::Operands(),
                     {{"request", request.dump()}}, {server}, {});
}

}  // namespace

std::string ServerOf(const std::string& device) {
  return device.substr(0, device.rfind("/device:")) + "/device:CPU:0";
}

std::vector<std::string> Servers(const Cluster& cluster) {
  std::set<std::string> servers;
  for (const std::string& device : cluster.devices()) servers.insert(ServerOf(device));
  return {servers.begin(), servers.end()};
}

Requests ToAll(const std::vector<std::string>& servers, const Json& request) {
  Requests requests;
  for (const std::string& server : servers) requests[server] = request;
  return requests;
}

Result<Requests> Ask(const Cluster& cluster, const Requests& requests,
                     const std::optional<plait::Operand>& value) {
  if (Internals::DriverOf(cluster).inherited()) return Driver::Inherited();
  std::map<std::string, Future<Tensor>> fetches;
  for (const auto& [server, request] : requests)
    fetches.emplace(server, SendRequest(cluster, server, request, value).Fetch());
  Requests answers;
  for (const auto& [server, fetch] : fetches) {
    PLAIT_TRY(const Tensor text, AwaitResult(cluster, fetch));
    answers[server] = table::ParseJson({text.elements<char>().data(), text.bytes()});
  }
  return answers;
}

void Tell(const Cluster& cluster, const Requests& requests) {
  for (const auto& [server, request] : requests) SendRequest(cluster, server, request, {});
}

Status Pause(const Cluster& cluster, Duration time) {
  const Driver& driver = Internals::DriverOf(cluster);
  const Promise<> never;
  if (driver.options.interrupted && driver.options.interrupted())
    return {Code::kCancelled, "interrupted"};
  const Status slept = driver.Await(never.future(), time);
  return slept.code() == Code::kCancelled ? slept : Status();
}

std::int64_t Listed::identity() const {
  for (const auto& [index, shard] : shards) {
    if (shard.at("agreed") != 0) return shard["agreed"];
  }
  return 0;
}

Status Listed::CheckWhole(const std::string& name) const {
  for (std::size_t index = 0; const std::string device : spec.at("devices")) {
    const auto shard = shards.find(index++);
    if (shard != shards.end() && shard->second.at("agreed") == identity()) continue;
    return Status(
               Code::kPeerFailed,
               fmt::format("{} lacks its rows of the table \"{}\": restore a checkpoint, or drop "
                           "the table",
                           device, name))
        .WithTask(device.substr(0, device.rfind("/device:")));
  }
  return {};
}

std::map<std::string, Listed> Collate(const Requests& listings) {
  std::map<std::string, Listed> all;
  for (const auto& [server, entries] : listings) {
    for (const Json& entry : entries) {
      Listed& listed = all[entry.at("name")];
      if (listed.spec.is_null() || entry.at("agreed") != 0) listed.spec = entry.at("spec");
      listed.shards[entry.at("shard")] = entry;
    }
  }
  return all;
}

Result<std::vector<std::string>> MatchingCpus(const Cluster& cluster, const std::string& pattern) {
  PLAIT_TRY(const DeviceName wanted, DeviceName::Parse(pattern.empty() ? "/job:ps" : pattern));
  std::vector<std::string> cpus;
  std::vector<std::string> matching;
  for (const std::string& device : cluster.devices()) {
    const DeviceName name = *DeviceName::Parse(device);
    if (name.type != "CPU") continue;
    cpus.push_back(device);
    if (wanted.Matches(name)) matching.push_back(device);
  }
  if (!matching.empty()) return matching;
  if (pattern.empty() && !cpus.empty()) return cpus;
  return Invalid("no CPU matches \"{}\"{}", pattern,
                 SuggestNearest(pattern, std::vector<std::string_view>(cpus.begin(), cpus.end())));
}

std::string DescribeSpec(const Json& spec) {
  if (spec.at("kind") != "table") {
    return fmt::format("a variable of {} {}", spec.at("dtype").get<std::string>(),
                       Dims(spec.at("shape").get<Ints>()).ToString());
  }
  const Json& options = spec.at("options");
  std::string text = "a table";
  if (options.contains("width")) text += " of width " + options["width"].dump();
  if (options.contains("optimizer")) text += " with " + options["optimizer"].get<std::string>();
  return text;
}

Status CheckNoneLost(const Cluster& cluster, const std::map<std::string, Listed>& listed) {
  Driver& driver = Internals::DriverOf(cluster);
  const MutexLock lock(driver.mutex);
  for (const auto& [name, open] : driver.opened) {
    const auto found = listed.find(name);
    if (open.expired() || (found != listed.end() && found->second.identity() != 0)) continue;
    return {Code::kPeerFailed,
            fmt::format("\"{}\" is gone, as its workers have restarted or another "
                        "client has dropped it: restore it, or drop it here too",
                        name)};
  }
  return {};
}

}  // namespace plait::eager
