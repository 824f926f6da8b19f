// One worker of a group of Python calls: its calls, the requests that it serves, and its inboxes.
#pragma once

#include <set>

#include "base/tracer.h"
#include "calls/dispatcher.h"
#include "calls/envelope_stream.h"
#include "calls/mesh.h"
#include "calls/references.h"

namespace plait::calls {

// A response, a post, or the news that `from` is lost. Whoever takes one, or a request, gets a
// handle on each of its references, and must Drop those.
struct Arrival {
  PeerId from = 0;
  Envelope envelope;
};

// Thread-safe. In a forked child, and after Close, whatever can fail does so and the rest does
// nothing.
class Agent final : public Dispatcher {
 public:
  using Loan = EnvelopeStream::Loan;

  struct Options {
    std::string name;
    int rank = 0;
    int world_size = 0;
    int threads = 1;
    std::string store_host;
    bool insecure = false;
  };
  // What becomes of a call's response.
  struct Delivery {
    Duration timeout = Duration::max();
    bool announced = false;  // As Work::Kind::kResult, unless it is soon taken.
    std::string inbox;       // If there is one, it goes there instead.
  };
  struct Counts {
    std::size_t calls = 0;
    std::size_t requests = 0;
    std::size_t owned = 0;
    std::size_t held = 0;
    std::size_t inboxes = 0;
  };

  static Result<std::shared_ptr<Agent>> Create(const Options& options);

  // Joining, on one thread. `encoded` are cards, in the order of joining.
  std::string card() const { return card_.Encode(); }
  // Checks that this worker can be in a group with these, and says whether any is on another host.
  Result<bool> Check(std::span<const std::string> encoded) const;
  // Changes its card. It does nothing if this worker may not talk to other hosts.
  Status ListenToOtherHosts(std::span<const std::string> encoded);
  Status Join(std::span<const std::string> encoded, PeerId self);
  std::optional<Status> AwaitJoined(TimePoint until);

  // Whether all that will ever come from that worker has been delivered.
  bool IsLost(PeerId peer);
  const Directory& directory() const { return directory_; }
  const std::string& address() const { return card_.unix_address; }

  // The three that send copy the small buffers. The large ones are lent, until
  // Work::Kind::kReturned. A failure of the other worker shows in the response.
  Status Call(PeerId to, Envelope request, Loan loan, const Delivery& delivery);
  void Reply(std::uint64_t number, Envelope response, Loan loan, bool raised);
  Status Post(PeerId to, Envelope post, Loan loan);
  // Posts to all others without opening links. It may overtake envelopes.
  void Announce(const std::string& inbox, const std::string& text);

  // Gives nothing after `until`, and kFailedPrecondition if the response has been taken.
  std::optional<Arrival> TakeResponse(std::uint64_t call, TimePoint until, bool eager);
  // Announces the response as soon as it comes.
  void Hurry(std::uint64_t call);
  // Nobody will take the response.
  void Abandon(std::uint64_t call);

  // An open inbox also hears of each worker that is lost.
  void OpenInbox(const std::string& inbox);
  std::optional<Arrival> Receive(const std::string& inbox, TimePoint until, bool eager);
  void CloseInbox(const std::string& inbox);

  // Gives a handle. Unless the value is this worker's and `ready`, a request must create it.
  void CreateReference(const Reference& reference, bool ready);
  void Drop(const Reference& reference);

  // Waits until this worker's own calls have ended, and gives how many it has ever made. With
  // `leaving`, it then refuses new requests and waits for those that it has.
  std::optional<std::uint64_t> AwaitIdle(TimePoint until, bool leaving);
  void Close(std::string_view reason);
  Counts counts();

  Agent(Doorbell doorbell, const Options& options, Settings settings, std::shared_ptr<Node> node);
  ~Agent() override;

 private:
  struct Peer {
    std::unique_ptr<EnvelopeStream> stream;
    std::uint64_t heard = 0;
    int silent_beats = 0;
    bool suspected = false;
  };
  struct PendingCall {
    PeerId to = 0;
    std::string name;
    TimePoint began;
    Delivery delivery;
    bool hurried = false;
    bool abandoned = false;
    std::uint64_t span = 0;
    std::optional<Envelope> response;
  };
  struct Request {
    PeerId from = 0;
    std::uint64_t call = 0;
    std::string name;
    Envelope::Role role = Envelope::Role::kNone;
    Reference subject;
    TimePoint began = kNever;
    std::uint64_t span = 0;
  };
  struct Inbox {
    Fifo<Arrival> arrivals;
    int waiters = 0;
  };

  bool inherited() const { return fork_depth_ != fork_depth.load(std::memory_order_relaxed); }
  static Status Closed();
  Mesh::Hooks MeshHooks();
  References::Hooks ReferenceHooks();
  void OnMesh(std::function<void(Mesh&)> task) PLAIT_REQUIRES(mutex_);

  bool PollLinks() override PLAIT_REQUIRES(mutex_);
  void ListLinks(std::vector<Link*>& links) override PLAIT_REQUIRES(mutex_);
  TimePoint OnTime(TimePoint now) override PLAIT_REQUIRES(mutex_);
  void OnTaken(Work& work) override PLAIT_REQUIRES(mutex_);

  EnvelopeStream& StreamTo(PeerId peer) PLAIT_REQUIRES(mutex_);
  bool PollPeer(PeerId id, Peer& peer) PLAIT_REQUIRES(mutex_);
  void Send(PeerId to, Envelope envelope, Loan loan) PLAIT_REQUIRES(mutex_);
  void Beat() PLAIT_REQUIRES(mutex_);
  void Suspect(PeerId id, Peer& peer, std::string_view why) PLAIT_REQUIRES(mutex_);
  void OnLost(PeerId id, const Status& fate) PLAIT_REQUIRES(mutex_);

  void Deliver(PeerId from, Envelope envelope) PLAIT_REQUIRES(mutex_);
  void OnRequest(PeerId from, Envelope request) PLAIT_REQUIRES(mutex_);
  void RunParked(const Reference& reference) PLAIT_REQUIRES(mutex_);
  void Complete(std::uint64_t call, Envelope response) PLAIT_REQUIRES(mutex_);
  void OnPost(PeerId from, const std::string& inbox, Envelope post) PLAIT_REQUIRES(mutex_);
  void Discard(const Envelope& envelope) PLAIT_REQUIRES(mutex_);

  std::uint64_t BeginSpan(Span::Kind kind, PeerId caller, std::uint64_t call,
                          const Envelope& request) const;
  Mesh::Activity Describe() PLAIT_REQUIRES(mutex_);

  const std::uint32_t fork_depth_ = fork_depth;
  const Settings settings_;
  Card card_;
  Directory directory_;
  PeerId self_ = 0;
  Tracer* tracer_ = nullptr;
  std::uint64_t trace_scope_ = 0;
  Mutex closing_;  // One thread closes, and others wait for it.
  std::shared_ptr<Node> node_;
  Resident<Mesh> mesh_;

  std::optional<Status> joined_ PLAIT_GUARDED_BY(mutex_);
  bool leaving_ PLAIT_GUARDED_BY(mutex_) = false;
  std::map<PeerId, Peer> peers_ PLAIT_GUARDED_BY(mutex_);  // Those with a link, or a need for one.
  std::map<PeerId, Status> lost_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Envelope> arrived_ PLAIT_GUARDED_BY(mutex_);
  TimePoint next_beat_ PLAIT_GUARDED_BY(mutex_);
  std::optional<References> references_ PLAIT_GUARDED_BY(mutex_);

  std::unordered_map<std::uint64_t, PendingCall> calls_ PLAIT_GUARDED_BY(mutex_);
  std::uint64_t calls_made_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::size_t unanswered_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::set<std::pair<TimePoint, std::uint64_t>> deadlines_ PLAIT_GUARDED_BY(mutex_);
  Fifo<std::pair<TimePoint, std::uint64_t>> untaken_ PLAIT_GUARDED_BY(mutex_);

  std::unordered_map<std::uint64_t, Request> requests_ PLAIT_GUARDED_BY(mutex_);
  std::uint64_t last_request_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::multimap<Reference, Work> parked_ PLAIT_GUARDED_BY(mutex_);  // Until their value exists.
  std::map<std::string, Inbox> inboxes_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::calls
