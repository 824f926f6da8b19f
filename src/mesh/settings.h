// What the environment says. An empty variable counts as unset, and a bad one is an error that
// names it and says what would be good.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/log.h"
#include "plait/future.h"

namespace plait {

enum class Transport : std::uint8_t { kAuto, kShm, kTcp };

Result<Transport> ParseTransport(std::string_view what, std::string_view name);

struct Settings {
  static Result<Settings> FromEnvironment();

  Transport transport = Transport::kAuto;
  std::string interface;
  int first_port = 0;  // 0 lets the system choose.
  int last_port = 0;
  std::string token;
  Duration peer_timeout = std::chrono::seconds(60);
  Duration stall_warning = std::chrono::seconds(30);
  LogLevel log_level = LogLevel::kWarning;
  std::string master_host;
};

// A process's place in the job, as torchrun and `plait run` describe it.
struct Placement {
  // Without RANK and WORLD_SIZE, the process is alone.
  static Result<Placement> FromEnvironment();

  int rank = 0;
  int size = 1;
  std::string store_address;  // Where rank 0 keeps the store.
};

inline constexpr int kMostRanks = 1 << 16;

}  // namespace plait
