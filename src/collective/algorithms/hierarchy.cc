#include "collective/algorithms/hierarchy.h"

#include <algorithm>

#include "collective/algorithms/doubling.h"
#include "collective/algorithms/ring.h"
#include "collective/algorithms/tree.h"

namespace plait {
namespace {

constexpr std::size_t kMostRails = 4;
constexpr std::size_t kSmallestRail = 64 << 10;

// Where a rank is.
struct Location {
  std::size_t host = 0;
  std::size_t position = 0;
};

Location LocationOf(const Hosts& hosts, int rank) {
  for (std::size_t host = 0;; ++host) {
    const auto found = std::ranges::find(hosts[host], rank);
    if (found != hosts[host].end())
      return {host, static_cast<std::size_t>(found - hosts[host].begin())};
  }
}

// The edges of `node` in a tree of `size` whose nodes are numbered level by level.
template <typename RankOf>
Edges HeapEdges(std::size_t node, std::size_t size, std::size_t arity, RankOf rank_of) {
  Edges edges;
  if (node > 0) edges.parent = {rank_of((node - 1) / arity)};
  for (std::size_t child = arity * node + 1; child <= arity * (node + 1) && child < size; ++child) {
    edges.children.push_back(rank_of(child));
  }
  return edges;
}

// The edges of a rank in the tree of its host, whose leader is the rank at `top`, counting round.
Edges InsideEdges(const Hosts& hosts, Location own, std::size_t top) {
  const std::vector<int>& here = hosts[own.host];
  top %= here.size();
  return HeapEdges((own.position + here.size() - top) % here.size(), here.size(), kArityInHost,
                   [&](std::size_t node) { return here[(top + node) % here.size()]; });
}

// The edges of the leader of `own_host` in a star of the leaders around the rank at `centre`.
Edges StarEdges(const Hosts& hosts, std::size_t own_host, Location centre) {
  const auto leader = [&](std::size_t host) {
    return hosts[host][centre.position % hosts[host].size()];
  };
  if (own_host != centre.host) return {.parent = {leader(centre.host)}};
  Edges edges;
  for (std::size_t step = 1; step < hosts.size(); ++step)
    edges.children.push_back(leader((own_host + step) % hosts.size()));
  return edges;
}

std::size_t RailsFor(const Hosts& hosts, std::size_t bytes, std::size_t fields) {
  const std::size_t largest = std::ranges::max(hosts, {}, &std::vector<int>::size).size();
  return std::clamp<std::size_t>(bytes / (fields * kSmallestRail), 1,
                                 std::min(kMostRails, largest));
}

// A field goes `up` to the rank that finishes it, and `down` from there. `inside` is the tree of
// this rank's host, and the other two are empty unless it leads that.
std::vector<Step> FieldSteps(const Edges& inside, const Edges& up, const Edges& down,
                             std::uint32_t field) {
  const std::uint32_t up_tag = 2 * field;
  const std::uint32_t down_tag = up_tag + 1;
  // A leader takes its host's pieces without waiting for the network, so that they never pile up.
  std::vector<Step> steps;
  for (const std::vector<int>* children : {&inside.children, &up.children}) {
    if (children->empty()) continue;
    Step merge = {.sources = {steps.empty() ? kOwnInput : kOwnOutput}, .receive_tag = up_tag};
    merge.sources.insert(merge.sources.end(), children->begin(), children->end());
    steps.push_back(std::move(merge));
  }
  if (steps.empty()) steps.emplace_back();
  const bool leads = inside.parent.empty();
  steps.back().final_op = leads && up.parent.empty();
  if (!steps.back().final_op) {
    steps.back().targets = leads ? up.parent : inside.parent;
    steps.back().send_tag = up_tag;
    steps.push_back({.sources = leads ? down.parent : inside.parent, .receive_tag = down_tag});
  }
  steps.back().targets = down.children;
  steps.back().targets.insert(steps.back().targets.end(), inside.children.begin(),
                              inside.children.end());
  steps.back().send_tag = down_tag;
  return steps;
}

// The edges of a rank on the paths by which the part of `origin` reaches everybody.
Edges SpreadEdges(const Hosts& hosts, Location own, Location origin) {
  const std::size_t count = hosts.size();
  // Parts enter a host at up to kMostRails of its ranks, which so share the network's work.
  const auto gate = [&](std::size_t host) {
    const std::size_t size = hosts[host].size();
    return origin.position % kMostRails % size;
  };
  const std::vector<int>& here = hosts[own.host];
  const std::size_t start = own.host == origin.host ? origin.position : gate(own.host);
  const std::size_t previous = (own.host + count - 1) % count;
  const std::size_t next = (own.host + 1) % count;
  Edges edges;
  if (own.position != start) {
    edges.parent = {here[(own.position + here.size() - 1) % here.size()]};
  } else if (own.host != origin.host) {
    edges.parent = {hosts[previous][gate(previous)]};
  }
  if (own.position == gate(own.host) && next != origin.host)
    edges.children = {hosts[next][gate(next)]};
  if (const std::size_t after = (own.position + 1) % here.size(); after != start) {
    edges.children.push_back(here[after]);
  }
  return edges;
}

template <typename Visit>
void ForEachOrigin(const Hosts& hosts, int rank, Visit visit) {
  const Location own = LocationOf(hosts, rank);
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    for (std::size_t position = 0; position < hosts[host].size(); ++position) {
      visit(hosts[host][position], SpreadEdges(hosts, own, {host, position}));
    }
  }
}

}  // namespace

// A ring takes 2 H hops, which pays once a hop carries more than a round trip's worth of bytes.
bool HostsFormTrees(std::size_t hosts, std::size_t bytes) {
  return hosts > 4 && bytes < hosts * (std::size_t{64} << 10);
}

Lanes HierarchicalAllReduce(const Hosts& hosts, int rank, std::size_t count,
                            std::size_t element_bytes) {
  const Location own = LocationOf(hosts, rank);
  const std::size_t size = hosts.size();
  const bool trees = HostsFormTrees(size, count * element_bytes);
  const std::size_t fields = trees ? 2 : size;  // Of each rail.
  const std::size_t rails = RailsFor(hosts, count * element_bytes, fields);
  const std::size_t field_size = PartSize(count, rails * fields, element_bytes);
  Lanes lanes;
  for (std::size_t field = 0; field * field_size < count; ++field) {
    const std::size_t rail = field % rails;
    const std::size_t turn = field / rails;
    const auto leader = [&](std::size_t host) {
      return hosts[host % size][rail % hosts[host % size].size()];
    };
    const Edges inside = InsideEdges(hosts, own, rail);
    Edges up;
    Edges down;
    if (inside.parent.empty() && trees) {
      const auto mirrored = [&](std::size_t node) { return turn == 0 ? node : size - 1 - node; };
      up = down = HeapEdges(mirrored(own.host), size, 2,
                            [&](std::size_t node) { return leader(mirrored(node)); });
    } else if (inside.parent.empty()) {
      const std::size_t hops = (own.host + size - turn) % size;
      const std::vector<int> previous = {leader(own.host + size - 1)};
      const std::vector<int> next = {leader(own.host + 1)};
      if (hops > 0) up.children = previous;
      if (hops + 1 < size) up.parent = next, down.parent = previous;
      if (hops + 2 != size && size > 1) down.children = next;
    }
    const std::size_t at = field * field_size;
    lanes.push_back({std::min(field_size, count - at), at, 0, 0,
                     FieldSteps(inside, up, down, static_cast<std::uint32_t>(field))});
  }
  return lanes;
}

Lanes OneCrossingAllReduce(const Hosts& hosts, int rank, std::size_t count, std::size_t alignment) {
  const Location own = LocationOf(hosts, rank);
  const std::size_t rails = RailsFor(hosts, count * sizeof(float), hosts.size());
  const std::size_t round = rails * hosts.size() * alignment;
  const std::size_t field_size = (count + round - 1) / round * alignment;
  Lanes lanes;
  for (std::size_t field = 0, at = 0; at < count; ++field, at += field_size) {
    const Location finisher = {field / rails, field % rails};
    const Edges inside = InsideEdges(hosts, own, finisher.position);
    const Edges star = inside.parent.empty() ? StarEdges(hosts, own.host, finisher) : Edges();
    lanes.push_back({std::min(field_size, count - at), at, 0, 0,
                     FieldSteps(inside, star, star, static_cast<std::uint32_t>(field))});
  }
  return lanes;
}

Lanes OneCrossingReduceScatter(const Hosts& hosts, int rank, std::span<const std::size_t> counts) {
  const Location own = LocationOf(hosts, rank);
  Lanes lanes;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    for (std::size_t position = 0; const int owner : hosts[host]) {
      Edges edges = InsideEdges(hosts, own, position);
      if (edges.parent.empty()) {
        const Edges star = StarEdges(hosts, own.host, {host, position});
        edges.parent = star.parent;
        edges.children.insert(edges.children.end(), star.children.begin(), star.children.end());
      }
      lanes.push_back({counts[owner], 0, owner, owner == rank ? 0 : kNoPart,
                       ReduceSteps(edges, 2 * static_cast<std::uint32_t>(owner))});
      ++position;
    }
  }
  return lanes;
}

std::vector<Step> HierarchicalExchange(const Hosts& hosts, int rank) {
  const Location own = LocationOf(hosts, rank);
  const Edges inside = InsideEdges(hosts, own, 0);
  if (own.position > 0) return FieldSteps(inside, {}, {}, 0);
  std::vector<Step> steps =
      DoublingAllReduce(static_cast<int>(hosts.size()), static_cast<int>(own.host), 0)[0].steps;
  for (Step& step : steps) {
    for (int& host : step.sources) host = host < 0 ? kOwnOutput : hosts[host][0];
    for (int& host : step.targets) host = hosts[host][0];
  }
  steps.back().targets.insert(steps.back().targets.end(), inside.children.begin(),
                              inside.children.end());
  if (inside.children.empty()) return steps;
  Step merge = {.sources = inside.children};
  merge.sources.insert(merge.sources.begin(), kOwnInput);
  steps.insert(steps.begin(), std::move(merge));
  return steps;
}

Lanes HierarchicalAllGather(const Hosts& hosts, int rank, std::span<const std::size_t> counts) {
  Lanes lanes;
  ForEachOrigin(hosts, rank, [&](int origin, const Edges& edges) {
    const auto tag = static_cast<std::uint32_t>(origin);
    const Step step = {
        .sources = edges.parent, .targets = edges.children, .receive_tag = tag, .send_tag = tag};
    lanes.push_back({counts[origin], 0, 0, origin, {step}});
    if (origin == rank) lanes.back().steps.push_back({.sources = {kOwnInput}});
  });
  return lanes;
}

Lanes HierarchicalReduceScatter(const Hosts& hosts, int rank, std::span<const std::size_t> counts) {
  Lanes lanes;
  ForEachOrigin(hosts, rank, [&](int owner, const Edges& edges) {
    lanes.push_back({counts[owner], 0, owner, owner == rank ? 0 : kNoPart,
                     ReduceSteps(edges, 2 * static_cast<std::uint32_t>(owner))});
  });
  return lanes;
}

}  // namespace plait
