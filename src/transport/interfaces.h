// This host's network interfaces, and the choice of the address that it gives to others.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "plait/status.h"

namespace plait {

struct Interface {
  std::string name;
  std::string host;  // One of its addresses.
};

// Those that are up, IPv4 first. Link-local addresses mean nothing to another host.
std::vector<Interface> Interfaces();

// `list` has names or prefixes with commas between, in order of preference. A name that exists is
// no prefix. A ^ excludes the entry that it begins, and all that follow. `variable` is for errors.
Result<std::vector<Interface>> SelectInterfaces(std::string_view variable, std::string_view list,
                                                const std::vector<Interface>& all);

bool IsLoopback(std::string_view numeric_host);
// Loopback, or the address of an interface.
bool IsOwnHost(std::string_view numeric_host);

// The numeric address at which other hosts can reach this one: that which leads to `toward` if it
// is among `allowed`, else the first of those, preferring its family. Empty `allowed` is any.
Result<std::string> OutwardHost(const std::vector<Interface>& allowed, std::string_view toward);

}  // namespace plait
