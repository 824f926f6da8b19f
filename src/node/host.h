// The machine that this process runs on.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "node/settings.h"

namespace plait {

std::string HostName();

// Equal where Unix sockets can connect: one kernel, one network namespace and one user. It is also
// equal on virtual machines that were cloned from one snapshot, which only trying tells apart.
std::string HostId();
bool ListensHere(const std::string& unix_address);
// It differs between such clones.
std::uint64_t HashOfAddresses();
// Both in one, for a process that cannot try: equal only on one host.
std::string HostIdWith(const std::string& host_id, std::uint64_t hash_of_addresses);

// The address of that host. Empty if it has none.
std::string NumericHost(const std::string& host);

// Calls `listen` with a TCP address on `host` for each port of PLAIT_PORTS, until it succeeds.
Result<std::string> ListenOnFreePort(
    std::string_view host, const Settings& settings,
    const std::function<Result<std::string>(std::string_view)>& listen);

}  // namespace plait
