// Byte streams over UCX, for InfiniBand, RoCE and the like. UCX is loaded when it is first used.
#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/network.h"

namespace plait {

// Where UCX's own TCP transport may listen. 0 is anywhere.
struct PortRange {
  int first = 0;
  int last = 0;
};

// Fails, and says what to do, if this build or this host lacks UCX.
Status CheckUcx();

// `control` is a TCP connection that has passed the handshake, and is not watched. It carries the
// two UCX addresses, and after that only shows when the peer has gone.
Result<std::unique_ptr<Link>> MakeUcxLink(std::unique_ptr<Socket> control, PortRange ports);

}  // namespace plait
