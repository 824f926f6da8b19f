// Turns a Unix connection into a shared-memory link. Each side sends one offer: the offset of its
// outbox, with the descriptors of its arena, its mapped heap and its doorbell.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "base/clock.h"
#include "transport/shm/link.h"

namespace plait::shm {

// Lives on the socket's scheduler. Destroying it gives up.
class Opening {
 public:
  using Done = std::function<void(Result<std::unique_ptr<Link>>)>;

  // `done` runs later, and may destroy the opening.
  static Result<std::unique_ptr<Opening>> Start(Scheduler& scheduler, std::shared_ptr<Arena> arena,
                                                std::unique_ptr<Socket> socket, Done done);

 private:
  struct PeerParts {
    SharedFileView arena;
    SharedFileView heap;
    const Outbox* outbox;
    Doorbell doorbell;
  };

  Opening(Scheduler& scheduler, std::shared_ptr<Arena> arena, std::unique_ptr<Socket> socket,
          Arena::Share share, Doorbell doorbell, Done done);
  Status SendOffer();
  Status TakeOffer();
  // Ends the opening if `step` has failed, or both offers have passed.
  void After(const Status& step);

  std::shared_ptr<Arena> arena_;
  std::unique_ptr<Socket> socket_;
  Arena::Share share_;
  Doorbell doorbell_;
  Done done_;
  bool offered_ = false;
  Duration put_off_{};
  Timer retry_;
  std::optional<PeerParts> peer_;
};

}  // namespace plait::shm
