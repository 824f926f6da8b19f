// The graph builder, which raises its first error where that happens.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "remote.h"

namespace plait::python {
namespace {

namespace nb = nanobind;
using nb::handle;

template <typename Made>
Made Built(const GraphBuilder& builder, Made made) {
  Check(builder.status(), "trace");
  return made;
}

Terms TermsOf(handle list) { return ReadOperands<Symbol>(nb::cast<nb::list>(list)); }

Symbol Argument(GraphBuilder& self,
                const std::tuple<std::string, std::optional<Ints>, bool>& given) {
  const auto& [dtype, shape, variable] = given;
  Spec spec = {Checked(ParseDType(dtype), "trace"), {}, variable};
  if (shape) spec.shape = Dims(*shape);
  return Built(self, self.Argument(spec, CallerSite()));
}

Symbols Add(GraphBuilder& self, std::string_view op, handle inputs, handle attributes,
            const std::string& device) {
  const Terms terms = TermsOf(inputs);
  if (op == "switch" && terms.size() == 2)
    return Built(self, self.Switch(terms[0], terms[1], CallerSite()));
  if (op == "merge") return Built(self, self.Merge(terms, CallerSite()));
  return Built(self, self.AddMany(op, terms, ReadAttributes(attributes), {device}, CallerSite()));
}

Symbols Cond(GraphBuilder& self, handle predicate, handle if_true, handle if_false) {
  return Built(self, self.Cond(
                         ReadOperand<Symbol>(predicate), [&] { return TermsOf(if_true()); },
                         [&] { return TermsOf(if_false()); }, CallerSite()));
}

Symbols Loop(GraphBuilder& self, handle test, handle body, handle initial,
             const std::string& device, handle parallel_iterations, bool varying_shapes) {
  Arguments in;
  const LoopOptions options = {device, in.Integer("parallel_iterations", parallel_iterations),
                               varying_shapes};
  Check(in.error());
  return Built(
      self, self.While([&](Symbols values) { return ReadOperand<Symbol>(test(std::move(values))); },
                       [&](Symbols values) { return TermsOf(body(std::move(values))); },
                       TermsOf(initial), options, CallerSite()));
}

Symbols AddCall(GraphBuilder& self, const Function& function, handle arguments,
                std::string_view device) {
  return Built(self, self.Call(function, TermsOf(arguments), device, CallerSite()));
}

Symbols AddCollective(GraphBuilder& self, const nb::tuple& call, const Symbols& members) {
  return Built(self, self.Collect(ReadCollective(call), members, CallerSite()));
}

Function Finish(GraphBuilder& self, handle results) {
  return Checked(self.Finish(TermsOf(results), CallerSite()), "trace");
}

}  // namespace

void BindBuilder(nb::module_& module) {
  nb::class_<Symbol>(module, "Symbol").def("spec", [](const Symbol& self) {
    return ToPython(self.spec());
  });
  const nb::class_<Function> function(module, "Function");
  nb::class_<GraphBuilder> builder(module, "Builder");
  builder.def(nb::init<std::string, const Cluster&>());
  builder.def("describe", [](const GraphBuilder& self, const Symbol& symbol) {
    return nb::steal(PyUnicode_DecodeFSDefault(self.Describe(symbol).c_str()));
  });
  Bind(builder, "argument", Argument);
  Bind(builder, "add", Add);
  Bind(builder, "cond", Cond);
  Bind(builder, "loop", Loop);
  Bind(builder, "call", AddCall);
  Bind(builder, "collect", AddCollective);
  Bind(builder, "finish", Finish);
}

}  // namespace plait::python
