// Who is in the job, and how each pair of members is linked. The same on every rank.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "node/locality.h"
#include "node/settings.h"

namespace plait {

enum class LinkKind : std::uint8_t { kInProcess, kShm, kTcp };

struct Roster {
  struct Member {
    std::string Encode() const;
    static std::optional<Member> Decode(std::string_view bytes);

    std::string host_name;
    int pid = 0;
    int host = 0;  // Equal for members that can share memory.
    int task = 0;  // Equal for the devices of one process, which have adjacent ranks.
    Transport transport = Transport::kAuto;
    std::string unix_address;
    std::string tcp_address;  // Empty in a job that needs no TCP.
    int global_rank = 0;      // In the group that the job began with, or the next for a newcomer.
    bool ucx = false;         // Its links that would be TCP go over UCX.
    Locality locality;
    std::string host_id;  // By which a newcomer finds its `host`.
  };

  int size() const { return static_cast<int>(members.size()); }

  LinkKind KindBetween(int a, int b) const {
    const Member& x = members[a];
    const Member& y = members[b];
    if (x.host != y.host || x.transport == Transport::kTcp || y.transport == Transport::kTcp) {
      return LinkKind::kTcp;
    }
    return x.task == y.task && x.transport == Transport::kAuto ? LinkKind::kInProcess
                                                               : LinkKind::kShm;
  }

  const std::string& AddressOf(int rank, int seen_from) const {
    return KindBetween(rank, seen_from) == LinkKind::kTcp ? members[rank].tcp_address
                                                          : members[rank].unix_address;
  }

  // "rank 2 (host b, pid 4411)", where `shown` is its rank in the group that is meant.
  std::string Describe(int rank, int shown) const {
    const Member& member = members[rank];
    return fmt::format(
        "rank {} ({}host {}, pid {})", shown,
        shown == member.global_rank ? "" : fmt::format("global rank {}, ", member.global_rank),
        member.host_name, member.pid);
  }
  std::string Describe(int rank) const { return Describe(rank, rank); }

  std::vector<Member> members;
  // Whether the first host has more members than cores. It may change speed, and never a result.
  bool crowded = false;
  int threads = 1;  // That the first member may use for large copies. The same holds for this.
  std::string secret;
  // Goes into the handshake with the secret. It keeps out of a group of survivors a dropped rank
  // that dials a port which the group has taken over.
  std::string epoch;
  int global_ranks_used = 0;  // Also by those who have gone. It is 0 until the members change.
};

}  // namespace plait
