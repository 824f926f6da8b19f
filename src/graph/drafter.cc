#include "graph/drafter.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/try.h"
#include "base/wording.h"
#include "kernels/rules.h"
#include "tensor/shape.h"

namespace plait::graph {

using kernels::Access;

constexpr std::size_t kMostConstantBytes = 256 << 20;

Drafter::Drafter(std::string name, std::shared_ptr<const kernels::Registry> registry)
    : registry_(std::move(registry)) {
  draft_.name = std::move(name);
}

Result<Edge> Drafter::Visible(Edge edge) const {
  if (std::ranges::count(open_, region_of_[edge.node]) > 0) return edge;
  return Invalid("{} was made in a branch or a loop, and can leave it only as a result of that",
                 draft_.Describe(edge.node));
}

Status Drafter::CheckRoom(std::size_t nodes, int depth) {
  // Half of what a worker takes, which leaves room for the transfers.
  if (draft_.graph.nodes.size() + nodes > kMostNodes / 2) {
    return Invalid("the function has more nodes than the limit of {}", kMostNodes / 2);
  }
  const auto around = std::ranges::count_if(open_, [&](int it) { return !regions_[it].is_test; });
  draft_.depth = std::max(draft_.depth, static_cast<int>(around) - 1 + depth);
  if (draft_.depth <= kDeepestNesting) return {};
  return Invalid("branches, loops and calls nest deeper than the limit of {}", kDeepestNesting);
}

int Drafter::Request(const DeviceName& device) {
  if (device == DeviceName()) return 0;
  const auto [entry, first] = requests_.try_emplace(device.ToString(), draft_.requests.size());
  if (first) draft_.requests.push_back(device);
  return entry->second;
}

int Drafter::Append(int region, Node node, Note note) {
  node.outputs = static_cast<int>(note.outputs.size());
  if (note.site.line == 0) note.site = site_;
  draft_.graph.nodes.push_back(std::move(node));
  draft_.notes.push_back(std::move(note));
  region_of_.push_back(region);
  return static_cast<int>(region_of_.size()) - 1;
}

int Drafter::Emit(int region, Node node, Note note) {
  const auto floats = [&](Edge edge) { return draft_.graph.Floats(edge.node); };
  const int pivot = regions_[region].pivot;
  node.frame = regions_[region].frame;
  if (pivot >= 0 && node.kind == Kind::kMerge) {
    for (Edge& edge : node.inputs) edge = floats(edge) ? Pass(region, edge) : edge;
  } else if (pivot >= 0 && !node.invariant && std::ranges::all_of(node.inputs, floats)) {
    node.controls.push_back(pivot);
  }
  return Append(region, std::move(node), std::move(note));
}

Edge Drafter::Pass(int region, Edge edge, Kind kind) {
  return {Emit(region, {.kind = kind, .inputs = {edge}}, {{draft_.SpecOf(edge)}})};
}

Edge Drafter::Constant(Value value) {
  // Scalars are the same if they are equal, and arrays if they are one, as in two nested calls.
  const std::string key =
      value->shape().empty()
          ? std::string(reinterpret_cast<const char*>(value->data()), value->bytes()) +
                std::string(Name(value->dtype()))
          : fmt::format("{}", fmt::ptr(value->data()));
  const auto [entry, first] = constants_.try_emplace(key);
  if (!first) return entry->second;
  constant_bytes_ += value->bytes();
  Note note = {{{value->dtype(), value->shape()}}};
  return entry->second = {
             Append(0, {.kind = Kind::kConstant, .constant = std::move(value)}, std::move(note))};
}

int Drafter::SwitchFor(int branch, Edge edge) {
  const Region& region = regions_[branch];
  const auto [entry, first] =
      regions_[region.parent].switches.try_emplace({edge, region.predicate});
  if (first) {
    const Spec spec = draft_.SpecOf(edge);
    entry->second = Emit(region.parent, {.kind = Kind::kSwitch, .inputs = {edge, region.predicate}},
                         {{spec, spec}});
  }
  return entry->second;
}

Edge Drafter::Capture(int region, Edge edge) {
  if (region_of_[edge.node] == region) return edge;
  Region& inner = regions_[region];
  const Edge outer = Capture(inner.parent, edge);
  if (!inner.is_test) {
    return draft_.graph.Floats(outer.node) ? outer : Edge{SwitchFor(region, outer), inner.side};
  }
  const auto [entry, first] = inner.entered.try_emplace(outer);
  if (first) {
    entry->second =
        Emit(inner.parent,
             {.kind = Kind::kEnter, .invariant = true, .number = inner.frame, .inputs = {outer}},
             {{draft_.SpecOf(outer)}});
  }
  return {entry->second};
}

Drafter::Chain& Drafter::ChainOf(int region, int start) {
  Region& here = regions_[region];
  const auto [entry, first] = here.chains.try_emplace(start, Chain{{start}});
  Chain& chain = entry->second;
  if (!first || region_of_[start] == region) return chain;
  // The reads of a loop's test must all end before its next iteration.
  const Chain& outside = ChainOf(here.parent, start);
  Edge outer =
      outside.written || regions_[here.parent].is_test ? Settle(here.parent, start) : outside.end;
  if (!outside.uses.empty()) {
    chain.gate =
        Emit(here.parent, {.kind = Kind::kMerge, .inputs = {outer}}, {{draft_.SpecOf(outer)}});
    outer = {chain.gate};
  }
  if (here.is_test) chain.head = Head(region, outer, Spec(draft_.SpecOf(outer)));
  chain.end = here.is_test ? Edge{chain.head} : Edge{SwitchFor(region, outer), here.side};
  return chain;
}

Edge Drafter::Settle(int region, int start) {
  Chain& chain = ChainOf(region, start);
  if (chain.uses.empty()) return chain.end;
  chain.written = false;
  Node after = {
      .kind = Kind::kMerge, .inputs = {chain.end}, .controls = std::exchange(chain.uses, {})};
  return chain.end = {Emit(region, std::move(after), {{draft_.SpecOf(chain.end)}})};
}

int Drafter::StatefulChain(const DeviceName& device) {
  const auto [chain, first] = draft_.stateful.try_emplace(Request(device));
  if (first) {
    chain->second = Pass(0, Constant(*kernels::ValueOf(true, {}))).node;
    draft_.notes[chain->second].request = chain->first;
  }
  written_.insert(chain->second);
  return chain->second;
}

Edges Drafter::OutputsOf(int node) const {
  Edges edges(draft_.graph.nodes[node].outputs);
  for (int output = 0; Edge & edge : edges) edge = {node, output++};
  return edges;
}

Result<Edge> Drafter::Use(const Operand& operand, DType beside) {
  if (const auto* number = std::get_if<kernels::Number>(&operand)) {
    PLAIT_TRY(Value value, kernels::ValueOf(*number, beside));
    return Use(std::move(value));
  }
  const auto* value = std::get_if<Value>(&operand);
  const Edge edge = value != nullptr ? Constant(*value) : std::get<Edge>(operand);
  if (!draft_.SpecOf(edge).variable) return Capture(open_.back(), edge);
  PLAIT_TRY(const Edges read, Op("read", {edge}, {}, {site_}));
  return read[0];
}

Result<Edges> Drafter::UseAll(const Operands& operands) {
  Edges edges(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    PLAIT_TRY(edges[i], Use(operands[i]));
  }
  return edges;
}

Result<Edges> Drafter::Argument(const Spec& spec, Site site) {
  PLAIT_RETURN_IF_ERROR(CountElements(spec.dtype, spec.shape.value_or(Dims())).status());
  if (spec.dtype == DType::kBytes) return kernels::Unsupported(spec.dtype);
  const int number = static_cast<int>(draft_.arguments.size());
  if (number == kernels::kMostInputs) return Invalid("a function takes at most {}", number);
  draft_.arguments.push_back(
      Append(0, {.kind = Kind::kArgument, .number = number}, {{spec}, site}));
  return OutputsOf(draft_.arguments.back());
}

Result<Edges> Drafter::Op(std::string_view name, Operands inputs, const Attributes& attributes,
                          const Where& where) {
  site_ = where.site;
  PLAIT_RETURN_IF_ERROR(CheckRoom(1, 0));
  PLAIT_TRY(const kernels::Op* op, registry_->Find(name));
  std::vector<Spec> specs;
  PLAIT_RETURN_IF_ERROR(
      kernels::Resolve<Edge>(*op, inputs, [&](Edge edge) { return draft_.SpecOf(edge); }, specs));
  for (std::size_t i = op->access == Access::kNone ? 0 : 1; i < specs.size(); ++i) {
    specs[i].variable = false;
  }
  Note note = {.request = Request(where.device), .beside = where.beside};
  if (const Status status = op->Infer(specs, attributes, note.outputs); !status.ok()) {
    std::string given;
    for (const Operand& input : std::span(inputs).first(std::min<std::size_t>(inputs.size(), 4))) {
      const Edge* edge = std::get_if<Edge>(&input);
      given += (given.empty() ? " It was given " : ", ") +
               (edge != nullptr ? draft_.Describe(edge->node) : "a constant");
    }
    return Status(status.code(), fmt::format("{}.{}", status.message(), given));
  }

  Node node = {.inputs = Edges(inputs.size()), .op = std::string(name), .attributes = attributes};
  const bool uses_variable = !specs.empty() && specs[0].variable;
  for (std::size_t i = uses_variable ? 1 : 0; i < inputs.size(); ++i) {
    PLAIT_TRY(node.inputs[i], Use(inputs[i]));
  }
  const int region = open_.back();
  Chain* chain = nullptr;
  if (uses_variable || op->signature.stateful) {
    const int start = uses_variable
                          ? std::get<Edge>(inputs[0]).node
                          : StatefulChain(op->on_shared_state ? where.device : DeviceName());
    const bool writes = op->access != Access::kRead;
    chain = &ChainOf(region, start);
    if (writes || chain->written) Settle(region, start);
    if (writes) written_.insert(start);
    chain->written = writes;
    chain->ever_written |= writes;
    uses_variable ? void(node.inputs[0] = chain->end) : node.controls.push_back(chain->end.node);
  }
  const int index = Emit(region, std::move(node), std::move(note));
  if (chain != nullptr) chain->uses.push_back(index);
  return OutputsOf(index);
}

Status Drafter::After(Edge earlier, Edge later) {
  Node& node = draft_.graph.nodes[later.node];
  // What follows a collective stands for it on that member's device.
  const auto is_op = [&](const Node& it) {
    return it.kind == Kind::kOp ||
           (it.kind == Kind::kPass &&
            draft_.graph.nodes[it.inputs[0].node].kind == Kind::kCollective);
  };
  if (!is_op(node) || !is_op(draft_.graph.nodes[earlier.node]) ||
      region_of_[earlier.node] != region_of_[later.node]) {
    return Invalid("{} and {} are not ops of one branch or loop body",
                   draft_.Describe(earlier.node), draft_.Describe(later.node));
  }
  node.controls.push_back(earlier.node);
  return {};
}

Result<Draft> Drafter::Finish(const Operands& results, Site site) {
  site_ = site;
  if (open_.size() > 1) return Invalid("a branch or a loop is still being built");
  if (results.size() > kernels::kMostOutputs) {
    return Invalid("a function gives at most {} results", kernels::kMostOutputs);
  }
  PLAIT_TRY(const Edges edges, UseAll(results));
  if (constant_bytes_ > kMostConstantBytes) {
    return Invalid("its constants have {} bytes, above the limit of {}: upload them as tensors",
                   constant_bytes_, kMostConstantBytes);
  }
  for (const Edge edge : edges) {
    const int number = static_cast<int>(draft_.results.size());
    draft_.results.push_back(
        Emit(0, {.kind = Kind::kResult, .number = number, .inputs = {edge}}, {}));
  }
  for (const auto& [start, chain] : regions_[0].chains) {
    const bool stateful = std::ranges::any_of(
        draft_.stateful, [at = start](const auto& it) { return it.second == at; });
    if (!stateful && draft_.graph.nodes[start].kind != Kind::kArgument) continue;
    const Edge end = draft_.chain_ends[start] = Settle(0, start);
    if (written_.contains(start)) draft_.effects.push_back(end.node);
  }
  for (const int argument : draft_.arguments) {
    const Access access = draft_.SpecOf({argument}).variable ? Access::kRead : Access::kNone;
    draft_.access.push_back(written_.contains(argument) ? Access::kWrite : access);
  }
  PLAIT_TRY(draft_.order, Validate(draft_.graph, [&](int node) { return draft_.Describe(node); }));
  return std::move(draft_);
}

}  // namespace plait::graph
