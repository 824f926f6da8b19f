// The link between two processes on one host. See layout.h for the memory.
#pragma once

#include <memory>

#include "base/fd.h"
#include "tensor/shared_file.h"
#include "transport/link.h"
#include "transport/network.h"
#include "transport/shm/arena.h"

namespace plait::shm {

struct LinkParts {
  std::unique_ptr<Socket> socket;  // Silent from here on: it only shows that the peer has gone.
  std::shared_ptr<Arena> arena;
  Arena::Share share;
  Doorbell doorbell;
  SharedFileView peer_arena;
  SharedFileView peer_heap;
  const Outbox* peer_outbox;
  Doorbell peer_doorbell;
};

std::unique_ptr<Link> MakeLink(LinkParts parts);

}  // namespace plait::shm
