// Both ends of `plait status`. The answer is a table in text, a line a frame, and an empty frame.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "mesh/census.h"
#include "mesh/channel.h"
#include "mesh/roster.h"

namespace plait {

// Lives on the scheduler.
class StatusDesk {
 public:
  StatusDesk(Census& census, const Roster& roster, std::string group)
      : census_(census), roster_(roster), group_(std::move(group)) {}

  void Serve(std::unique_ptr<Socket> socket);

 private:
  Census& census_;
  const Roster& roster_;
  const std::string group_;
  std::uint64_t last_visitor_ = 0;
  std::map<std::uint64_t, std::unique_ptr<Channel>> visitors_;
};

// Blocks for the table of the group whose member listens at `address`.
Result<std::string> AskForStatus(std::string_view address);

}  // namespace plait
