// A newcomer's side of one request to join. See join_messages.h.
#pragma once

#include <list>
#include <span>

#include "membership/agreement.h"
#include "membership/join_messages.h"
#include "node/connector.h"
#include "node/frame_socket.h"

namespace plait {

// Lives on the scheduler. Destroying it hangs up.
class JoinClient {
 public:
  struct Answer {
    std::string address;
    JoinOffer offer;
  };
  struct Admission {
    std::string group;
    Survivors survivors;
  };

  // `terms` are as for a JoinService.
  JoinClient(Platform platform, Handshake::Terms terms);

  // Dials all addresses at once, and stays at the first that answers. If none does, the error is
  // kMismatch if any has refused the handshake, and otherwise kUnavailable.
  Future<Answer> Dial(std::span<const std::string> addresses);
  // Once after that. With kUnavailable the member has hung up or fallen silent.
  Future<Admission> Apply(const JoinRequest& request);

 private:
  struct Attempt {
    std::string address;
    std::unique_ptr<FrameSocket> frames;
  };

  void OnFrame(Attempt& attempt, std::string_view frame);
  void OnGrant(Attempt& attempt, JoinGrant grant);
  void End(Attempt& attempt, const Status& why);
  void Tick();

  const Handshake::Terms terms_;
  Connector connector_;
  std::list<Attempt> attempts_;
  Attempt* chosen_ = nullptr;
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
