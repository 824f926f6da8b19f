// One member's view of who is in the job: connecting, liveness, fan-out, and going on with fewer.
#pragma once

#include <memory>
#include <string>

#include "node/activity_query.h"
#include "node/agreement.h"
#include "node/link_broker.h"
#include "node/overlay.h"
#include "node/status_service.h"

namespace plait {

// All its work is done on the platform's scheduler, which must have stopped running its tasks by
// the time it is destroyed.
class Node {
 public:
  struct Options {
    std::shared_ptr<const Roster> roster;
    int rank = 0;
    std::string name;
    Duration peer_timeout{};
    std::shared_ptr<LocalHub> hub;  // Shared by the members of one process.
    std::shared_ptr<const Tls> tls;
    PortRange ports;
    OnNodeEvent on_event;
    std::function<Activity()> activity;  // Runs on the scheduler, and must not block for long.
    std::function<void(std::string_view)> warn;  // Thread-safe.
  };

  explicit Node(Platform platform) : scheduler_(platform.scheduler), connector_(platform) {}

  // These two come first, before the scheduler runs. The future is ready when the overlay stands.
  Result<std::string> Listen(std::string_view address) { return connector_.Listen(address); }
  Future<> Start(Options options);

  // The rest is thread-safe, and takes effect in the order of the calls.

  // Leads to a LinkEvent, unless there has been one.
  void RequestLink(int peer);
  // Sends every other rank a Notice.
  void Announce(std::string body);
  // Leads to a ActivityEvent, whose answers are at most `max_age` older than the question.
  void QueryActivities(Duration max_age);
  // Adds how to look inside the job.
  void Warn(std::string_view text) const;
  // "on host b, run: plait status unix:..."
  std::string HowToLookInside() const;

  // At most once. See Agreement, to which `why` goes as well.
  Future<Survivors> AgreeOnSurvivors(Addresses next);
  void GiveUpAgreeing(Status why);
  void WarnOfWhoHasNotAgreed(Duration waited);

  // One of these ends the events, and its future is ready when that is so.
  // Sends every other rank a Departure. It is then safe to stop.
  Future<> Leave(std::string farewell, Duration patience);
  // Stays on, only so that a dropped rank that comes back learns its fate, and does not take the
  // others for dead.
  Future<> Retire();

 private:
  void Accept(Connection connection);
  void Route(NodeEvent event);
  void Emit(NodeEvent event) const;
  template <typename T, typename Work>
  Future<T> Post(Work work);

  Scheduler& scheduler_;
  Options options_;
  bool ended_ = false;
  Connector connector_;
  std::unique_ptr<LinkBroker> broker_;
  std::unique_ptr<Overlay> overlay_;
  std::unique_ptr<ActivityQuery> activity_query_;
  std::unique_ptr<Agreement> agreement_;
  std::unique_ptr<StatusService> status_service_;
};

}  // namespace plait
