#include "membership/status_service.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/random.h"
#include "transport/system_network.h"

namespace plait {
namespace {

std::vector<std::string> AlignColumns(const StatusService::Rows& rows) {
  std::vector<std::string> lines(rows.size());
  for (std::size_t column = 0; column < rows[0].size(); ++column) {
    const std::size_t start = std::ranges::max(lines, {}, &std::string::size).size();
    for (std::size_t row = 0; row < rows.size(); ++row) {
      lines[row].resize(column == 0 ? 0 : start + 2, ' ');
      lines[row] += rows[row][column];
    }
  }
  return lines;
}

}  // namespace

StatusService::Rows Tabulate(const Roster& roster, const std::vector<Activity>& activities) {
  StatusService::Rows rows = {{"rank", "host", "pid", "links", "state"}};
  for (int rank = 0; const Roster::Member& member : roster.members) {
    const Activity& activity = activities[rank];
    rows.push_back({rank == member.global_rank
                        ? std::to_string(rank)
                        : fmt::format("{} (global {})", rank, member.global_rank),
                    member.host_name, std::to_string(member.pid),
                    activity.links.empty() ? "-" : activity.links, activity.Describe(0, true)});
    ++rank;
  }
  return rows;
}

void StatusService::Serve(std::unique_ptr<Socket> socket) {
  constexpr std::size_t kMostVisitors = 16;
  if (visitors_.size() == kMostVisitors) visitors_.erase(visitors_.begin());
  const std::uint64_t id = ++last_visitor_;
  visitors_[id] = std::make_unique<FrameSocket>(
      std::move(socket), [this, id](std::string_view /*frame*/) { visitors_.erase(id); },
      [this, id](const Status& /*why*/) { visitors_.erase(id); });
  survey_([this, id](std::string_view title, const Rows& rows) {
    const auto visitor = visitors_.find(id);
    if (visitor == visitors_.end()) return;
    FrameSocket& frames = *visitor->second;
    frames.Queue(title);
    for (const std::string& line : AlignColumns(rows)) frames.Queue(line);
    frames.Send("");
  });
}

Result<std::string> AskForStatus(std::string_view address) {
  if (!address.starts_with("unix:")) {
    return Status(
        Code::kInvalidArgument,
        fmt::format("the address is \"{}\", but must be one like unix:plait-5f3a-0, from a "
                    "warning or from the start-up line that PLAIT_LOG=info prints",
                    address));
  }
  const Result<std::unique_ptr<EventLoop>> loop = EventLoop::Create();
  if (!loop.ok()) return loop.status();
  SystemNetwork network(**loop);
  Connector connector({**loop, network, SystemRandom()});
  connector.Open({"", std::chrono::seconds(3)}, nullptr);

  std::string table;
  std::optional<Status> outcome;
  std::unique_ptr<FrameSocket> frames;
  Timer patience(**loop);
  const auto end = [&](const Status& status) { outcome = outcome.value_or(status); };
  connector.Dial(address, {.purpose = Purpose::kStatus}, [&](Result<Connection> connection) {
    if (!connection.ok()) return end(connection.status());
    patience.Start(std::chrono::seconds(30), [&] { end({Code::kDeadlineExceeded, "no answer"}); });
    frames = std::make_unique<FrameSocket>(
        std::move(connection->socket),
        [&](std::string_view line) {
          line.empty() ? end({}) : (void)table.append(line).append("\n");
        },
        end);
  });
  while (!outcome) (*loop)->RunOnce(Duration::max());
  if (outcome->ok()) return table;
  const char* advice =
      outcome->code() == Code::kDeadlineExceeded
          ? "That rank may be frozen: try the address of another"
          : "Run this on the host of that rank, as its user, while the group exists";
  return Status(outcome->code(),
                fmt::format("cannot ask {}: {}. {}", address, outcome->message(), advice));
}

}  // namespace plait
