// Turns a connection that has passed the handshake into a link, for ranks and workers alike.
#pragma once

#include "transport/shm/opening.h"
#include "transport/ucx/link.h"

namespace plait {

enum class Medium : std::uint8_t { kSharedMemory, kSocket, kUcx };

// `done` runs once: before this returns null, or else later, unless the result is destroyed first.
// Shared memory comes from `arena`, which is made if it is null.
std::unique_ptr<shm::Opening> OpenLink(Scheduler& scheduler, std::unique_ptr<Socket> socket,
                                       Medium medium, PortRange ucx_ports,
                                       std::shared_ptr<shm::Arena>& arena,
                                       const shm::Opening::Done& done);

}  // namespace plait
