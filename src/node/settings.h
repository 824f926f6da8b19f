// What the environment says about how to connect, wait and log.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/log.h"
#include "plait/future.h"
#include "transport/interfaces.h"
#include "transport/tls/tls.h"

namespace plait {

enum class Transport : std::uint8_t { kAuto, kShm, kTcp, kUcx };

struct Settings {
  // `transport` overrides PLAIT_TRANSPORT.
  static Result<Settings> FromEnvironment(std::string_view transport = {});

  Transport transport = Transport::kAuto;
  std::vector<Interface> interfaces;  // Those that it may use. Empty is any.
  int first_port = 0;                 // 0 lets the system choose.
  int last_port = 0;
  int threads = 0;  // For a rank's large copies and reductions. 0 goes by its cores.
  std::string token;
  std::string trace_folder;  // Empty if tracing is off.
  Duration peer_timeout = std::chrono::seconds(60);
  Duration stall_warning = std::chrono::seconds(30);
  LogLevel log_level = LogLevel::kWarning;
  std::shared_ptr<const Tls> tls;           // For all that goes over TCP, if it is set.
  std::vector<std::string> join_addresses;  // PLAIT_JOIN.
  bool respawned = false;  // The job is under way, and this process can only join it.
};

inline constexpr const char* kJoinVariable = "PLAIT_JOIN";
inline constexpr const char* kRespawnedVariable = "PLAIT_RESPAWNED";
inline constexpr std::size_t kMostJoinAddresses = 64;

// A list like "a:29400, unix:NAME", as addresses of a Network. `what` is for errors.
Result<std::vector<std::string>> ParseJoinAddresses(std::string_view what, std::string_view list);

inline constexpr int kMostRanks = 1 << 16;

}  // namespace plait
