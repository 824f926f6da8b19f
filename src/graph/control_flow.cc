// The Drafter's branches, loops and nested calls.

#include <algorithm>

#include "base/try.h"
#include "base/wording.h"
#include "graph/drafter.h"
#include "kernels/rules.h"

namespace plait::graph {

Result<Edge> Drafter::UsePredicate(const Operand& operand) {
  PLAIT_TRY(const Edge edge, Use(operand));
  const Spec& spec = draft_.SpecOf(edge);
  if (spec.dtype == DType::kBool &&
      (!spec.shape || kernels::Product(*spec.shape, 0, spec.shape->size()) == 1)) {
    return edge;
  }
  return Invalid("the predicate must be one bool, but {} is {}", draft_.Describe(edge.node),
                 spec.ToString());
}

Result<Edges> Drafter::Switch(const Operands& value_and_predicate, Site site) {
  site_ = site;
  PLAIT_RETURN_IF_ERROR(CheckRoom(1, 0));
  PLAIT_TRY(const Edge value, Use(value_and_predicate[0]));
  PLAIT_TRY(const Edge predicate, UsePredicate(value_and_predicate[1]));
  const Spec spec = draft_.SpecOf(value);
  return OutputsOf(
      Emit(open_.back(), {.kind = Kind::kSwitch, .inputs = {value, predicate}}, {{spec, spec}}));
}

Result<Edges> Drafter::Join(const Edges& values, int outputs) {
  Note note = {{draft_.SpecOf(values[0]), {DType::kInt32, Dims()}}};
  note.outputs.resize(outputs);
  for (const Edge edge : values) {
    const Spec& spec = draft_.SpecOf(edge);
    if (spec.dtype != note.outputs[0].dtype) {
      return Invalid("{} is {}, but {} is {}", draft_.Describe(values[0].node),
                     Name(note.outputs[0].dtype), draft_.Describe(edge.node), Name(spec.dtype));
    }
    if (spec.shape != note.outputs[0].shape) note.outputs[0].shape.reset();
  }
  return OutputsOf(Emit(open_.back(), {.kind = Kind::kMerge, .inputs = values}, std::move(note)));
}

Result<Edges> Drafter::Merge(const Operands& values, Site site) {
  site_ = site;
  PLAIT_RETURN_IF_ERROR(CheckRoom(1, 0));
  if (values.empty()) return Invalid("it needs at least one value");
  PLAIT_TRY(const Edges edges, UseAll(values));
  return Join(edges, 2);
}

// As a use, and not as the chain's new end: a dead predicate must not kill what comes later.
void Drafter::Rejoin(int start, Edge end, bool writes, std::initializer_list<int> gates) {
  Chain& chain = ChainOf(open_.back(), start);
  for (const int gate : gates) {
    if (writes && gate >= 0) draft_.graph.nodes[gate].controls = chain.uses;
  }
  if (writes) chain.uses.clear();
  chain.uses.push_back(end.node);
  chain.written = writes;
  chain.ever_written |= writes;
}

int Drafter::OpenBranch(Edge predicate, int side) {
  const int parent = open_.back();
  const int branch = static_cast<int>(regions_.size());
  regions_.push_back(
      {.parent = parent, .frame = regions_[parent].frame, .predicate = predicate, .side = side});
  regions_.back().pivot = Pass(branch, {SwitchFor(branch, predicate), side}).node;
  open_.push_back(branch);
  return branch;
}

Result<Edges> Drafter::Cond(const Operand& predicate, const Branch& if_true, const Branch& if_false,
                            Site site) {
  site_ = site;
  PLAIT_RETURN_IF_ERROR(CheckRoom(1, 1));
  PLAIT_TRY(const Edge decision, UsePredicate(predicate));
  std::array<int, 2> branches = {};
  std::array<Operands, 2> given;
  for (const int side : {1, 0}) {
    branches.at(side) = OpenBranch(decision, side);
    PLAIT_TRY(given.at(side), side == 1 ? if_true() : if_false());
    site_ = site;
    open_.pop_back();
  }
  if (given[0].size() != given[1].size()) {
    return Invalid("the true branch gives {} values, but the false one {}", given[1].size(),
                   given[0].size());
  }
  Edges results;
  for (std::size_t i = 0; i < given[0].size(); ++i) {
    // A plain number goes last, and takes the type of the other branch's value.
    const int first = std::holds_alternative<kernels::Number>(given[0][i]) ? 1 : 0;
    Edges both;
    for (const int side : {first, 1 - first}) {
      open_.push_back(branches.at(side));
      PLAIT_TRY(const Edge edge, Use(given.at(side)[i],
                                     both.empty() ? DType::kBytes : draft_.SpecOf(both[0]).dtype));
      both.push_back(draft_.graph.Floats(edge.node) ? Pass(open_.back(), edge) : edge);
      open_.pop_back();
    }
    const Result<Edges> merged = Join(both, 1);
    if (!merged.ok()) return merged.status().WithContext("the branches disagree");
    results.push_back((*merged)[0]);
  }
  std::set<int> touched;
  for (const int branch : branches) {
    for (const auto& [start, chain] : regions_[branch].chains) {
      if (region_of_[start] != branch) touched.insert(start);
    }
  }
  for (const int start : touched) {
    PLAIT_TRY(const Edges end, Join({Settle(branches[0], start), Settle(branches[1], start)}, 1));
    const Chain& no = ChainOf(branches[0], start);
    const Chain& yes = ChainOf(branches[1], start);
    Rejoin(start, end[0], no.ever_written || yes.ever_written, {no.gate, yes.gate});
  }
  return results;
}

// The back edge is filled in by CloseLoop.
int Drafter::Head(int test, Edge initial, const Spec& spec) {
  const Region& region = regions_[test];
  const int enter = Emit(
      region.parent, {.kind = Kind::kEnter, .number = region.frame, .inputs = {initial}}, {{spec}});
  return Append(test, {.kind = Kind::kMerge, .frame = region.frame, .inputs = {{enter}, {enter}}},
                {{spec}});
}

// Gives the value that leaves the loop.
Edge Drafter::CloseLoop(int body, int head, Edge at_test, Edge next) {
  const Edge back = Pass(body, next, Kind::kNextIteration);
  draft_.graph.nodes[head].inputs[1] = back;
  const int test = regions_[body].parent;
  const Edge exit = Pass(test, {SwitchFor(body, at_test), 0}, Kind::kExit);
  region_of_[exit.node] = regions_[test].parent;
  return exit;
}

Result<Edges> Drafter::While(const Loop& loop, const Operands& initial, const Where& where) {
  site_ = where.site;
  PLAIT_RETURN_IF_ERROR(CheckRoom(1, 1));
  // A loop over nothing but variables still needs a value that starts each iteration.
  PLAIT_TRY(const Edges starts,
            UseAll(initial.empty() ? Operands{kernels::Number(true)} : initial));
  const int test = static_cast<int>(regions_.size());
  std::vector<Frame>& frames = draft_.graph.frames;
  regions_.push_back(
      {.parent = open_.back(), .frame = static_cast<int>(frames.size()), .is_test = true});
  frames.push_back({regions_[open_.back()].frame, loop.parallel_iterations});
  Edges heads;
  for (const Edge start : starts) {
    Spec spec = draft_.SpecOf(start);
    if (loop.varying_shapes) spec.shape.reset();
    heads.push_back({Head(test, start, spec)});
  }
  regions_[test].pivot = heads[0].node;
  const Edges values = initial.empty() ? Edges() : heads;

  open_.push_back(test);
  PLAIT_TRY(const Operands tested, loop.test(values));
  site_ = where.site;
  PLAIT_TRY(const Edge decision, UsePredicate(tested[0]));
  const int body = OpenBranch(Pass(test, decision, Kind::kPredicate), 1);
  PLAIT_TRY(Operands next, loop.body(values));
  site_ = where.site;
  if (next.size() != values.size()) {
    return Invalid("the loop has {} values, but its body gives {}", values.size(), next.size());
  }
  if (initial.empty()) next = {heads[0]};

  Edges results;
  for (std::size_t i = 0; i < heads.size(); ++i) {
    const Spec before = draft_.SpecOf(heads[i]);
    PLAIT_TRY(const Edge edge, Use(next[i], before.dtype));
    const Spec after = draft_.SpecOf(edge);
    if (after.dtype != before.dtype || (before.shape && after.shape != before.shape)) {
      return Invalid("value {} of the loop is {}, but the body's {} makes it {}{}", i,
                     before.ToString(), draft_.Describe(edge.node), after.ToString(),
                     after.dtype == before.dtype ? ", which needs varying_shapes" : "");
    }
    // Between iterations, a value stays where the body has made it.
    const int request = draft_.notes[edge.node].request;
    draft_.notes[heads[i].node].request = request != 0 ? request : Request(where.device);
    results.push_back(CloseLoop(body, heads[i].node, heads[i], edge));
  }
  open_.resize(open_.size() - 2);
  for (const auto& [start, chain] : regions_[test].chains) {
    if (chain.head < 0) continue;
    const Edge exit = CloseLoop(body, chain.head, Settle(test, start), Settle(body, start));
    Rejoin(start, exit, chain.ever_written || ChainOf(body, start).ever_written, {chain.gate});
  }
  results.resize(values.size());
  return results;
}

// The callee's nodes are copied in. So each call has frames and transfers of its own, and is placed
// and fused with its caller.
Result<Edges> Drafter::Call(const Draft& callee, const Operands& arguments, const Where& where) {
  site_ = where.site;
  const Graph& graph = callee.graph;
  PLAIT_RETURN_IF_ERROR(CheckRoom(graph.nodes.size(), 1 + callee.depth));
  PLAIT_RETURN_IF_ERROR(callee.CheckArity(arguments.size()));
  const int region = open_.back();
  std::map<int, Edge> bound;  // The callee's nodes that stand for values of ours.
  std::map<int, int> chains;  // Ours, to the callee's.
  for (const auto& [request, start] : callee.stateful)
    chains[StatefulChain(callee.requests[request])] = start;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const int parameter = callee.arguments[i];
    const Spec& wanted = callee.SpecOf({parameter});
    const Edge* given = std::get_if<Edge>(&arguments[i]);
    if (wanted.variable && given != nullptr && draft_.SpecOf(*given).variable) {
      if (!chains.emplace(given->node, parameter).second) return SameVariableTwice();
      if (callee.access[i] == kernels::Access::kWrite) written_.insert(given->node);
      bound[parameter] = *given;
    } else {
      PLAIT_TRY(bound[parameter], Use(arguments[i], wanted.dtype));
    }
    PLAIT_RETURN_IF_ERROR(callee.CheckArgument(i, draft_.SpecOf(bound[parameter])));
  }
  const auto writes = [&](int theirs) {
    return graph.nodes[theirs].kind != Kind::kArgument ||
           callee.access[graph.nodes[theirs].number] == kernels::Access::kWrite;
  };
  for (const auto& [ours, theirs] : chains) {
    const Chain& chain = ChainOf(region, ours);
    bound[theirs] = writes(theirs) || chain.written ? Settle(region, ours) : chain.end;
  }

  const int first_frame = static_cast<int>(draft_.graph.frames.size()) - 1;
  const auto frame_of = [&](int frame) {
    return frame == 0 ? regions_[region].frame : first_frame + frame;
  };
  for (const auto [parent, limit] : std::span(graph.frames).subspan(1)) {
    draft_.graph.frames.push_back({frame_of(parent), limit});
  }
  const int first_scope = static_cast<int>(draft_.scopes.size());
  for (const std::string& scope : callee.scopes) {
    draft_.scopes.push_back(callee.Title() + ": " + scope);
  }

  std::vector<Edge> copies(graph.nodes.size());
  const auto copy_of = [&](Edge edge) {
    return Edge{copies[edge.node].node, copies[edge.node].output + edge.output};
  };
  for (const int index : callee.order) {
    Node node = graph.nodes[index];
    for (Edge& edge : node.inputs) edge = copy_of(edge);
    for (int& control : node.controls) control = copies[control].node;
    if (const auto value = bound.find(index); value != bound.end()) {
      copies[index] = value->second;
    } else if (node.kind == Kind::kConstant) {
      copies[index] = Capture(region, Constant(node.constant));
    } else if (node.kind == Kind::kResult) {
      // A constant must not outlive a branch that does not run, so it gets a node here.
      const bool floats = draft_.graph.Floats(node.inputs[0].node);
      const bool switched = region_of_[node.inputs[0].node] != region;
      copies[index] = floats || switched ? Pass(region, node.inputs[0]) : node.inputs[0];
    } else {
      Note note = callee.notes[index];
      note.request = Request(callee.requests[note.request]);
      note.within = Request(callee.requests[note.within].Within(where.device));
      note.scope += first_scope;
      note.beside = -1;
      if (node.kind == Kind::kEnter) node.number = frame_of(node.number);
      const bool outermost = node.frame == 0;
      node.frame = frame_of(node.frame);
      copies[index] = {outermost ? Emit(region, std::move(node), std::move(note))
                                 : Append(region, std::move(node), std::move(note))};
    }
  }
  // These two may point at nodes that come later in the order.
  for (int index = 0; const Node& node : graph.nodes) {
    const int copy = copies[index].node;
    const int beside = callee.notes[index++].beside;
    if (beside >= 0) draft_.notes[copy].beside = copies[beside].node;
    if (node.kind == Kind::kMerge && graph.IsBackEdge(node.inputs.back())) {
      draft_.graph.nodes[copy].inputs[1] = copy_of(node.inputs[1]);
    }
  }
  for (const auto& [ours, theirs] : chains) {
    const auto end = callee.chain_ends.find(theirs);
    if (end != callee.chain_ends.end()) Rejoin(ours, copy_of(end->second), writes(theirs), {});
  }
  Edges results;
  for (const int result : callee.results) results.push_back(copies[result]);
  return results;
}

}  // namespace plait::graph
