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
  using Rows = std::vector<std::vector<std::string>>;  // The first has the headings.
  using Answer = std::function<void(std::string_view title, const Rows&)>;

  // `survey` runs for each visitor, and may answer later.
  explicit StatusService(std::function<void(Answer)> survey) : survey_(std::move(survey)) {}

  void Serve(std::unique_ptr<Socket> socket);

 private:
  const std::function<void(Answer)> survey_;
  std::uint64_t last_visitor_ = 0;
  std::map<std::uint64_t, std::unique_ptr<FrameSocket>> visitors_;
};

StatusService::Rows Tabulate(const Roster& roster, const std::vector<Activity>& activities);

// Blocks for the table of the group whose member listens at `address`.
Result<std::string> AskForStatus(std::string_view address);

}  // namespace plait
