// A newcomer's one visit to a member's door. See admission.h.
#pragma once

#include <list>
#include <span>

#include "membership/admission.h"
#include "membership/agreement.h"
#include "node/connector.h"
#include "node/frame_socket.h"

namespace plait {

// Lives on the scheduler. Destroying it hangs up.
class Applicant {
 public:
  struct Answer {
    std::string door;
    Welcome welcome;
  };
  struct Admission {
    std::string group;
    Survivors survivors;
  };

  // `terms` are as for a Lobby.
  Applicant(Platform platform, Handshake::Terms terms);

  // Knocks at all doors at once, and stays at the first that answers. If none does, the error is
  // kMismatch if any has refused the handshake, and otherwise kUnavailable.
  Future<Answer> Knock(std::span<const std::string> doors);
  // Once after that. With kUnavailable the member has hung up or fallen silent.
  Future<Admission> Apply(const Card& card);

 private:
  struct Visit {
    std::string door;
    std::unique_ptr<FrameSocket> frames;
  };

  void OnFrame(Visit& visit, std::string_view frame);
  void OnTicket(Visit& visit, Ticket ticket);
  void End(Visit& visit, const Status& why);
  void Tick();

  const Handshake::Terms terms_;
  Connector connector_;
  std::list<Visit> visits_;
  Visit* chosen_ = nullptr;
  std::size_t unanswered_ = 0;
  Status refusal_;
  std::optional<Promise<Answer>> answer_;
  std::optional<Promise<Admission>> admission_{std::in_place};
  const Future<Admission> admitted_;
  std::vector<Roster::Member> entries_;
  int silent_ticks_ = 0;
  Timer timer_;
};

}  // namespace plait
