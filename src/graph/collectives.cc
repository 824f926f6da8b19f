#include "graph/collectives.h"

#include <algorithm>
#include <array>

#include "base/try.h"
#include "base/wording.h"
#include "collective/validation.h"
#include "graph/drafter.h"
#include "kernels/layout.h"
#include "tensor/reduce.h"

namespace plait::graph {
namespace {

constexpr std::array<std::string_view, 4> kCollectiveNames = {"all_reduce", "all_gather",
                                                              "reduce_scatter", "all_to_all"};

// What is known of all of them, if they agree.
Result<Spec> CommonSpec(kernels::Specs members) {
  auto known = std::ranges::find_if(members, [](const Spec& it) { return it.shape.has_value(); });
  if (known == members.end()) known = members.begin();
  const auto other = std::ranges::find_if(members, [&](const Spec& member) {
    return member.dtype != known->dtype || (member.shape && member.shape != known->shape);
  });
  if (other == members.end()) return *known;
  return Status(Code::kMismatch,
                fmt::format("member {} has {}, but member {} has {}", known - members.begin(),
                            known->ToString(), other - members.begin(), other->ToString()));
}

}  // namespace

std::string_view NameOf(CollectiveOp collective) {
  return plait::NameOf(collective, kCollectiveNames);
}

Collective KindOf(CollectiveOp collective) {
  constexpr std::array kKinds = {Collective::kAllReduce, Collective::kAllGather,
                                 Collective::kReduceScatter, Collective::kAllToAll};
  return kKinds.at(static_cast<std::size_t>(collective));
}

CallOptions OptionsOf(const CollectiveCall& call) {
  return {.algorithm = call.algorithm,
          .subdivisions = call.subdivisions,
          .subdivision_offsets = call.subdivision_offsets};
}

Attributes AttributesOf(const CollectiveCall& call) {
  return {{"op", std::string(Name(call.op))},
          {"algorithm", std::string(Name(call.algorithm))},
          {"subdivisions", std::int64_t{call.subdivisions}},
          {"offsets", Ints(call.subdivision_offsets.begin(), call.subdivision_offsets.end())}};
}

Result<CollectiveCall> CallOf(const Node& node) {
  const Attributes& attributes = node.attributes;
  CollectiveCall call;
  PLAIT_TRY(call.collective, Choose<CollectiveOp>("the collective", node.op, kCollectiveNames));
  PLAIT_TRY(const std::string op, attributes.Get<std::string>("op", "sum"));
  PLAIT_TRY(call.op, ParseReduceOp(op));
  PLAIT_TRY(const std::string algorithm, attributes.Get<std::string>("algorithm", "auto"));
  PLAIT_TRY(call.algorithm, ParseAlgorithm(algorithm));
  PLAIT_TRY(const std::int64_t subdivisions, attributes.Get<std::int64_t>("subdivisions", 0));
  PLAIT_TRY(const Ints offsets, attributes.Get<Ints>("offsets", Ints()));
  call.subdivisions = static_cast<int>(subdivisions);
  call.subdivision_offsets.assign(offsets.begin(), offsets.end());
  return call;
}

Result<Spec> ResultOf(const CollectiveCall& call, const Spec& given, int members) {
  if (call.collective > CollectiveOp::kAllToAll) return Invalid("there is no such collective");
  const Collective kind = KindOf(call.collective);
  const CallOptions options = OptionsOf(call);
  PLAIT_RETURN_IF_ERROR(ValidateOptions({.kind = kind, .options = &options}));
  if (Reduces(kind) && !Supports(given.dtype, call.op))
    return Invalid("{} is not defined for {}", Name(call.op), Name(given.dtype));
  if (!given.shape || kind == Collective::kAllReduce) return given;
  const Dims& shape = *given.shape;
  if (kind == Collective::kAllGather) {
    if (shape.empty()) return Spec{given.dtype, Dims{members}};
    std::int64_t rows = 0;
    if (__builtin_mul_overflow(shape[0], members, &rows)) return Invalid("it has too many rows");
    return Spec{given.dtype, kernels::Indexed(shape, 0, {rows})};
  }
  if (shape.empty() || shape[0] % members != 0) {
    return Invalid("the shape {} cannot be cut into {} equal parts along its first axis",
                   shape.ToString(), members);
  }
  if (kind == Collective::kAllToAll) return given;
  return Spec{given.dtype, kernels::Indexed(shape, 0, {shape[0] / members})};
}

// A node before the collective and one after it hold each member's place.
Result<Edges> Drafter::Collect(const CollectiveCall& call, const Edges& members, Site site) {
  site_ = site;
  if (members.empty() || members.size() > kMostMembers) {
    return Invalid("it takes from 1 to {} members, not {}", kMostMembers, members.size());
  }
  PLAIT_RETURN_IF_ERROR(CheckRoom(2 * members.size() + 1, 0));
  const auto pass = [&](Edge edge, int beside) {
    const Edge passed = Pass(open_.back(), edge);
    draft_.notes[passed.node].beside = beside;
    return passed;
  };
  Edges given;
  std::vector<Spec> specs;
  for (const Edge member : members) {
    PLAIT_TRY(const Edge value, Use(member));
    specs.push_back(draft_.SpecOf(given.emplace_back(pass(value, member.node))));
  }
  PLAIT_TRY(const Spec common, CommonSpec(specs));
  PLAIT_TRY(const Spec result, ResultOf(call, common, static_cast<int>(members.size())));
  const int collective = Emit(open_.back(),
                              {.kind = Kind::kCollective,
                               .inputs = given,
                               .op = std::string(NameOf(call.collective)),
                               .attributes = AttributesOf(call)},
                              {std::vector(members.size(), result)});
  Edges results;
  for (const Edge output : OutputsOf(collective))
    results.push_back(pass(output, given[output.output].node));
  return results;
}

Result<Draft> DraftCollective(const CollectiveCall& call, kernels::Specs members) {
  Drafter drafter(std::string(NameOf(call.collective)), kernels::Registry::Shared());
  Edges arguments;
  for (const Spec& member : members) {
    PLAIT_TRY(const Edges argument, drafter.Argument(member, {}));
    arguments.push_back(argument[0]);
  }
  PLAIT_TRY(const Edges results, drafter.Collect(call, arguments, {}));
  PLAIT_TRY(Draft draft, drafter.Finish(Operands(results.begin(), results.end()), {}));
  draft.is_collective = true;
  return draft;
}

}  // namespace plait::graph
