#include "graph/collectives.h"

#include <algorithm>
#include <array>

#include "base/try.h"
#include "base/wording.h"
#include "kernels/rules.h"

namespace plait::graph {
namespace {

// Below this, sending the whole to everybody is quicker than a second round of messages.
constexpr std::size_t kLargestOneShot = 32 << 10;

class Lowering {
 public:
  Lowering(Drafter& drafter, const Edges& members, Site site)
      : drafter_(drafter), members_(members), site_(site) {}

  // Runs `op` beside each member, on that member's own value.
  Result<Edges> Each(std::string_view op, const Edges& values, const Attributes& attributes) {
    return PerMember(op, attributes, [&](std::size_t member) { return Operands{values[member]}; });
  }

  // The same on the values of all.
  Result<Edges> All(std::string_view op, const Edges& values, const Attributes& attributes = {}) {
    return PerMember(op, attributes, [&](std::size_t /*member*/) {
      return Operands(values.begin(), values.end());
    });
  }

  // The same for member i on part i of the values of all.
  Result<Edges> Parts(std::string_view op, const Edges& values, bool flat,
                      const Attributes& attributes = {}) {
    const auto count = static_cast<std::int64_t>(values.size());
    std::vector<Edges> parts(count);
    for (std::int64_t i = 0; i < count; ++i) {
      PLAIT_TRY(parts[i], Each("_part", values, {{"index", i}, {"parts", count}, {"flat", flat}}));
    }
    return PerMember(op, attributes, [&](std::size_t member) {
      return Operands(parts[member].begin(), parts[member].end());
    });
  }

 private:
  Result<Edges> PerMember(std::string_view op, const Attributes& attributes,
                          const std::function<Operands(std::size_t)>& inputs) {
    Edges results;
    for (const Edge member : members_) {
      PLAIT_TRY(const Edges outputs,
                drafter_.Op(op, inputs(results.size()), attributes, {site_, {}, member.node}));
      results.push_back(outputs[0]);
    }
    return results;
  }

  Drafter& drafter_;
  const Edges& members_;
  const Site site_;
};

}  // namespace

std::string_view NameOf(CollectiveOp collective) {
  constexpr std::array<std::string_view, 4> kNames = {"all_reduce", "all_gather", "reduce_scatter",
                                                      "all_to_all"};
  return plait::NameOf(collective, kNames);
}

Result<Edges> Collect(Drafter& drafter, CollectiveOp collective, const Edges& members, ReduceOp op,
                      Site site) {
  if (members.empty() || members.size() > kMostMembers) {
    return Invalid("it takes from 1 to {} members, not {}", kMostMembers, members.size());
  }
  std::vector<Spec> specs;
  for (const Edge member : members) specs.push_back(drafter.draft().SpecOf(member));
  PLAIT_RETURN_IF_ERROR(kernels::CheckMembersAgree(specs));
  Lowering lowering(drafter, members, site);
  // A variable is read once, and not by each of its consumers.
  Edges values = members;
  if (std::ranges::any_of(specs, &Spec::variable)) {
    PLAIT_TRY(values, lowering.Each("read", members, {}));
  }
  const Attributes reduction = {{"op", std::string(Name(op))}};
  const std::optional<Dims>& shape = specs[0].shape;
  switch (collective) {
    case CollectiveOp::kReduceScatter:
      return lowering.Parts("_reduce", values, false, reduction);
    case CollectiveOp::kAllToAll:
      return lowering.Parts("concat", values, false);
    case CollectiveOp::kAllGather:
      if (shape && shape->empty()) {
        PLAIT_TRY(values, lowering.Each("reshape", values, {{"shape", Ints{1}}}));
      }
      return lowering.All("concat", values);
    case CollectiveOp::kAllReduce:
      break;
  }
  // Where a shape is unknown, only the whole tensors can show that the members disagree.
  const bool known = std::ranges::all_of(specs, [](const Spec& spec) { return bool{spec.shape}; });
  if (!known || members.size() <= 2 ||
      kernels::Product(*shape, 0, shape->size()) * SizeOf(specs[0].dtype) <= kLargestOneShot) {
    return lowering.All("_reduce", values, reduction);
  }
  PLAIT_TRY(values, lowering.Parts("_reduce", values, true, reduction));
  PLAIT_TRY(values, lowering.All("concat", values));
  return lowering.Each("reshape", values, {{"shape", Ints(shape->begin(), shape->end())}});
}

Result<Draft> DraftCollective(CollectiveOp collective, kernels::Specs members, ReduceOp op) {
  Drafter drafter(std::string(NameOf(collective)), kernels::Registry::Shared());
  Edges arguments;
  for (const Spec& member : members) {
    PLAIT_TRY(const Edges argument, drafter.Argument(member, {}));
    arguments.push_back(argument[0]);
  }
  PLAIT_TRY(const Edges results, Collect(drafter, collective, arguments, op, {}));
  PLAIT_TRY(Draft draft, drafter.Finish(Operands(results.begin(), results.end()), {}));
  draft.is_collective = true;
  return draft;
}

}  // namespace plait::graph
