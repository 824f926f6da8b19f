// One member's part in a collective among devices: a keyed call of the collective executor, whose
// links are a circuit's.
//
// Each call has an executor to itself, so nothing of it outlasts its step. Members tell each other
// of no failure and keep no deadline, since their client does both for the whole step.
#pragma once

#include "graph/graph.h"
#include "kernels/compute.h"
#include "membership/roster.h"
#include "plait/operand.h"
#include "rendezvous/channel.h"

namespace plait::dataflow {

// A node's place in its collective. Immutable.
struct Participation {
  static Result<std::shared_ptr<const Participation>> Of(const graph::Node& node);

  CollectiveCall call;
  int rank = 0;
  std::vector<std::uint64_t> peers;  // By rank: the incarnation of its worker.
  int members_here = 0;
  std::shared_ptr<const Roster> roster;
};

// A step's way to other workers.
struct Peers {
  std::function<Result<rendezvous::Channel*>(std::uint64_t)> channel_to;  // By incarnation.
  std::function<void()> wake;  // Has the channels polled.
};

struct CollectiveSetting {
  Scheduler& scheduler;
  kernels::Compute& compute;
  const kernels::Device& device;
  const Peers& peers;
  rendezvous::CircuitName name;
  std::uint64_t& messages;  // Counts those to other workers.
};

// `input` may be dead, and is otherwise where the device keeps it. `done` runs once, later, unless
// this fails. It must keep alive what the setting and the participation refer to.
Status StartCollective(const CollectiveSetting& setting, const Participation& participation,
                       rendezvous::Circuit& circuit, Value input,
                       std::function<void(Result<Value>)> done);

}  // namespace plait::dataflow
