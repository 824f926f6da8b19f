// What a membership tells the layer above it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "membership/activity.h"
#include "membership/roster.h"
#include "transport/link.h"

namespace plait {

// The outcome of opening the data link to `peer`. Comes at most once for each.
struct LinkEvent {
  int peer = 0;
  Result<std::unique_ptr<Link>> link;
};

// A rank is out of the job. Comes at most once for each, perhaps for the rank that is told.
struct Departure {
  enum class How : std::uint8_t {
    kLeft,  // It said goodbye.
    kDied,  // Its connections closed without a goodbye.
    kLost,  // It went silent or cannot be reached, and may still be running.
    kGone,  // It no longer listens. Whether it said goodbye, nobody is left to tell.
  };

  bool exited() const { return how != How::kLost; }

  int rank = 0;
  How how = How::kLeft;
  std::string detail;  // For kLeft the rank's own reason, if it gave one.
};

// What a rank tells all others. A rank that has heard of something tells of its effects only to
// those who have heard of it too. So a rank's notices arrive in order, and before its goodbye.
struct Notice {
  // The numbers cross the wire. The membership keeps kSilence and kActivity to itself.
  enum class Topic : std::uint8_t {
    kAbort,
    kSilence,
    kActivity,
    kAgreement,
    kGroupClosed,
    kLinkFailure
  };

  int origin = 0;
  Topic topic = Topic::kAbort;
  std::string body;
};

// A link has failed though both its ranks live. The body of a notice.
struct LinkFailure {
  static constexpr int kAnyOpening = -1;  // For `other`: all links of `rank` that are being opened.

  std::string Encode() const;
  // Null unless it is well-formed in a job of that size.
  static std::optional<LinkFailure> Decode(std::string_view bytes, int size);

  int rank = 0;
  int other = 0;
  // With kResourceExhausted, what `rank` has run out of. Otherwise neither is known to be at fault.
  Status why;
};

// A peer's send has no room in their link until this rank reads it.
struct DrainRequest {};

// A rank waits for this one to shrink a group. It goes to all this rank's jobs, in any of which a
// call may be waiting for that rank in turn.
struct ShrinkRequest {
  std::pair<std::uint64_t, std::uint64_t> group;  // Ids of the job and of the group.
  std::optional<Roster::Member> member;           // Who waits for this rank. Null for all.
  // "group \"g\". In that group, ...", with the code for the calls that it fails. If it is good,
  // the request is over.
  Status cause;
};

// The answer to Membership::QueryActivities.
struct ActivityEvent {
  std::vector<Activity> activities;  // By rank.
};

using JobEvent =
    std::variant<LinkEvent, Departure, Notice, DrainRequest, ActivityEvent, ShrinkRequest>;

// Runs on the node's scheduler, and must not block.
using OnJobEvent = std::function<void(JobEvent)>;

}  // namespace plait
