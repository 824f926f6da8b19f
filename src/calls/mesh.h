// The control connections of a group of Python calls: one between each two workers, dialled by the
// one that joined later. They carry the joining, heartbeats, verdicts and `plait status`.
//
// A worker joins in two steps. It says hello to all before it, each of which lists it and welcomes
// it. Then it says that it is ready, and each makes it a member and confirms that. So nobody can
// pass on a reference to a worker that another member has not heard of.
#pragma once

#include <set>

#include "calls/directory.h"
#include "membership/status_service.h"
#include "node/link_broker.h"

namespace plait::calls {

// Lives on the node's scheduler.
class Mesh {
 public:
  // The kind of its link to each worker, and what it is doing.
  using Activity = std::array<std::string, 2>;

  struct Hooks {
    std::function<void(const Status&)> on_joined;
    std::function<void(PeerId)> on_listed;
    std::function<void(PeerId, const Status&)> on_lost;
    std::function<void(PeerId, std::unique_ptr<Link>)> on_link;
    std::function<void(PeerId, std::string inbox, std::string text)> on_announcement;
    std::function<void(std::function<void(Activity)>)> describe;  // Its answer comes later.
  };

  Mesh(Platform platform, Settings settings, Directory& directory, Hooks hooks);

  // These two come before Join, on any one thread.
  Result<std::string> ListenOnUnix();
  Result<std::string> ListenOnTcp(std::string_view host);

  // `cards` has those of the workers before `self`, its own, and in a fixed group all the rest.
  void Join(std::vector<Card> cards, PeerId self);
  void OpenLink(PeerId id);
  // Drops the worker from the group, unless a better explanation comes within a moment.
  void Suspect(PeerId id, std::string fate);
  void Announce(std::string_view inbox, std::string_view text);
  void Leave(std::string_view reason);

 private:
  enum class Frame : std::uint8_t {
    kHello,
    kWelcome,
    kRefusal,
    kReady,
    kConfirmation,
    kHeartbeat,
    kKnock,  // Asks the later worker to dial a link.
    kVerdict,
    kGoodbye,
    kAnnouncement,
    kQuestion,
    kAnswer,
  };
  enum class Stage : std::uint8_t { kStranger, kListed, kReady, kMember };

  struct Peer {
    Stage stage = Stage::kStranger;
    std::unique_ptr<FrameSocket> control;
    Duration silence{};
    // How an earlier worker takes links. No addresses are left once it has been dialled.
    LinkBroker::Route route;
    std::unique_ptr<Timer> suspicion;
  };
  struct Survey {
    std::map<PeerId, Activity> answers;
    std::vector<StatusService::Answer> visitors;
  };

  Handshake::Terms TermsWith(std::string secret) const;
  void OpenTcp();
  void Send(PeerId id, const WireWriter& frame);
  void Broadcast(const WireWriter& frame);

  void DialMore();
  void OnDialled(PeerId id, Result<Connection> connection);
  void Accept(Connection connection);
  void Attend(PeerId id, std::unique_ptr<Socket> socket);
  void OnFrame(PeerId id, std::string_view frame);
  void OnHello(PeerId id, std::string_view bytes);
  Status CheckUnique(PeerId id, const Card& card) const;
  void OnWelcome(PeerId id, WireReader& reader);
  void Advance();
  void EndJoining(const Status& outcome);

  void Tick();
  void OnLink(PeerId id, Result<std::unique_ptr<Link>> link);
  void Evict(PeerId id, const std::string& fate);
  void Lose(PeerId id, std::string_view fate);
  void LoseAll(std::string_view fate);

  void TakeSurvey(StatusService::Answer answer);
  void OnActivity(PeerId id, Activity activity);
  void EndSurvey();

  const Platform platform_;
  const Settings settings_;
  const Duration tick_;
  Directory& directory_;
  const Hooks hooks_;
  Connector unix_;
  Connector tcp_;
  LinkBroker broker_;

  PeerId self_ = 0;
  Card own_;
  std::string secret_;
  // Without a token or TLS, every user of the host can read the group's secret in the store, and
  // reach loopback. So links over TCP then have another, which is told only through Unix sockets.
  std::string tcp_secret_;
  std::string tcp_address_;

  std::map<PeerId, Peer> peers_;  // Those that are not lost.
  std::set<PeerId> lost_;
  std::vector<PeerId> undialled_;
  int dialling_ = 0;
  bool joining_ = true;
  bool ready_ = false;
  bool welcomed_ = false;
  Timer ticker_;

  StatusService status_service_;
  Survey survey_;
  Timer survey_timer_;
};

}  // namespace plait::calls
