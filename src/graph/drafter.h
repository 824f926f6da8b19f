// Turns ops, branches and loops into a graph with Switch, Merge, Enter, Exit and NextIteration.
//
// Nodes are added to a *region*: the root, a branch, or a loop's test. A loop's body is the true
// branch of its test. Every node in a region is dead when the region does not run, because a value
// from outside comes in through a Switch. Values that float do not, so a node that has only such
// inputs gets a control edge from the region's *pivot*.
//
// The uses of a variable are ordered by a *chain*: the variable itself, passed through a Merge that
// waits for the uses so far, and through branches and loops like any value.
#pragma once

#include <deque>
#include <set>

#include "graph/draft.h"
#include "kernels/literal.h"

namespace plait::graph {

using Edges = std::vector<Edge>;
using Operand = kernels::Operand<Edge>;
using Operands = std::vector<Operand>;

// After an error it must not be used again.
class Drafter {
 public:
  struct Where {
    Site site;
    DeviceName device;
    int beside = -1;
  };
  struct Loop {
    std::function<Result<Operands>(const Edges&)> test;
    std::function<Result<Operands>(const Edges&)> body;
    int parallel_iterations = 1;
    bool varying_shapes = false;
  };
  using Branch = std::function<Result<Operands>()>;

  Drafter(std::string name, std::shared_ptr<const kernels::Registry> registry);

  const Draft& draft() const { return draft_; }
  // 1 for one that cannot be.
  std::size_t OutputsOfOp(std::string_view name, const Attributes& attributes) const {
    if (!registry_->Has(name)) return 1;
    const Result<std::size_t> count = (*registry_->Find(name))->CountOutputs(attributes);
    return count.ok() ? *count : 1;
  }
  // Fails for a value that was made in a branch or loop which has ended.
  Result<Edge> Visible(Edge edge) const;

  Result<Edges> Argument(const Spec& spec, Site site);
  Result<Edges> Op(std::string_view name, Operands inputs, const Attributes& attributes,
                   const Where& where);
  Result<Edges> Switch(const Operands& value_and_predicate, Site site);
  Result<Edges> Merge(const Operands& values, Site site);
  Status After(Edge earlier, Edge later);
  Result<Edges> Cond(const Operand& predicate, const Branch& if_true, const Branch& if_false,
                     Site site);
  Result<Edges> While(const Loop& loop, const Operands& initial, const Where& where);
  Result<Edges> Call(const Draft& callee, const Operands& arguments, const Where& where);
  // In collectives.cc.
  Result<Edges> Collect(const CollectiveCall& call, const Edges& members, Site site);
  Result<Draft> Finish(const Operands& results, Site site);

 private:
  struct Chain {
    Edge end;
    std::vector<int> uses;  // Since `end`.
    bool written = false;   // Whether `uses` is one write.
    bool ever_written = false;
    // Where it leaves the region outside. That waits for the reads there only if this one writes.
    int gate = -1;
    int head = -1;  // In a loop's test: the Merge.
  };
  struct Region {
    int parent = -1;
    int frame = 0;
    int pivot = -1;
    bool is_test = false;
    Edge predicate;  // Of a branch.
    int side = 0;
    std::map<Edge, int> entered;                    // Of a test: the invariant Enters.
    std::map<std::pair<Edge, Edge>, int> switches;  // For its branches, by value and predicate.
    std::map<int, Chain> chains;                    // By the node that each begins with.
  };

  Status CheckRoom(std::size_t nodes, int depth);
  int Request(const DeviceName& device);
  int Append(int region, Node node, Note note);
  // Adds a node that runs only when its region does.
  int Emit(int region, Node node, Note note);
  Edge Pass(int region, Edge edge, Kind kind = Kind::kPass);
  Edge Constant(Value value);
  Edge Capture(int region, Edge edge);
  int SwitchFor(int branch, Edge edge);
  Chain& ChainOf(int region, int start);
  Edge Settle(int region, int start);
  int StatefulChain(const DeviceName& device);
  // A tensor in the open region: a variable is read, and a number takes the type of `beside`.
  Result<Edge> Use(const Operand& operand, DType beside = DType::kBytes);
  Result<Edges> UseAll(const Operands& operands);
  Result<Edge> UsePredicate(const Operand& operand);
  Edges OutputsOf(int node) const;

  // In control_flow.cc.
  void Rejoin(int start, Edge end, bool writes, std::initializer_list<int> gates);
  int OpenBranch(Edge predicate, int side);
  Result<Edges> Join(const Edges& values, int outputs);
  int Head(int test, Edge initial, const Spec& spec);
  Edge CloseLoop(int body, int head, Edge at_test, Edge next);

  const std::shared_ptr<const kernels::Registry> registry_;
  Draft draft_;
  std::vector<int> region_of_;  // By node: where its outputs are.
  std::deque<Region> regions_ = {Region()};
  std::vector<int> open_ = {0};
  Site site_;  // Of what is being added.
  std::map<std::string, int> requests_;
  std::map<std::string, Edge> constants_;
  std::size_t constant_bytes_ = 0;
  std::set<int> written_;  // Chains.
};

}  // namespace plait::graph
