// All that an executor asks of the world beyond its links. A Membership does it for the ranks of a
// job. The members of a collective in a function need only their links: their client sees to the
// rest.
#pragma once

#include "membership/agreement.h"
#include "membership/events.h"

namespace plait {

class ControlPlane {
 public:
  // Leads to a LinkEvent, later, unless there has been one.
  virtual void RequestLink(int peer) = 0;
  // Leads to a DrainRequest there, unless one is on its way or the peer cannot be reached.
  virtual void AskToDrain(int /*peer*/) {}
  // Sends every other rank a Notice.
  virtual void Announce(Notice::Topic /*topic*/, const std::string& /*body*/) {}
  // Leads to an ActivityEvent, whose answers are at most `max_age` older than the question.
  virtual void QueryActivities(Duration /*max_age*/) {}
  virtual void Warn(std::string_view /*text*/) const {}

  // At most once for each group. See Agreement, to which the next two go as well.
  virtual Future<Survivors> AgreeOnSurvivors(const Candidacy& /*own*/) {
    return Future<Survivors>::Ready(Status(Code::kFailedPrecondition, "it cannot shrink"));
  }
  virtual void NoteLeft(std::uint64_t /*group*/, int /*rank*/) {}
  virtual void GiveUpAgreeing(std::uint64_t /*group*/, const Status& /*why*/) {}

 protected:
  ~ControlPlane() = default;
};

}  // namespace plait
