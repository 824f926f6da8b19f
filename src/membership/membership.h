// One rank's view of who is in the job: connecting, liveness, fan-out, and going on with fewer. All
// the rank's groups share it.
#pragma once

#include <memory>
#include <string>

#include "membership/activity_query.h"
#include "membership/control_plane.h"
#include "membership/overlay.h"
#include "membership/rank_links.h"
#include "membership/status_service.h"

namespace plait {

// All its work is done on the node's scheduler, where it must also be destroyed.
class Membership final : public ControlPlane {
 public:
  struct Options {
    std::shared_ptr<const Roster> roster;
    int rank = 0;
    std::string name;
    Duration peer_timeout{};
    std::shared_ptr<LocalHub> hub;  // Shared by the members of one process.
    std::shared_ptr<const Tls> tls;
    PortRange ports;
    OnJobEvent on_event;
    std::function<Activity()> activity;  // Runs on the scheduler, and must not block for long.
    std::function<void(std::string_view)> warn;  // Thread-safe.
  };

  explicit Membership(Platform platform) : scheduler_(platform.scheduler), connector_(platform) {}

  // These two come first, on one other thread. The future is ready when the overlay stands.
  Result<std::string> Listen(std::string_view address) { return connector_.Listen(address); }
  Future<> Start(Options options);

  // The rest is thread-safe, and takes effect in the order of the calls.

  void RequestLink(int peer) override;
  void AskToDrain(int peer) override;
  void Announce(Notice::Topic topic, const std::string& body) override;
  // The future is ready when the system has those notices, so that they outlast the process.
  Future<> Flush();
  void QueryActivities(Duration max_age) override;
  // Adds how to look inside the job.
  void Warn(std::string_view text) const override;
  // "on host b, run: plait status unix:..."
  std::string HowToLookInside() const;

  Future<Survivors> AgreeOnSurvivors(const Candidacy& own) override;
  void NoteLeft(std::uint64_t group, int rank) override;
  void GiveUpAgreeing(std::uint64_t group, const Status& why) override;
  // `waiting` begins the sentence.
  void WarnOfWhoHasNotAgreed(std::uint64_t group, std::string waiting);

  // Sends every other rank a Departure, and ends the events. Once the future is ready it may be
  // destroyed. One that stays tells a dropped rank that comes back its fate, so that it does not
  // take the others for dead.
  Future<> Leave(std::string reason, Duration patience);

 private:
  void Open();
  void Accept(Connection connection);
  void Report(const LinkFailure& failure);
  void OnLinkFailure(Notice notice);
  void WithAgreement(std::uint64_t group, std::function<void(Agreement&)> use);
  void Route(JobEvent event);
  void Emit(JobEvent event) const;
  template <typename T, typename Work>
  Future<T> Post(Work work);

  Scheduler& scheduler_;
  Options options_;
  bool ended_ = false;
  Connector connector_;
  std::unique_ptr<Overlay> overlay_;
  std::unique_ptr<ActivityQuery> activity_query_;
  std::unique_ptr<RankLinks> links_;
  std::map<std::uint64_t, Agreement> agreements_;             // By group.
  std::map<std::uint64_t, std::vector<Notice>> early_votes_;  // For which there is none yet.
  std::unique_ptr<StatusService> status_service_;
};

}  // namespace plait
