// The link over TCP, TLS or UCX. On the stream a message is its header, its key and its payload,
// with no padding.
#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/network.h"

namespace plait {

// A socket must not be watched. `kind` must last.
std::unique_ptr<Link> MakeStreamLink(std::unique_ptr<ByteStream> socket,
                                     std::string_view kind = "tcp");

}  // namespace plait
