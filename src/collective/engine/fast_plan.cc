#include "collective/engine/fast_plan.h"

#include <algorithm>

#include "collective/engine/group_state.h"
#include "collective/engine/staging.h"
#include "collective/validation.h"

namespace plait {
namespace {

constexpr std::size_t kMostFastPlans = 16;

bool IsWholeAndPlain(const Side& side) {
  return !side || (!side.listed && side.counts.empty() && IsPlain(side.tensors[0]));
}

// What validation and staging look at, beyond the key.
bool HasPlainTensors(const Call& call) {
  if (!IsWholeAndPlain(call.input)) return false;
  if (!call.output) return true;
  const Tensor& output = call.output.tensors[0];
  if (call.in_place())
    return call.input.parts == 1 && call.output.parts == 1 && !output.read_only();
  if (!IsWholeAndPlain(call.output) || output.read_only()) return false;
  if (!call.input) return true;
  const Tensor& input = call.input.tensors[0];
  return input.dtype() == output.dtype() && input.type_name() == output.type_name() &&
         (input.data() + input.bytes() <= output.data() ||
          output.data() + output.bytes() <= input.data());
}

void Compile(const GroupState& group, const Call& call, FastPlan& fast) {
  const std::size_t element = SizeOf(fast.signature.dtype);
  const auto offset = [&](const Side& side, int part, std::size_t at) {
    return side && part != kNoPart ? (part * side.CountOf(0) + at) * element : 0;
  };
  for (const int rank : group.pattern.peers) fast.flows.push_back({rank});
  const auto flow = [&](int rank) -> auto& { return fast.flows[group.pattern.SlotOf(rank)]; };
  for (const Lane& lane : fast.plan->inline_lanes) {
    const std::size_t input_at = offset(call.input, lane.input_part, lane.at);
    for (const int rank : lane.steps[0].targets) {
      flow(rank).send_at = input_at;
      flow(rank).send_bytes = lane.count * element;
    }
    for (const Step& step : lane.steps) {
      if (step.sources.empty() || step.credit) continue;
      for (const int rank : step.sources) {
        if (rank >= 0) flow(rank).receive_bytes = lane.count * element;
      }
      fast.stores.push_back(
          {&step, input_at, offset(call.output, lane.output_part, lane.at), lane.count});
    }
  }
}

}  // namespace

bool HasPlainOptions(const Call& call) {
  const CallOptions& options = *call.options;
  return options.key.empty() && options.algorithm == Algorithm::kAuto && !Subdivided(options) &&
         !Compressed(options) && !options.residual && !options.cancellation &&
         (!options.timeout || *options.timeout > Duration::zero());
}

bool IsPlain(const Tensor& tensor) {
  return tensor.status().ok() && tensor.dtype() != DType::kBytes &&
         tensor.accelerator() == nullptr && NeedsNoStaging(tensor);
}

const FastPlan* FastPlans::Find(GroupState& group, const Call& call) {
  if (!HasPlainOptions(call) || call.same_shapes || !HasPlainTensors(call)) return nullptr;
  const Tensor* subject = call.subject();
  if (subject != nullptr && subject->bytes() > kLongestPayload * group.size()) return nullptr;
  const FastPlan::Key key = {call.input ? call.input.tensors[0].count() : 0,
                             call.output ? call.output.tensors[0].count() : 0,
                             call.root,
                             call.kind,
                             subject != nullptr ? subject->dtype() : DType::kBytes,
                             call.op};
  const auto found = std::ranges::find(plans_, key, &FastPlan::key);
  const FastPlan* fast = found != plans_.end() ? &*found : Add(group, call, key);
  return fast->plan ? fast : nullptr;
}

const FastPlan* FastPlans::Add(GroupState& group, const Call& call, const FastPlan::Key& key) {
  FastPlan fast = {key};
  if (Validate(call, group.rank, group.size()).ok()) {
    fast.signature = Sign(call, group.rank, group.size());
    fast.plan = group.PlanFor(fast.signature, call, false);
    fast.plan->lanes.empty() ? Compile(group, call, fast) : fast.plan.reset();
  }
  if (plans_.size() < kMostFastPlans) plans_.emplace_back();
  return &(plans_[made_++ % kMostFastPlans] = std::move(fast));
}

}  // namespace plait
