// Where newcomers wait at one member, through all its epochs. See admission.h.
#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "membership/admission.h"
#include "membership/agreement.h"
#include "node/connector.h"
#include "node/frame_socket.h"

namespace plait {

// Lives on the scheduler.
class Lobby {
 public:
  // The secret of `terms` is the token, and its timeout that of a silent peer.
  Lobby(Platform platform, Handshake::Terms terms, Welcome welcome);

  // Returns the address, with its port.
  Result<std::string> Listen(std::string_view address);

  // The widest of those who wait. Any thread may ask.
  Reach wanted() const { return wanted_.load(std::memory_order_relaxed); }
  // Those who wait, and listen at least that far.
  std::vector<Roster::Member> Newcomers(Reach reach) const;

  // Gives tickets to those whom the agreement has admitted, and sends the others away.
  void BeginEpoch(const std::string& group, const Survivors& survivors, Welcome welcome);

 private:
  struct Guest {
    std::unique_ptr<FrameSocket> frames;
    std::optional<Card> card;
    bool admitted = false;  // It stays until it hangs up, so that the whole ticket gets there.
    int silent_ticks = 0;
  };

  // One that has fallen silent would hold up the group.
  static bool Ready(const Guest& guest) { return guest.card && guest.silent_ticks <= 2; }
  void Accept(Connection connection);
  void OnFrame(std::uint64_t id, std::string_view frame);
  void Dismiss(std::uint64_t id);
  void Tick();
  void Review();

  const Handshake::Terms terms_;
  Welcome welcome_;
  Connector connector_;
  std::uint64_t last_guest_ = 0;
  std::map<std::uint64_t, Guest> guests_;
  std::atomic<Reach> wanted_{Reach::kNowhere};  // Publishes nothing.
  Timer timer_;
};

}  // namespace plait
