// What a newcomer and a member say to each other, after a handshake on the job's token.
//
//   member    offer    who it is, and how far the newcomer must listen
//   newcomer  request  its entry for the roster, with addresses at which it listens already
//   member    grant    once an agreement has admitted it: the roster, a frame for each entry
//
// Both send a heartbeat in each tick. A request is good for one epoch at one member. If either side
// hangs up, the newcomer stops listening at its addresses, and so counts as dead wherever that
// request has been granted. It then dials again, with new ones.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "membership/roster.h"

namespace plait {

// From where an address can be dialled. Every member of a group needs the widest that any has.
enum class Reach : std::uint8_t { kNowhere, kUnix, kLoopback, kOutward };

// The first byte of a frame.
enum class JoinFrame : std::uint8_t { kHeartbeat, kOffer, kRequest, kRosterEntry, kGrant };

struct JoinOffer {
  std::string Encode() const;
  static std::optional<JoinOffer> Decode(std::string_view frame);

  std::string member;  // "rank 2 (host b, pid 4411)"
  std::string host_id;
  std::string tcp_host;  // Empty if the group needs no TCP.
  Reach reach = Reach::kUnix;
  bool tls = false;
};

struct JoinRequest {
  std::string Encode() const;
  static std::optional<JoinRequest> Decode(std::string_view frame);

  Roster::Member member;
  Reach reach = Reach::kUnix;
};

// It follows the roster's entries.
struct JoinGrant {
  std::string Encode() const;
  static std::optional<JoinGrant> Decode(std::string_view frame);

  std::string group;
  Roster roster;  // Without members, and with only the part of the secret that follows the token.
  int rank = 0;
  int newcomers = 0;
};

}  // namespace plait
