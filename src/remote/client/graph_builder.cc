// The public face of graph::Drafter.

#include <atomic>

#include "graph/collectives.h"
#include "graph/drafter.h"
#include "remote/client/driver.h"

namespace plait {

using graph::Drafter;
using graph::Edge;
using graph::Edges;

struct GraphBuilder::Impl {
  Impl(std::string name, std::shared_ptr<const kernels::Registry> registry)
      : title(fmt::format("function \"{}\"", name)),
        drafter(std::move(name), std::move(registry)) {}

  Result<Edge> EdgeOf(const Symbol& symbol) const {
    if (symbol.builder_ != id) return Invalid("a value belongs to another function");
    return drafter.Visible({symbol.node_, symbol.output_});
  }

  Result<graph::Operands> Own(const Terms& terms) const {
    PLAIT_RETURN_IF_ERROR(status);
    graph::Operands operands;
    for (const Term& term : terms) {
      PLAIT_TRY(graph::Operand operand,
                kernels::Own<Edge>(term, [this](const Symbol& it) { return EdgeOf(it); }));
      operands.push_back(std::move(operand));
    }
    return operands;
  }

  Symbols SymbolsOf(const Edges& edges) const {
    Symbols symbols(edges.size());
    for (std::size_t i = 0; i < edges.size(); ++i) {
      symbols[i].builder_ = id;
      symbols[i].node_ = edges[i].node;
      symbols[i].output_ = edges[i].output;
      symbols[i].spec_ = drafter.draft().SpecOf(edges[i]);
    }
    return symbols;
  }

  void Fail(std::string_view what, Site site, const Status& cause) {
    if (!status.ok()) return;
    const std::string where = graph::ToString(site);
    status = cause.WithContext(
        fmt::format("{}: {}{}{}", title, what, where.empty() ? "" : " at ", where));
  }

  // Gives `count` dummies after an error, so that the caller's indexing stays harmless.
  Symbols Try(std::string_view what, Site site, std::size_t count,
              const std::function<Result<Edges>()>& add) {
    if (!status.ok()) return Symbols(count);
    try {
      const Result<Edges> edges = add();
      if (!edges.ok()) Fail(what, site, edges.status());
      return status.ok() ? SymbolsOf(*edges) : Symbols(count);
    } catch (...) {
      Fail(what, site, Invalid("an exception left it half built"));
      throw;
    }
  }

  static inline std::atomic<std::uint64_t> made{0};  // Publishes nothing.
  const std::uint64_t id = ++made;
  const std::string title;
  Drafter drafter;
  Status status;
};

GraphBuilder::GraphBuilder(std::string name)
    : impl_(std::make_unique<Impl>(std::move(name), kernels::Registry::Shared())) {}

GraphBuilder::GraphBuilder(std::string name, const Cluster& cluster) : GraphBuilder(name) {
  if (cluster.driver_->inherited()) return;
  const Reactor::Turn turn(*cluster.driver_->reactor);
  impl_ = std::make_unique<Impl>(std::move(name), cluster.driver_->client->registry());
}

GraphBuilder::GraphBuilder(GraphBuilder&&) noexcept = default;
GraphBuilder::~GraphBuilder() = default;

std::string GraphBuilder::Describe(const Symbol& symbol) const {
  const bool known = symbol.builder_ == impl_->id && impl_->status.ok();
  return known ? impl_->drafter.draft().Describe(symbol.node_) : "a value";
}

const Status& GraphBuilder::status() const { return impl_->status; }

Symbol GraphBuilder::Argument(const Spec& spec, Site site) {
  return impl_->Try("an argument", site, 1, [&] { return impl_->drafter.Argument(spec, site); })[0];
}

Symbol GraphBuilder::Add(std::string_view op, const Terms& inputs, const Attributes& attributes,
                         const NodeOptions& options, Site site) {
  return AddMany(op, inputs, attributes, options, site)[0];
}

Symbols GraphBuilder::AddMany(std::string_view op, const Terms& inputs,
                              const Attributes& attributes, const NodeOptions& options, Site site) {
  return impl_->Try(op, site, impl_->drafter.OutputsOfOp(op, attributes), [&]() -> Result<Edges> {
    PLAIT_TRY(graph::Operands operands, impl_->Own(inputs));
    PLAIT_TRY(DeviceName device, DeviceName::Parse(options.device));
    Edge beside = {-1};
    if (options.beside) {
      PLAIT_TRY(beside, impl_->EdgeOf(*options.beside));
    }
    return impl_->drafter.Op(op, std::move(operands), attributes,
                             {site, std::move(device), beside.node});
  });
}

Symbols GraphBuilder::Cond(const Term& predicate, const Branch& if_true, const Branch& if_false,
                           Site site) {
  std::optional<std::size_t> count;
  const auto run = [&](const Branch& branch) {
    const Terms given = branch();
    count = std::max(count.value_or(0), given.size());
    return impl_->Own(given);
  };
  Symbols results = impl_->Try("cond", site, 0, [&]() -> Result<Edges> {
    PLAIT_TRY(const graph::Operands decision, impl_->Own({predicate}));
    return impl_->drafter.Cond(
        decision[0], [&] { return run(if_true); }, [&] { return run(if_false); }, site);
  });
  results.resize(count ? *count : if_true().size());
  return results;
}

Symbols GraphBuilder::While(const std::function<Term(const Symbols&)>& test,
                            const std::function<Terms(const Symbols&)>& body, const Terms& initial,
                            const LoopOptions& options, Site site) {
  const Drafter::Loop loop = {
      [&](const Edges& values) { return impl_->Own({test(impl_->SymbolsOf(values))}); },
      [&](const Edges& values) { return impl_->Own(body(impl_->SymbolsOf(values))); },
      options.parallel_iterations, options.varying_shapes};
  return impl_->Try("while_loop", site, initial.size(), [&]() -> Result<Edges> {
    PLAIT_TRY(const graph::Operands operands, impl_->Own(initial));
    PLAIT_TRY(DeviceName device, DeviceName::Parse(options.device));
    return impl_->drafter.While(loop, operands, {site, std::move(device)});
  });
}

Symbols GraphBuilder::Call(const Function& function, const Terms& arguments,
                           std::string_view device, Site site) {
  const graph::Draft& callee = *function.impl()->draft;
  return impl_->Try(callee.Title(), site, callee.results.size(), [&]() -> Result<Edges> {
    PLAIT_TRY(const graph::Operands operands, impl_->Own(arguments));
    PLAIT_TRY(DeviceName name, DeviceName::Parse(device));
    return impl_->drafter.Call(callee, operands, {site, std::move(name)});
  });
}

Symbols GraphBuilder::Collect(CollectiveOp collective, const Symbols& members, ReduceOp op,
                              Site site) {
  return Collect({collective, op}, members, site);
}

Symbols GraphBuilder::Collect(const CollectiveCall& call, const Symbols& members, Site site) {
  return impl_->Try(graph::NameOf(call.collective), site, members.size(), [&]() -> Result<Edges> {
    Edges edges(members.size());
    for (std::size_t i = 0; i < members.size(); ++i) {
      PLAIT_TRY(edges[i], impl_->EdgeOf(members[i]));
    }
    return impl_->drafter.Collect(call, edges, site);
  });
}

Symbols GraphBuilder::Switch(const Term& value, const Term& predicate, Site site) {
  return impl_->Try("switch", site, 2, [&]() -> Result<Edges> {
    PLAIT_TRY(const graph::Operands operands, impl_->Own({value, predicate}));
    return impl_->drafter.Switch(operands, site);
  });
}

Symbols GraphBuilder::Merge(const Terms& values, Site site) {
  return impl_->Try("merge", site, 2, [&]() -> Result<Edges> {
    PLAIT_TRY(const graph::Operands operands, impl_->Own(values));
    return impl_->drafter.Merge(operands, site);
  });
}

void GraphBuilder::After(const Symbol& earlier, const Symbol& later) {
  impl_->Try("a control edge", {}, 0, [&]() -> Result<Edges> {
    PLAIT_TRY(const Edge from, impl_->EdgeOf(earlier));
    PLAIT_TRY(const Edge to, impl_->EdgeOf(later));
    PLAIT_RETURN_IF_ERROR(impl_->drafter.After(from, to));
    return Edges();
  });
}

Result<Function> GraphBuilder::Finish(const Terms& results, Site site) {
  const Result<graph::Operands> operands = impl_->Own(results);
  Result<graph::Draft> draft =
      operands.ok() ? impl_->drafter.Finish(*operands, site) : operands.status();
  if (!draft.ok()) {
    if (impl_->status.ok()) impl_->status = draft.status().WithContext(impl_->title);
    return impl_->status;
  }
  impl_->status = {Code::kFailedPrecondition, impl_->title + " has been finished"};
  return Function(std::make_shared<Function::Impl>(*std::move(draft)));
}

}  // namespace plait
