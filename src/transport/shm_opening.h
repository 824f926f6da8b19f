// Turns a Unix connection into a shared-memory link. Each side sends one offer: the offset of its
// outbox, with the descriptors of its arena, its mapped heap and its doorbell.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "transport/shm_link.h"

namespace plait::shm {

// Lives on the socket's scheduler. Destroying it gives up.
class Opening {
 public:
  using Done = std::function<void(Result<std::unique_ptr<Link>>)>;

  // Sends the offer. `done` runs later, and may destroy the opening.
  static Result<std::unique_ptr<Opening>> Start(std::shared_ptr<Arena> arena,
                                                std::unique_ptr<Socket> socket, Done done);

 private:
  Opening(std::shared_ptr<Arena> arena, std::unique_ptr<Socket> socket, Arena::Share share,
          Doorbell doorbell, Done done);
  std::optional<Result<std::unique_ptr<Link>>> TakeOffer();

  std::shared_ptr<Arena> arena_;
  std::unique_ptr<Socket> socket_;
  Arena::Share share_;
  Doorbell doorbell_;
  Done done_;
};

}  // namespace plait::shm
