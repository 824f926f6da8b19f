// The link between two members in one process. A loan is simply a pointer.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "base/mutex.h"
#include "transport/link.h"

namespace plait {

// Where the members of one process get their ends of the links between them. Thread-safe.
class LocalHub {
 public:
  // Links whose users never sleep on them need no descriptors.
  explicit LocalHub(bool may_sleep = true) : may_sleep_(may_sleep) {}

  // Once for each ordered pair. The peer need not have taken its end yet.
  Result<std::unique_ptr<Link>> Take(int rank, int peer);

  // Closes the links to `rank` whose end it never took, and all that are taken later.
  void Leave(int rank);

  struct Pair;

 private:
  const bool may_sleep_;
  Mutex mutex_;
  std::map<std::pair<int, int>, std::shared_ptr<Pair>> untaken_
      PLAIT_GUARDED_BY(mutex_);  // By the taker and its peer.
  std::set<int> left_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait
