#include "collective/algorithms/planner.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "collective/algorithms/direct.h"
#include "collective/algorithms/doubling.h"
#include "collective/algorithms/hierarchy.h"
#include "collective/algorithms/ring.h"
#include "collective/algorithms/tree.h"
#include "tensor/compress.h"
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
      threads = topology.threads;
      window = pair ? 2 : 4;
      inline_bytes = (pair ? 64 : topology.size <= 4 ? 32 : 16) * kKiB;
      // Where ranks share cores, each further hop costs every rank a turn.
      if (topology.crowded && !pair && topology.all_pairs()) inline_bytes = 96 * kKiB;
    } else {
      piece = (pair ? 512 : 256) * kKiB;
      window = 2;
      inline_bytes = (pair ? 512 : 32) * kKiB;
    }
  }

  std::size_t piece;  // Over shared memory a window of pieces must stay in the cache.
  std::size_t threads = 1;
  std::size_t window;
  std::size_t inline_bytes;  // The most that joins a signature.
};

// For a call that only moves data. One that reduces in place has just read its output.
constexpr std::size_t kSmallestStreamedOutput = 6144 * kKiB;

// Between hosts a ring rounds a sum of halves at each hop. The direct algorithm rounds once and
// sends no more, but needs a link to every host.
constexpr int kMostHostsRoundingOnce = 64;

// What a plan depends on.
struct Task {
  static Task Of(const Topology& topology, int rank, const Call& call) {
    const CallOptions& options = *call.options;
    return {topology,
            rank,
            call.kind,
            call.subject()->dtype(),
            call.op,
            call.root,
            Subdivided(options) ? Algorithm::kRing : options.algorithm,
            call.input.Counts(),
            call.output.Counts(),
            options};
  }

  // The elements of the largest part, for the calls whose algorithm all ranks choose by size.
  std::size_t largest() const {
    const auto& side = outputs.size() > inputs.size() ? outputs : inputs;
    return side.empty() ? 0 : std::ranges::max(side);
  }

  const Topology& topology;
  int rank;
  Collective kind;
  DType dtype;
  ReduceOp op;
  int root;
  Algorithm asked;
  std::vector<std::size_t> inputs;  // Elements, by part.
  std::vector<std::size_t> outputs;
  const CallOptions& options;
};

Algorithm Select(const Task& task) {
  if (task.asked != Algorithm::kAuto) return task.asked;
  const Topology& topology = task.topology;
  const bool small = task.largest() * SizeOf(task.dtype) <= Tuning(topology).inline_bytes;
  const bool flat = topology.flat();
  const bool direct = topology.all_pairs();
  switch (task.kind) {
    case Collective::kAllReduce:
      // Between two ranks one hop moves no more than two do.
      if (!small && topology.size > 2) {
        const bool rounds_once = IsHalf(task.dtype) && Adds(task.op) &&
                                 topology.hosts == topology.size &&
                                 topology.hosts <= kMostHostsRoundingOnce;
        if (direct || rounds_once) return Algorithm::kDirect;
        const bool trees = HostsFormTrees(topology.hosts, task.largest() * SizeOf(task.dtype));
        return flat && !trees ? Algorithm::kRing : Algorithm::kHierarchical;
      }
      return topology.all_pairs() ? Algorithm::kOneShot : Algorithm::kRecursiveDoubling;
    case Collective::kBroadcast:
      return direct && (topology.shared_memory || small) ? Algorithm::kDirect : Algorithm::kTree;
    case Collective::kReduce:
      return direct ? Algorithm::kDirect : Algorithm::kTree;
    case Collective::kAllGather:
    case Collective::kReduceScatter:
      return direct ? Algorithm::kDirect : flat ? Algorithm::kRing : Algorithm::kHierarchical;
    default:
      return Algorithm::kDirect;
  }
}

Lanes AllReduceLanes(const Task& task, Algorithm algorithm) {
  const Topology& topology = task.topology;
  const std::size_t count = task.largest();
  const std::size_t element = SizeOf(task.dtype);
  switch (algorithm) {
    case Algorithm::kOneShot:
      return OneShotAllReduce(topology.size, task.rank, count);
    case Algorithm::kDirect:
      return DirectAllReduce(topology.size, task.rank, count, element);
    case Algorithm::kRecursiveDoubling:
      return DoublingAllReduce(topology.size, task.rank, count);
    case Algorithm::kHierarchical:
      return HierarchicalAllReduce(topology.RanksByHost(), task.rank, count, element);
    default:
      break;
  }
  std::vector<int> offsets = task.options.subdivision_offsets;
  if (offsets.empty()) {
    const int given = task.options.subdivisions;
    offsets = DefaultOffsets(topology,
                             given != 0 ? given : DefaultSubdivisions(topology, count * element));
  }
  return RingAllReduce(topology, task.rank, count, element, offsets);
}

Lanes AllLanes(const Task& task, Algorithm algorithm) {
  const int size = task.topology.size;
  const int rank = task.rank;
  const bool direct = algorithm == Algorithm::kDirect;
  if (size == 1) return PairwiseMoves(size, rank, task.inputs, task.outputs, 0);
  switch (task.kind) {
    case Collective::kAllReduce:
      return AllReduceLanes(task, algorithm);
    case Collective::kReduce:
      return direct ? DirectReduce(size, rank, task.largest(), task.root)
                    : TreeReduce(task.topology, rank, task.largest(), task.root);
    case Collective::kReduceScatter:
      if (direct) return DirectReduceScatter(rank, task.inputs);
      // Inside one host that is a ring.
      return HierarchicalReduceScatter(
          (algorithm == Algorithm::kRing ? Topology{.size = size} : task.topology).RanksByHost(),
          rank, task.inputs);
    case Collective::kBroadcast:
      return direct ? DirectBroadcast(size, rank, task.largest(), task.root)
                    : TreeBroadcast(task.topology, rank, task.largest(), task.root);
    case Collective::kAllGather:
      if (algorithm == Algorithm::kHierarchical) {
        return HierarchicalAllGather(task.topology.RanksByLocality(), rank, task.outputs);
      }
      return direct ? DirectAllGather(rank, task.outputs)
                    : RingAllGather(task.topology, rank, task.outputs);
    default:
      return PairwiseMoves(size, rank, task.inputs, task.outputs, task.root);
  }
}

Lanes LanesFor(const Task& task, Algorithm algorithm) {
  Lanes lanes = AllLanes(task, algorithm);
  std::erase_if(lanes, [](const Lane& lane) { return lane.count == 0; });
  return lanes;
}

bool NeedsWidening(const Task& task, Algorithm algorithm) {
  if (task.topology.size == 1 || !Reduces(task.kind) || Widened(task.dtype) == task.dtype)
    return false;
  // An integer mean is right even where the sum would not fit the type.
  if (!IsHalf(task.dtype)) return task.op == ReduceOp::kMean;
  const bool at_once = algorithm == Algorithm::kDirect || algorithm == Algorithm::kOneShot;
  return !at_once && task.op != ReduceOp::kMin && task.op != ReduceOp::kMax;
}

// Only a sum of bfloat16 can leave the range of its wide type.
Widening WideningFor(const Task& task) {
  if (task.dtype != DType::kBFloat16 || !Adds(task.op)) return {};
  return {static_cast<int>(std::bit_width(static_cast<unsigned>(task.topology.size - 1)))};
}

// For the algorithms that an all-reduce of many bytes takes between hosts.
void RoundBetweenHosts(const Task& task, Plan& plan) {
  const Topology& topology = task.topology;
  const bool ring = plan.algorithm == Algorithm::kRing;
  if (task.kind != Collective::kAllReduce || !IsHalf(task.dtype) || !Adds(task.op) ||
      topology.hosts == 1 || (!ring && plan.algorithm != Algorithm::kHierarchical)) {
    return;
  }
  // The errors then stay within a quarter of the last place of the type's largest value. A mean
  // divides them by more than their number.
  const auto roundings = static_cast<unsigned>((ring ? topology.size : topology.hosts) - 1);
  const float top = task.dtype == DType::kFloat16 ? 0x1p15F : 0x1p127F;
  plan.widening->rounded_below =
      task.op == ReduceOp::kMean ? top : top / static_cast<float>(std::bit_ceil(roundings));
  for (Lane& lane : plan.lanes) {
    for (Step& step : lane.steps) {
      step.rounds = step.gives_partial() && !step.targets.empty() &&
                    topology.host_of[step.targets[0]] != topology.host_of[task.rank];
    }
  }
}

// Of the largest elements that travel.
std::size_t ElementBytes(const Task& task, const Plan& plan) {
  return SizeOf(plan.widening ? Widened(task.dtype) : task.dtype);
}

bool LacksRoom(const Lane& lane) {
  return lane.steps[0].sources.size() > 1 && lane.output_part == kNoPart;
}

// A step that sends both ways becomes two, and the second passes on what the first has stored.
void CompressBetweenHosts(const Task& task, Lane& lane) {
  const std::vector<int>& host_of = task.topology.host_of;
  const auto remote = [&](int rank) { return host_of[rank] != host_of[task.rank]; };
  for (Step& step : std::exchange(lane.steps, {})) {
    step.compresses = !step.credit && std::ranges::any_of(step.targets, remote);
    Step inside = {.sources = {kOwnOutput}, .send_tag = step.send_tag};
    if (step.compresses) {
      std::ranges::remove_copy_if(step.targets, std::back_inserter(inside.targets), remote);
      std::erase_if(step.targets, std::not_fn(remote));
    }
    lane.steps.push_back(std::move(step));
    if (!inside.targets.empty()) lane.steps.push_back(std::move(inside));
  }
}

Plan CompressedPlan(const Task& task) {
  const Hosts hosts = task.topology.RanksByHost();
  Plan plan = {
      .algorithm = Algorithm::kHierarchical,
      .lanes = task.kind == Collective::kAllReduce
                   ? OneCrossingAllReduce(hosts, task.rank, task.largest(), kCompressedBlock)
                   : OneCrossingReduceScatter(hosts, task.rank, task.inputs),
      .piece = 256 * kKiB / sizeof(float),
      .window = 8,
      .compression = task.options.compress};
  std::erase_if(plan.lanes, [](const Lane& lane) { return lane.count == 0; });
  for (Lane& lane : plan.lanes) CompressBetweenHosts(task, lane);
  plan.in_scratch = std::ranges::any_of(plan.lanes, LacksRoom);
  return plan;
}

Plan PlanWithoutRide(const Task& task) {
  const Tuning tuning(task.topology);
  Plan plan = {.algorithm = Select(task), .threads = tuning.threads, .window = tuning.window};
  if (NeedsWidening(task, plan.algorithm)) plan.widening = WideningFor(task);
  std::size_t piece = tuning.piece;
  if (task.kind == Collective::kAllReduce && plan.algorithm == Algorithm::kHierarchical) {
    // A piece has many hops to go, and there are few lanes to fill them.
    const bool trees = HostsFormTrees(task.topology.hosts, task.largest() * SizeOf(task.dtype));
    piece = std::min(piece, (trees ? 16 : 128) * kKiB);
    plan.window = trees ? 64 : 8;
  }
  plan.piece = piece / ElementBytes(task, plan);
  plan.lanes = LanesFor(task, plan.algorithm);
  RoundBetweenHosts(task, plan);
  plan.in_scratch = plan.widening || std::ranges::any_of(plan.lanes, LacksRoom);
  const std::size_t written = std::reduce(task.outputs.begin(), task.outputs.end());
  plan.streams = !Reduces(task.kind) && written * SizeOf(task.dtype) >= kSmallestStreamedOutput;
  return plan;
}

// Both ends of a flow know its size, so each lane can decide for itself.
void InlineDirectly(const Task& task, Plan& plan) {
  const bool all_reduces = task.kind == Collective::kAllReduce;
  if (plan.widening || plan.algorithm != (all_reduces ? Algorithm::kOneShot : Algorithm::kDirect))
    return;
  const std::size_t most = Tuning(task.topology).inline_bytes / SizeOf(task.dtype);
  for (Lane& lane : std::exchange(plan.lanes, {})) {
    (lane.count <= most ? plan.inline_lanes : plan.lanes).push_back(std::move(lane));
  }
}

void InlineByDoubling(const Task& task, Plan& plan) {
  const bool gathers = task.kind == Collective::kAllGather;
  const bool doubles = gathers || task.kind == Collective::kBroadcast
                           ? task.asked == Algorithm::kAuto
                           : plan.algorithm == Algorithm::kRecursiveDoubling;
  const std::size_t count =
      gathers ? std::reduce(task.outputs.begin(), task.outputs.end()) : task.largest();
  const std::size_t element = ElementBytes(task, plan);
  if (!doubles || count == 0 || count * element > Tuning(task.topology).inline_bytes) return;
  plan.inlining = Inlining::kDoubling;
  plan.lanes.clear();
  if (!gathers) {
    plan.inline_lanes = {
        {count, 0, task.inputs.empty() ? kNoPart : 0, task.outputs.empty() ? kNoPart : 0, {}}};
  }
  for (int part = 0; gathers && part < task.topology.size; ++part) {
    if (task.outputs[part] == 0) continue;
    plan.inline_lanes.push_back({task.outputs[part], 0, part == task.rank ? 0 : kNoPart, part, {}});
  }
}

// Lent pieces need not fit the cache. And a one-shot cannot lend, since it overwrites what it
// sends, but the direct algorithm reduces in the same order.
std::shared_ptr<const Plan> PlanForMapped(const Task& task, Plan plan) {
  if (task.asked == Algorithm::kAuto && plan.algorithm == Algorithm::kOneShot) {
    plan.algorithm = Algorithm::kDirect;
    plan.lanes = LanesFor(task, plan.algorithm);
  }
  plan.piece = 256 * kKiB / ElementBytes(task, plan);
  plan.threads = 1;
  plan.window = 4;
  return std::make_shared<const Plan>(std::move(plan));
}

}  // namespace

std::span<const Algorithm> AlgorithmsFor(Collective kind) {
  using enum Algorithm;
  static constexpr std::array kAllReduces = {kRing, kDirect, kOneShot, kRecursiveDoubling,
                                             kHierarchical};
  static constexpr std::array kRooted = {kDirect, kTree};
  static constexpr std::array kWithParts = {kRing, kDirect, kHierarchical};
  static constexpr std::array kOthers = {kDirect};
  if (kind == Collective::kAllReduce) return kAllReduces;
  if (kind == Collective::kBroadcast || kind == Collective::kReduce) return kRooted;
  if (kind == Collective::kAllGather || kind == Collective::kReduceScatter) return kWithParts;
  if (Pairwise(kind)) return kOthers;
  return {};
}

Plan MakePlan(const Topology& topology, int rank, const Call& call) {
  if (call.subject() == nullptr || IsTransfer(call.kind)) return {};
  const Task task = Task::Of(topology, rank, call);
  if (Compressed(task.options) && topology.hosts > 1) return CompressedPlan(task);
  Plan plan = PlanWithoutRide(task);
  if (topology.size == 1) return plan;
  if (topology.all_pairs()) {
    InlineDirectly(task, plan);
  } else {
    InlineByDoubling(task, plan);
  }
  if (!plan.lanes.empty() && topology.shared_memory) {
    plan.if_mapped = PlanForMapped(task, plan);
  }
  return plan;
}

// Each piece costs several calls into the device's driver, and spends long on its way.
Plan MakeDevicePlan(const Topology& topology, int rank, const Call& call) {
  if (call.subject() == nullptr) return {};
  const Task task = Task::Of(topology, rank, call);
  Plan plan = PlanWithoutRide(task);
  plan.piece = 256 * kKiB / ElementBytes(task, plan);
  plan.threads = 1;
  plan.window = 8;
  return plan;
}

Plan MakeTransferPlan(const Topology& topology, bool sends, int peer, std::size_t bytes) {
  const Tuning tuning(topology);
  const Step step = sends ? Step{.targets = {peer}} : Step{.sources = {peer}};
  return {.lanes = {{bytes, 0, 0, 0, {step}}},
          .piece = tuning.piece,
          .threads = tuning.threads,
          .window = 4,
          .streams = bytes >= kSmallestStreamedOutput};
}

Plan MakeGatherPlan(const Topology& topology, int rank, std::size_t bytes) {
  return PlanWithoutRide({topology,
                          rank,
                          Collective::kAllGather,
                          DType::kBytes,
                          ReduceOp::kSum,
                          0,
                          Algorithm::kAuto,
                          {bytes},
                          std::vector(topology.size, bytes),
                          {}});
}

std::vector<Step> ExchangeSteps(const Topology& topology, int rank) {
  if (topology.size == 1) return {};
  if (!topology.flat()) return HierarchicalExchange(topology.RanksByHost(), rank);
  const Lanes lanes = topology.all_pairs() ? OneShotAllReduce(topology.size, rank, 0)
                                           : DoublingAllReduce(topology.size, rank, 0);
  return lanes[0].steps;
}

}  // namespace plait
