// Counts references, so that an owner frees a value when the last holder has dropped it or died.
//
// The owner keeps a count for each pair of a granter and a holder. Whoever sends a reference tells
// the owner of that grant. A holder that drops its last handle returns all its grants. A release
// may overtake its grant, which leaves a count below zero. But a grant never arrives after the
// release of its own granter, since both travel on one link. So when all counts are zero, nobody
// holds it.
//
// A worker that dies may have sent a reference without its grant, or the grant alone. So the owner
// asks all the others which grants of the dead they really hold, and only then forgets the dead.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "calls/envelope.h"

namespace plait::calls {

// Pure logic, for one thread at a time. The hooks must not call back.
class References {
 public:
  struct Hooks {
    std::function<void(PeerId, const std::string& note)> tell;  // In order with all envelopes.
    std::function<void(const Reference&)> on_freed;
    // The value will never come, as its creator is lost.
    std::function<void(const Reference&)> on_abandoned;
    // `witness` has lost `peer`, and waits for this worker to do so too.
    std::function<void(PeerId peer, PeerId witness)> on_rumour;
  };

  References(PeerId self, Hooks hooks) : self_(self), hooks_(std::move(hooks)) {}

  void OnJoined(PeerId peer) { peers_.insert(peer); }
  // Nothing more comes from it, and nothing more goes to it.
  void OnLost(PeerId peer);

  // These three each give one handle, which a Drop ends.
  // For the creator. A value of its own may be `ready` from the start.
  void Create(const Reference& reference, bool ready);
  // For the owner, when the request comes that creates the value.
  void OnCreation(const Reference& reference);
  void OnReceived(const Reference& reference, PeerId from);

  void Share(const Reference& reference, PeerId to);
  void Drop(const Reference& reference);
  // Returns false if it makes no sense.
  bool OnNote(PeerId from, std::string_view note);

  // For the owner: whether there is no more point in waiting for the value.
  bool Settled(const Reference& reference) const { return owned_.at(reference).settled; }
  void Settle(const Reference& reference) { owned_.at(reference).settled = true; }

  std::size_t owned() const { return owned_.size(); }
  std::size_t held() const { return held_.size(); }

 private:
  enum class Note : std::uint8_t { kGrant, kRelease, kQuestion, kAnswer };

  struct Value {
    std::int64_t handles = 0;  // Here.
    bool created = false;
    bool settled = false;
    std::map<std::pair<PeerId, PeerId>, std::int64_t> counts;  // By granter and holder. None is 0.
  };
  struct Holding {
    std::int64_t handles = 0;
    std::map<PeerId, std::int64_t> grants;  // By granter.
  };
  struct Question {
    std::uint64_t round = 0;
    std::set<PeerId> dead;
  };

  Value& ValueOf(const Reference& reference);
  void Count(const Reference& reference, PeerId granter, PeerId holder, std::int64_t change);
  void FreeIfUnused(const Reference& reference);

  void Audit();
  void AnswerIfAble(PeerId owner);
  void OnAnswer(PeerId from, WireReader& reader, std::size_t most);
  void EndAuditIfAnswered();

  const PeerId self_;
  const Hooks hooks_;
  std::map<Reference, Value> owned_;
  std::map<Reference, Holding> held_;

  std::set<PeerId> peers_;  // Those that live.
  std::set<PeerId> lost_;
  std::set<PeerId> unaudited_;    // Among the lost.
  std::set<Reference> doubtful_;  // Their counts name one of those.
  std::uint64_t round_ = 0;
  bool auditing_ = false;
  std::set<PeerId> unanswered_;
  std::map<PeerId, Question> questions_;  // By the owner that waits for an answer.
};

}  // namespace plait::calls
