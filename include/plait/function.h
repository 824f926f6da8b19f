// Building a function that a cluster places, cuts and runs as one step.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "plait/kernel.h"
#include "plait/operand.h"

namespace plait {

class Cluster;

// A value inside the function that one builder makes.
class Symbol {
 public:
  Symbol() = default;  // What a builder that has failed gives.
  const Spec& spec() const { return spec_; }

 private:
  friend class GraphBuilder;
  std::uint64_t builder_ = 0;
  int node_ = 0;
  int output_ = 0;
  Spec spec_;
};

using Symbols = std::vector<Symbol>;
using Term = OperandOf<Symbol>;
using Terms = std::vector<Term>;

// Immutable, and not tied to a cluster. Workers forget it when its last copy has gone.
class Function {
 public:
  const std::string& name() const;
  std::vector<Spec> arguments() const;
  std::vector<Spec> results() const;

  struct Impl;
  explicit Function(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
  const std::shared_ptr<Impl>& impl() const { return impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

// Where a node is placed.
struct NodeOptions {
  // A full or partial name. An op that uses a variable runs on that one's device whatever this
  // says.
  std::string device;
  // It must be on the device of this value.
  std::optional<Symbol> beside;
};

// How a While is placed and run.
struct LoopOptions {
  std::string device;            // For the loop's variables, where its body does not say.
  int parallel_iterations = 10;  // How many may be under way at once.
  // Lets the shapes of the loop's variables change, and so leaves them unknown while building.
  bool varying_shapes = false;
};

// For one thread. The first error stays: later calls do nothing, and Finish returns it.
//
// Uses of a variable, and stateful ops, happen in the order in which they are added. A variable
// that is given where a tensor is wanted is read there.
class GraphBuilder {
 public:
  using Branch = std::function<Terms()>;

  // Errors and traces call the function by `name`.
  explicit GraphBuilder(std::string name);
  // Also knows the ops that the cluster's workers have added.
  GraphBuilder(std::string name, const Cluster& cluster);
  GraphBuilder(GraphBuilder&&) noexcept;
  ~GraphBuilder();

  // The next argument. A call may leave out nothing that the spec says.
  Symbol Argument(const Spec& spec, Site site = Site::Here());

  // The first output, and all of them.
  Symbol Add(std::string_view op, const Terms& inputs, const Attributes& attributes = {},
             const NodeOptions& options = {}, Site site = Site::Here());
  Symbols AddMany(std::string_view op, const Terms& inputs, const Attributes& attributes = {},
                  const NodeOptions& options = {}, Site site = Site::Here());

  // Both branches are built, and only one runs. They must give the same types. `predicate` is one
  // bool, like what `test` gives below.
  Symbols Cond(const Term& predicate, const Branch& if_true, const Branch& if_false,
               Site site = Site::Here());
  // Replaces the values by what `body` gives while `test` holds, and gives the last ones.
  Symbols While(const std::function<Term(const Symbols&)>& test,
                const std::function<Terms(const Symbols&)>& body, const Terms& initial,
                const LoopOptions& options = {}, Site site = Site::Here());

  // `device` completes what the function's own nodes ask for.
  Symbols Call(const Function& function, const Terms& arguments, std::string_view device = {},
               Site site = Site::Here());

  // Each result is on the device of its member. `op` is for those that reduce.
  Symbols Collect(CollectiveOp collective, const Symbols& members, ReduceOp op = ReduceOp::kSum,
                  Site site = Site::Here());
  Symbols Collect(const CollectiveCall& call, const Symbols& members, Site site = Site::Here());

  // What Cond is made of. Switch gives `value` as result 1 if the predicate is true and else as
  // result 0. The other is *dead*, and so is whatever is computed from it. Merge gives the first of
  // its inputs that is live, and that one's index.
  Symbols Switch(const Term& value, const Term& predicate, Site site = Site::Here());
  Symbols Merge(const Terms& values, Site site = Site::Here());

  // A control edge: `later` waits for `earlier`, and is dead if that is. Both must be outputs of
  // ops in the same branch or loop body.
  void After(const Symbol& earlier, const Symbol& later);

  // Its node as errors name it: "matmul#12 (train.cc:40)".
  std::string Describe(const Symbol& symbol) const;
  const Status& status() const;  // The first error so far.
  // Checks the graph, and gives the function that returns these.
  Result<Function> Finish(const Terms& results, Site site = Site::Here());

  struct Impl;

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace plait
