// A rank's JoinService, and the addresses at which that listens for newcomers.
#pragma once

#include <memory>

#include "base/mutex.h"
#include "membership/join_service.h"

namespace plait {

// Empty if the member does not listen on TCP.
std::string TcpHostOf(const Roster::Member& member);
// The host on which to listen for that reach: empty for none, and `present` if that will do.
// Otherwise it is that which leads to `toward`, which may be empty.
Result<std::string> HostFor(Reach reach, const std::string& present, const std::string& toward,
                            const Settings& settings);

Handshake::Terms JoinTerms(const Settings& settings);
// Whoever joins is a member, so an address on TCP needs a token or TLS.
Status CheckGuarded(std::span<const std::string> addresses, const Settings& settings);

// Thread-safe. In a forked child it is never destroyed.
class JoinListener {
 public:
  // With `listed`, it takes an address of PLAIT_JOIN, as soon as one is free.
  static Result<std::shared_ptr<JoinListener>> Create(const Settings& settings, bool listed,
                                                      const Roster& roster, int rank);

  // Opens one if there is none.
  Result<std::string> address();
  // The numeric host of that, if it is open and on TCP.
  std::string tcp_host();

  // See JoinService.
  Reach wanted() const { return service_->wanted(); }
  std::vector<Roster::Member> Newcomers(Reach reach) const;
  void BeginEpoch(const std::string& group, const Survivors& survivors);

 private:
  JoinListener(std::shared_ptr<Node> node, Settings settings, bool listed, const JoinOffer& offer);
  Result<std::string> Listen(std::string_view address) const;
  void TakeListedAddress() PLAIT_REQUIRES(mutex_);

  const std::shared_ptr<Node> node_;
  const Settings settings_;
  const Resident<JoinService> service_;
  Mutex mutex_;
  bool seeking_ PLAIT_GUARDED_BY(mutex_);
  std::string own_host_ PLAIT_GUARDED_BY(mutex_);  // As in the roster.
  std::string address_ PLAIT_GUARDED_BY(mutex_);
  bool asked_ PLAIT_GUARDED_BY(mutex_) = false;  // Whether address() has opened that.
};

}  // namespace plait
