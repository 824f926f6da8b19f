#include "node/settings.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <climits>

#include "base/team.h"
#include "base/try.h"
#include "node/environment.h"
#include "transport/ucx/link.h"

namespace plait {
namespace {

Status ReadSeconds(const char* name, Duration& time) {
  if (Variable(name).empty()) return {};
  const std::optional<double> seconds = ParseSeconds(Variable(name));
  if (!seconds || *seconds < 0.1 || *seconds > 1e9) {
    return BadVariable(name, "a number of seconds from 0.1 to 1e9, or a time like 30s or 2min");
  }
  time = std::chrono::duration_cast<Duration>(std::chrono::duration<double>(*seconds));
  return {};
}

Status ReadPorts(std::string_view text, Settings& settings) {
  const std::size_t dash = text.find('-');
  const auto first = ParseNumber(text.substr(0, dash), 1, kLastPort);
  const auto last = dash == std::string_view::npos
                        ? first
                        : ParseNumber(text.substr(dash + 1), first.value_or(1), kLastPort);
  if (!first || !last) return BadVariable("PLAIT_PORTS", "a port or a range like 50000-50100");
  settings.first_port = *first;
  settings.last_port = *last;
  return {};
}

Status ReadTls(Settings& settings) {
  constexpr std::array kNames = {"PLAIT_TLS_CA", "PLAIT_TLS_CERT", "PLAIT_TLS_KEY"};
  if (std::ranges::none_of(kNames, IsSet)) return {};
  for (const char* name : kNames) {
    if (!IsSet(name))
      return BadVariable(name, "a PEM file, since TLS needs a CA, a certificate and a key");
  }
  if (settings.transport == Transport::kUcx) {
    return Invalid("PLAIT_TLS_CA is set, but links over UCX cannot be encrypted: choose one");
  }
  const auto file = [&](int which) { return std::string(Variable(kNames.at(which))); };
  PLAIT_TRY(settings.tls, Tls::Load({file(0), file(1), file(2)}));
  return {};
}

}  // namespace

Result<std::vector<std::string>> ParseJoinAddresses(std::string_view what, std::string_view list) {
  constexpr std::size_t kLongestUnixAddress = 100;
  std::vector<std::string> addresses;
  std::string commas(list);
  std::ranges::replace_if(
      commas, [](unsigned char it) { return it == ';' || std::isspace(it) != 0; }, ',');
  for (const std::string& word : Split(commas, ',')) {
    std::string_view address = Trim(word);
    if (address.empty()) continue;
    if (address.starts_with("unix:") && address.size() <= kLongestUnixAddress) {
      addresses.emplace_back(address);
      continue;
    }
    if (address.starts_with("tcp:")) address.remove_prefix(address.starts_with("tcp://") ? 6 : 4);
    const std::size_t colon = address.rfind(':');
    const auto port = colon == std::string_view::npos || colon == 0
                          ? std::nullopt
                          : ParseNumber(address.substr(colon + 1), 1, kLastPort);
    if (!port)
      return Invalid("{} has \"{}\", which is neither HOST:PORT nor unix:NAME", what, Trim(word));
    addresses.push_back(fmt::format("tcp:{}:{}", address.substr(0, colon), *port));
  }
  if (addresses.empty() || addresses.size() > kMostJoinAddresses)
    return Invalid("{} has {} addresses, but must have from 1 to {}", what, addresses.size(),
                   kMostJoinAddresses);
  return addresses;
}

Result<Settings> Settings::FromEnvironment(std::string_view transport) {
  Settings settings;
  if (!transport.empty() || IsSet("PLAIT_TRANSPORT")) {
    constexpr std::array<std::string_view, 4> kNames = {"auto", "shm", "tcp", "ucx"};
    PLAIT_TRY(settings.transport,
              transport.empty()
                  ? Choose<Transport>("PLAIT_TRANSPORT", Variable("PLAIT_TRANSPORT"), kNames)
                  : Choose<Transport>("the transport", transport, kNames));
  }
  PLAIT_RETURN_IF_ERROR(ReadTls(settings));
  if (settings.transport == Transport::kUcx) PLAIT_RETURN_IF_ERROR(CheckUcx());
  if (const std::string_view name = Variable("PLAIT_LOG"); !name.empty()) {
    constexpr std::array<std::string_view, 5> kNames = {"debug", "info", "warning", "error", "off"};
    const Result<LogLevel> level = Choose<LogLevel>("PLAIT_LOG", name, kNames);
    if (!level.ok()) return level.status();
    settings.log_level = *level;
  }
  PLAIT_RETURN_IF_ERROR(ReadSeconds("PLAIT_PEER_TIMEOUT", settings.peer_timeout));
  PLAIT_RETURN_IF_ERROR(ReadSeconds("PLAIT_STALL_WARNING", settings.stall_warning));
  if (const std::string_view text = Variable("PLAIT_PORTS"); !text.empty()) {
    PLAIT_RETURN_IF_ERROR(ReadPorts(text, settings));
  }
  if (const char* name = IsSet("PLAIT_IFNAME") ? "PLAIT_IFNAME" : "GLOO_SOCKET_IFNAME";
      IsSet(name)) {
    PLAIT_TRY(settings.interfaces, SelectInterfaces(name, Variable(name), Interfaces()));
  }
  if (IsSet("PLAIT_THREADS")) {
    PLAIT_TRY(settings.threads, WholeVariable("PLAIT_THREADS", 1, Team::kMostThreads));
  }
  if (IsSet(kJoinVariable)) {
    PLAIT_TRY(settings.join_addresses, ParseJoinAddresses(kJoinVariable, Variable(kJoinVariable)));
  }
  if (IsSet(kRespawnedVariable)) {
    PLAIT_TRY(const int respawns, WholeVariable(kRespawnedVariable, 0, INT_MAX));
    settings.respawned = respawns > 0;
  }
  settings.token = Variable("PLAIT_TOKEN");
  settings.trace_folder = Variable("PLAIT_TRACE");
  return settings;
}

}  // namespace plait
