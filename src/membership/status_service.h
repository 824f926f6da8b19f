// Both ends of `plait status`. The answer is a table in text, a line a frame, and an empty frame.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "membership/activity_query.h"
#include "membership/roster.h"
#include "node/frame_socket.h"

namespace plait {

// Lives on the scheduler.
class StatusService {
 public:
  StatusService(ActivityQuery& activity_query, const Roster& roster, std::string group)
      : activity_query_(activity_query), roster_(roster), group_(std::move(group)) {}

  void Serve(std::unique_ptr<Socket> socket);

 private:
  ActivityQuery& activity_query_;
  const Roster& roster_;
  const std::string group_;
  std::uint64_t last_visitor_ = 0;
  std::map<std::uint64_t, std::unique_ptr<FrameSocket>> visitors_;
};

// Blocks for the table of the group whose member listens at `address`.
Result<std::string> AskForStatus(std::string_view address);

}  // namespace plait
