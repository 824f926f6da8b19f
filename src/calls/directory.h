// Who is in a group of Python calls, and what became of those who were.
#pragma once

#include <atomic>
#include <map>
#include <optional>

#include "base/mutex.h"
#include "calls/envelope.h"
#include "node/settings.h"

namespace plait::calls {

inline constexpr int kMostWorkers = 1024;  // At one time.

// What a worker says of itself, in the store and to each worker that it dials.
struct Card {
  std::string Encode() const;
  static Result<Card> Decode(std::string_view bytes);

  // worker "ps" (rank 2, host b, pid 4411)
  std::string Describe() const;
  // Whether a Unix socket leads from `self` to this worker.
  bool IsNear(const Card& self) const;

  std::string name;
  int rank = 0;
  int world_size = 0;  // 0 if workers come and go.
  int pid = 0;
  Transport transport = Transport::kAuto;
  bool tls = false;
  bool trusts = false;          // Whether it may talk to other hosts.
  std::uint64_t addresses = 0;  // A hash of its host's.
  std::string host_name;
  std::string host_id;
  std::string unix_address;
  std::string tcp_address;  // Empty while it talks to no other host.
  std::string store_host;   // Numeric, as it reaches it. Empty if that is its own host.
  std::string salt;         // That of the first worker goes into the secret.
};

// Thread-safe.
class Directory {
 public:
  struct Entry {
    Card card;
    bool member = false;  // Whether it has finished joining.
    Status fate;          // Once it is lost.
  };

  void Add(PeerId peer, Card card);
  void Admit(PeerId peer);
  // `fate` ends a sentence, like "died". Gives nothing if it was lost already.
  std::optional<Status> MarkLost(PeerId peer, std::string_view fate);

  Entry At(PeerId peer) const;
  std::map<PeerId, Entry> entries() const;
  // It rises with every change.
  std::uint64_t version() const { return version_.load(std::memory_order_relaxed); }

 private:
  mutable Mutex mutex_;
  std::map<PeerId, Entry> entries_ PLAIT_GUARDED_BY(mutex_);
  std::atomic<std::uint64_t> version_{0};  // Publishes nothing.
};

}  // namespace plait::calls
