// Where newcomers wait at one member, through all its epochs. See join_messages.h.
#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "membership/agreement.h"
#include "membership/join_messages.h"
#include "node/connector.h"
#include "node/frame_socket.h"

namespace plait {

// Lives on the scheduler.
class JoinService {
 public:
  // The secret of `terms` is the token, and its timeout that of a silent peer.
  JoinService(Platform platform, Handshake::Terms terms, JoinOffer offer);

  // Returns the address, with its port.
  Result<std::string> Listen(std::string_view address);

  // The widest of those who wait. Any thread may ask.
  Reach wanted() const { return wanted_.load(std::memory_order_relaxed); }
  // Those who wait, and listen at least that far.
  std::vector<Roster::Member> Newcomers(Reach reach) const;

  // Gives grants to those whom the agreement has admitted, and sends the others away.
  void BeginEpoch(const std::string& group, const Survivors& survivors, JoinOffer offer);

 private:
  struct Candidate {
    std::unique_ptr<FrameSocket> frames;
    std::optional<JoinRequest> request;
    bool admitted = false;  // It stays until it hangs up, so that the whole grant gets there.
    int silent_ticks = 0;
  };

  // One that has fallen silent would hold up the group.
  static bool Ready(const Candidate& candidate) {
    return candidate.request && candidate.silent_ticks <= 2;
  }
  void Accept(Connection connection);
  void OnFrame(std::uint64_t id, std::string_view frame);
  void Dismiss(std::uint64_t id);
  void Tick();
  void Review();

  const Handshake::Terms terms_;
  JoinOffer offer_;
  Connector connector_;
  std::uint64_t last_candidate_ = 0;
  std::map<std::uint64_t, Candidate> candidates_;
  std::atomic<Reach> wanted_{Reach::kNowhere};  // Publishes nothing.
  Timer timer_;
};

}  // namespace plait
