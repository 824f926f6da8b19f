// The TCP link. On the stream a message is its header, its key and its payload, with no padding.
#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/network.h"

namespace plait {

// `socket` must not be watched.
std::unique_ptr<Link> MakeStreamLink(std::unique_ptr<Socket> socket);

}  // namespace plait
