#include "graph/draft.h"

#include "base/wording.h"

namespace plait::graph {

std::string ToString(Site site) {
  return site.line == 0 ? "" : fmt::format("{}:{}", site.file, site.line);
}

std::string Draft::Describe(int node) const {
  const std::string where = ToString(notes[node].site);
  const std::string label = fmt::format("{}#{}", NameOf(graph.nodes[node]), node);
  return where.empty() ? label : fmt::format("{} ({})", label, where);
}

Status Draft::CheckArity(std::size_t count) const {
  if (count == arguments.size()) return {};
  return Invalid("it takes {} arguments, not {}", arguments.size(), count);
}

Status Draft::CheckArgument(std::size_t index, const Spec& given) const {
  const Spec& wanted = SpecOf({arguments[index]});
  if (given.dtype == wanted.dtype && given.variable == wanted.variable &&
      (!wanted.shape || given.shape == wanted.shape)) {
    return {};
  }
  return Invalid("argument {} must be {}, but is {}", index, wanted.ToString(), given.ToString());
}

std::vector<Spec> Draft::ResultSpecs() const {
  std::vector<Spec> specs;
  specs.reserve(results.size());
  for (const int node : results) specs.push_back(SpecOf(graph.nodes[node].inputs[0]));
  return specs;
}

Status SameVariableTwice() { return Invalid("two of its arguments are the same variable"); }

}  // namespace plait::graph
