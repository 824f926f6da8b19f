#include "mesh/settings.h"

#include <array>
#include <cstdlib>

#include "base/wording.h"
#include "transport/socket_address.h"

#include "base/number.h"

namespace plait {
namespace {

constexpr int kLastPort = 65535;

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

Status BadVariable(const char* name, std::string_view good) {
  const std::string_view value = Variable(name);
  return {Code::kInvalidArgument,
          fmt::format("{} is {}, but must be {}", name,
                      value.empty() ? "not set" : fmt::format("\"{}\"", value), good)};
}

Result<int> WholeVariable(const char* name, int least, int most) {
  if (const auto number = ParseNumber(Variable(name), least, most)) return *number;
  return BadVariable(name, fmt::format("a whole number from {} to {}", least, most));
}

Status ReadSeconds(const char* name, Duration& time) {
  if (Variable(name).empty()) return {};
  const auto seconds = ParseNumber(Variable(name), 0.1, 1e9);
  if (!seconds) return BadVariable(name, "a number of seconds from 0.1 to 1e9");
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

}  // namespace

Result<Transport> ParseTransport(std::string_view what, std::string_view name) {
  constexpr std::array<std::string_view, 3> kNames = {"auto", "shm", "tcp"};
  return Choose<Transport>(what, name, kNames);
}

Result<Settings> Settings::FromEnvironment() {
  Settings settings;
  if (const std::string_view name = Variable("PLAIT_TRANSPORT"); !name.empty()) {
    const Result<Transport> transport = ParseTransport("PLAIT_TRANSPORT", name);
    if (!transport.ok()) return transport.status();
    settings.transport = *transport;
  }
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
  settings.interface = Variable("PLAIT_IFNAME");
  if (!settings.interface.empty()) PLAIT_RETURN_IF_ERROR(CheckInterface(settings.interface));
  settings.token = Variable("PLAIT_TOKEN");
  settings.master_host = Variable("MASTER_ADDR");
  return settings;
}

Result<Placement> Placement::FromEnvironment() {
  if (Variable("RANK").empty() && Variable("WORLD_SIZE").empty()) return Placement();
  const Result<int> size = WholeVariable("WORLD_SIZE", 1, kMostRanks);
  if (!size.ok()) return size.status();
  const Result<int> rank = WholeVariable("RANK", 0, *size - 1);
  if (!rank.ok()) return rank.status();
  if (*size == 1) return Placement();

  const Result<int> port = WholeVariable("MASTER_PORT", 1, kLastPort - 1);
  if (!port.ok()) return port.status();
  const std::string_view host = Variable("MASTER_ADDR");
  if (host.empty()) return BadVariable("MASTER_ADDR", "the name or address of rank 0's host");

  // MASTER_PORT itself is PyTorch's. The choice must not depend on how a name resolves, which
  // differs from host to host.
  const bool one_host = host == "localhost" || host == "::1" || host.starts_with("127.") ||
                        Variable("LOCAL_WORLD_SIZE") == Variable("WORLD_SIZE");
  return Placement{*rank, *size,
                   one_host ? fmt::format("unix:plait-store-{}", *port)
                            : fmt::format("tcp:{}:{}", host, *port + 1)};
}

}  // namespace plait
