#include "collective/planner.h"

#include <array>

#include "collective/direct.h"
#include "collective/doubling.h"
#include "collective/ring.h"
#include "collective/tree.h"
#include "tensor/reduce.h"
#include "transport/link.h"

namespace plait {
namespace {

constexpr std::size_t kKiB = 1024;

// The sizes were measured with `./dev bench`. All ranks must use the same, so changing one changes
// the protocol version.
struct Tuning {
  explicit Tuning(const Topology& topology) {
    const bool pair = topology.size == 2;
    if (topology.shared_memory) {
      piece = 64 * kKiB;
      window = pair ? 2 : 4;
      ride = (pair ? 64 : topology.size <= 4 ? 32 : 16) * kKiB;
    } else {
      piece = (pair ? 512 : 256) * kKiB;
      window = 2;
      ride = (pair ? 512 : 32) * kKiB;
    }
  }

  std::size_t piece;  // Over shared memory a window of pieces must stay in the cache.
  std::size_t window;
  std::size_t ride;  // The most that joins a signature.
};

Algorithm Select(const Topology& topology, Collective kind, std::size_t bytes) {
  const Tuning tuning(topology);
  // Where hosts have several ranks, direct sends would cross the network more than once.
  const bool flat = topology.hosts == 1 || topology.hosts == topology.size;
  const bool direct = topology.all_pairs() && (flat || bytes <= tuning.ride);
  switch (kind) {
    case Collective::kAllReduce:
      // Between two ranks one hop moves no more than two do.
      if (bytes > tuning.ride && topology.size > 2)
        return direct ? Algorithm::kDirect : Algorithm::kRing;
      return topology.all_pairs() ? Algorithm::kOneShot : Algorithm::kRecursiveDoubling;
    case Collective::kBroadcast:
      return direct && (topology.shared_memory || bytes <= tuning.ride) ? Algorithm::kDirect
                                                                        : Algorithm::kTree;
    default:
      return direct ? Algorithm::kDirect : Algorithm::kRing;
  }
}

Lanes AllReduceLanes(const Topology& topology, int rank, const Signature& call, Algorithm algorithm,
                     const CallOptions& options) {
  const std::size_t element = SizeOf(call.dtype);
  switch (algorithm) {
    case Algorithm::kOneShot:
      return OneShotAllReduce(topology.size, rank, call.count);
    case Algorithm::kDirect:
      return DirectAllReduce(topology.size, rank, call.count, element);
    case Algorithm::kRecursiveDoubling:
      return DoublingAllReduce(topology.size, rank, call.count);
    default:
      break;
  }
  std::vector<int> offsets = options.subdivision_offsets;
  if (offsets.empty()) {
    offsets = DefaultOffsets(topology, options.subdivisions != 0
                                           ? options.subdivisions
                                           : DefaultSubdivisions(topology, call.count * element));
  }
  return RingAllReduce(topology, rank, call.count, element, offsets);
}

Lanes LanesFor(const Topology& topology, int rank, const Signature& call, Algorithm algorithm,
               const CallOptions& options) {
  const bool direct = algorithm == Algorithm::kDirect;
  switch (call.kind) {
    case Collective::kAllReduce:
      return AllReduceLanes(topology, rank, call, algorithm, options);
    case Collective::kBroadcast:
      return direct ? DirectBroadcast(topology.size, rank, call.count, call.root)
                    : TreeBroadcast(topology, rank, call.count, call.root);
    default:
      return direct ? DirectAllGather(topology.size, rank, call.count)
                    : RingAllGather(topology.size, rank, call.count);
  }
}

Ride ChooseRide(const Topology& topology, const Signature& call, const Plan& plan) {
  const bool reduces = call.kind == Collective::kAllReduce;
  std::size_t bytes = call.count * SizeOf(plan.widened ? Widened(call.dtype) : call.dtype);
  if (!topology.all_pairs() && call.kind == Collective::kAllGather) bytes *= topology.size;
  if (bytes > Tuning(topology).ride) return Ride::kNone;
  if (topology.all_pairs()) {
    const bool one_hop = plan.algorithm == (reduces ? Algorithm::kOneShot : Algorithm::kDirect);
    return one_hop && !plan.widened ? Ride::kDirect : Ride::kNone;
  }
  const bool doubles = reduces ? plan.algorithm == Algorithm::kRecursiveDoubling
                               : call.algorithm == Algorithm::kAuto;
  return doubles ? Ride::kDoubling : Ride::kNone;
}

Plan PlanWithoutRide(const Topology& topology, int rank, const Signature& call,
                     const CallOptions& options) {
  const Tuning tuning(topology);
  Plan plan = {.algorithm = call.algorithm, .window = tuning.window};
  if (plan.algorithm == Algorithm::kAuto) {
    plan.algorithm = Select(topology, call.kind, call.count * SizeOf(call.dtype));
  }
  // An integer mean is right even where the sum would not fit the type.
  plan.widened = topology.size > 1 && Widened(call.dtype) != call.dtype &&
                 (IsHalf(call.dtype) ? plan.algorithm == Algorithm::kRecursiveDoubling
                                     : call.op == ReduceOp::kMean);
  plan.piece = tuning.piece / SizeOf(plan.widened ? Widened(call.dtype) : call.dtype);
  if (call.count == 0) return plan;
  if (topology.size > 1) {
    plan.lanes = LanesFor(topology, rank, call, plan.algorithm, options);
  } else if (call.kind != Collective::kBroadcast) {
    plan.lanes = {{call.count, 0, 0, {{.sources = {kOwnInput}}}}};
  }
  return plan;
}

// Lent pieces need not fit the cache. And a one-shot cannot lend, since it overwrites what it
// sends, but the direct algorithm reduces in the same order.
std::shared_ptr<const Plan> PlanForMapped(const Topology& topology, int rank, const Signature& call,
                                          Plan plan) {
  if (call.algorithm == Algorithm::kAuto && plan.algorithm == Algorithm::kOneShot) {
    plan.algorithm = Algorithm::kDirect;
    plan.lanes = LanesFor(topology, rank, call, plan.algorithm, {});
  }
  plan.piece = 256 * kKiB / SizeOf(call.dtype);
  plan.window = 4;
  return std::make_shared<const Plan>(std::move(plan));
}

}  // namespace

std::span<const Algorithm> AlgorithmsFor(Collective kind) {
  using enum Algorithm;
  static constexpr std::array kReductions = {kRing, kDirect, kOneShot, kRecursiveDoubling};
  static constexpr std::array kBroadcasts = {kDirect, kTree};
  static constexpr std::array kGathers = {kRing, kDirect};
  switch (kind) {
    case Collective::kAllReduce:
      return kReductions;
    case Collective::kBroadcast:
      return kBroadcasts;
    case Collective::kAllGather:
      return kGathers;
    default:
      return {};
  }
}

Plan MakePlan(const Topology& topology, int rank, const Signature& signature,
              const CallOptions& options) {
  Plan plan = PlanWithoutRide(topology, rank, signature, options);
  if (topology.size == 1 || plan.lanes.empty()) return plan;
  plan.ride = ChooseRide(topology, signature, plan);
  if (plan.ride == Ride::kDoubling) {
    const std::size_t at = signature.kind == Collective::kAllGather ? rank * signature.count : 0;
    plan.lanes = {{signature.count, 0, at, {}}};
  }
  if (plan.ride == Ride::kNone && topology.shared_memory && !plan.widened) {
    plan.if_mapped = PlanForMapped(topology, rank, signature, plan);
  }
  return plan;
}

Plan MakeGatherPlan(const Topology& topology, int rank, std::size_t bytes) {
  return PlanWithoutRide(topology, rank, {.count = bytes, .kind = Collective::kAllGather}, {});
}

std::size_t ExpressBytes(const Topology& topology) {
  const bool fits = topology.size > 1 && topology.shared_memory && topology.all_pairs();
  return fits ? Tuning(topology).ride : 0;
}

std::vector<Step> ExchangeSteps(const Topology& topology, int rank) {
  if (topology.size == 1) return {};
  const Lanes lanes = topology.all_pairs() ? OneShotAllReduce(topology.size, rank, 0)
                                           : DoublingAllReduce(topology.size, rank, 0);
  return lanes[0].steps;
}

}  // namespace plait
