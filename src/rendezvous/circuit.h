// The links of one collective call in one step, between its members in this task and all others.
//
// A link to another task's member is a share of the channel to that task. Its messages pass without
// a copy, and carry a CircuitName as their key. They wait here if the member has yet to begin.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "base/clock.h"
#include "base/fifo.h"
#include "rendezvous/key.h"
#include "transport/local_link.h"

namespace plait::rendezvous {

struct CircuitName {
  std::string Encode() const;
  static std::optional<CircuitName> Decode(std::string_view bytes);

  StepId step;
  Key key;  // Its source is 0.
};

// Whether a message on a channel belongs to a circuit.
inline bool IsInCircuit(const Header& header) { return header.group != 0; }

// Lives on the scheduler.
class Circuit : public std::enable_shared_from_this<Circuit> {
 public:
  // A member in this task.
  class Member {
   public:
    virtual ~Member() = default;
    // Returns whether it has ended. It sets `moved` if it is worth polling again without news.
    virtual bool Poll(bool& moved) = 0;
    virtual void Abort(const Status& cause) = 0;
    // Once it has ended and left the circuit.
    virtual void Report() = 0;
  };

  Circuit() = default;
  Circuit(const Circuit&) = delete;
  Circuit& operator=(const Circuit&) = delete;
  ~Circuit() { DropMessages(); }

  // For the channel. The link stays for as long as the circuit may hold a message of its.
  void Deliver(const std::shared_ptr<Link>& link, Message* message);

  // `members_here` will join in all.
  void Join(Scheduler& scheduler, int members_here, std::unique_ptr<Member> member);
  // Whether all have joined and ended.
  bool over() const { return expected_ == 0 && members_.empty(); }
  void Abort(const Status& cause);
  // Has the members polled, as a task of the scheduler.
  void Wake();

  Result<std::unique_ptr<Link>> LinkWithin(int rank, int peer) { return hub_.Take(rank, peer); }
  // `on_send` hears whether the channel has taken a message at once.
  std::unique_ptr<Link> LinkThrough(std::shared_ptr<Link> link, int rank, int peer,
                                    std::function<void(bool)> on_send);

 private:
  class Share;

  void Pump();
  void DropMessages();

  Scheduler* scheduler_ = nullptr;
  int expected_ = -1;  // How many have yet to join, once one has.
  bool awake_ = false;
  bool pumping_ = false;
  bool aborted_ = false;
  LocalHub hub_{false};
  std::set<std::shared_ptr<Link>> links_;
  std::map<std::uint64_t, Fifo<Message*>> inboxes_;  // By sender and receiver.
  std::vector<std::unique_ptr<Member>> members_;
};

}  // namespace plait::rendezvous
