// Tables, named variables and checkpoints. Python has checked the types of their arguments.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "remote.h"

namespace plait::python {
namespace {

namespace nb = nanobind;
using nb::handle;

// Calls `visit` with the name and the field of each option that is a number.
template <typename Options, typename Visit>
void ForEachNumber(Options& options, Visit visit) {
  visit("width", options.width);
  visit("lr", options.lr);
  visit("seed", options.seed);
  visit("init_scale", options.init_scale);
  visit("admit_after", options.admit_after);
  visit("forget_after", options.forget_after);
  visit("trainers", options.trainers);
  visit("eps", options.eps);
  visit("initial_accumulator", options.initial_accumulator);
  visit("beta1", options.beta1);
  visit("beta2", options.beta2);
  visit("l1", options.l1);
  visit("l2", options.l2);
}

std::string TextOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

Table OpenTable(const Cluster& self, const nb::bytes& name, const nb::dict& given) {
  TableOptions options = {.devices = nb::cast<std::string>(given["devices"])};
  if (given.contains("optimizer"))
    options.optimizer = Checked(ParseOptimizer(nb::cast<std::string>(given["optimizer"])));
  ForEachNumber(options, [&]<typename T>(const char* key, std::optional<T>& field) {
    if (given.contains(key)) field = nb::cast<T>(given[key]);
  });
  const std::string text = TextOf(name);
  return Checked(Unlocked([&] { return Table::Open(self, text, options); }));
}

nb::dict OptionsOf(const Table& self) {
  nb::dict options;
  options["optimizer"] = std::string(Name(*self.options().optimizer));
  ForEachNumber(self.options(), [&](const char* key, const auto& field) {
    if (field) options[key] = *field;
  });
  return options;
}

NamedVariable OpenNamedVariable(const Cluster& self, const nb::bytes& name, handle initial,
                                const std::string& device) {
  const std::string text = TextOf(name);
  const Operand value = ReadOperand<Handle>(initial);
  return Checked(Unlocked([&] { return NamedVariable::Open(self, text, value, {device}); }));
}

// Each is a tuple of a table, ids, the pooling, offsets and weights.
template <typename Reference>
std::vector<FeatureOf<Reference>> ReadFeatures(const nb::list& given) {
  const auto optional = [](handle operand) {
    return operand.is_none() ? std::nullopt : std::optional(ReadOperand<Reference>(operand));
  };
  std::vector<FeatureOf<Reference>> features;
  for (const handle it : given) {
    features.push_back({nb::cast<Table>(it[0]), ReadOperand<Reference>(it[1]),
                        static_cast<Pooling>(nb::cast<int>(it[2])), optional(it[3]),
                        optional(it[4])});
  }
  return features;
}

LookupMode ModeOf(bool read_only) {
  return read_only ? LookupMode::kReadOnly : LookupMode::kTraining;
}

Handles LookUp(const nb::list& given, bool read_only, const std::string& device, handle timeout) {
  const Features features = ReadFeatures<Handle>(given);
  const OpOptions options = {device, Seconds("the deadline", timeout)};
  return Checked(
      Issued([&](Site site) { return Lookup(features, ModeOf(read_only), options, site); }));
}

Handle UpdateTables(const nb::list& given, const nb::list& gradients, const std::string& device,
                    handle timeout) {
  const Features features = ReadFeatures<Handle>(given);
  const Operands operands = ReadOperands<Handle>(gradients);
  const OpOptions options = {device, Seconds("the deadline", timeout)};
  return Checked(Issued([&](Site site) { return Update(features, operands, options, site); }));
}

Symbols AddLookup(GraphBuilder& builder, const nb::list& given, bool read_only,
                  const std::string& device) {
  return Checked(
      Lookup(builder, ReadFeatures<Symbol>(given), ModeOf(read_only), {device}, CallerSite()),
      "trace");
}

Symbol AddUpdate(GraphBuilder& builder, const nb::list& given, const nb::list& gradients,
                 const std::string& device) {
  return Checked(Update(builder, ReadFeatures<Symbol>(given), ReadOperands<Symbol>(gradients),
                        {device}, CallerSite()),
                 "trace");
}

TableBatch RouteBatch(const nb::list& given) {
  const Features features = ReadFeatures<Handle>(given);
  return Checked(Unlocked([&] { return TableBatch::Route(features); }));
}

void StartBatch(const TableBatch& self, bool read_only, handle timeout) {
  const std::optional<Duration> limit = Seconds("the deadline", timeout);
  Issued([&](Site site) { return self.StartLookup(ModeOf(read_only), limit, site), true; });
}

nb::list RowsOfBatch(const TableBatch& self) {
  nb::list arrays;
  for (Tensor& rows : Checked(Unlocked([&] { return self.Rows(); })))
    arrays.append(ToNumpy(std::move(rows)));
  return arrays;
}

Handles UpdateBatch(const TableBatch& self, const nb::list& arrays, handle timeout) {
  std::vector<Tensor> gradients;
  for (const handle array : arrays) gradients.push_back(Checked(ViewArray(array)));
  const std::optional<Duration> limit = Seconds("the deadline", timeout);
  return Checked(Issued([&](Site site) { return self.Update(gradients, limit, site); }));
}

template <Status (Cluster::*kWork)(const std::string&, const CheckpointOptions&) const>
void RunCheckpoint(const Cluster& self, const nb::bytes& name, bool incremental, handle progress) {
  const CheckpointOptions options = {incremental,
                                     [progress](std::uint64_t done, std::uint64_t total) {
                                       const nb::gil_scoped_acquire gil;
                                       progress(done, total);
                                     }};
  const std::string text = TextOf(name);
  Check(Unlocked([&] { return (self.*kWork)(text, options); }));
}

}  // namespace

void BindSharedState(nb::module_& module, nb::class_<Cluster>& cluster) {
  Bind(cluster, "table", OpenTable);
  Bind(cluster, "variable", OpenNamedVariable);
  Bind(cluster, "save", RunCheckpoint<&Cluster::Save>);
  Bind(cluster, "restore", RunCheckpoint<&Cluster::Restore>);
  cluster.def("drop", [](const Cluster& self, const nb::bytes& name) {
    const std::string text = TextOf(name);
    Check(Unlocked([&] { return self.Drop(text); }));
  });
  cluster.def("await_workers", [](const Cluster& self, handle timeout) {
    const Duration limit = *Seconds("the timeout", timeout);
    Check(Unlocked([&] { return self.AwaitWorkers(limit); }));
  });

  nb::class_<NamedVariable>(module, "NamedVariable").def("handle", [](const NamedVariable& self) {
    return Unlocked([&] { return self.handle(); });
  });

  nb::class_<Table> table(module, "Table");
  table.def("options", OptionsOf);
  table.def("devices", &Table::devices);
  table.def("size",
            [](const Table& self) { return Checked(Unlocked([&] { return self.size(); })); });
  table.def("lr", [](const Table& self) { return Checked(Unlocked([&] { return self.lr(); })); });
  table.def("set_lr",
            [](const Table& self, double lr) { Check(Unlocked([&] { return self.set_lr(lr); })); });
  module.def("lookup", LookUp, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("update", UpdateTables, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("add_lookup", AddLookup);
  module.def("add_update", AddUpdate);

  nb::class_<TableBatch> batch(module, "TableBatch");
  batch.def_static("route", RouteBatch);
  Bind(batch, "start_lookup", StartBatch);
  Bind(batch, "rows", RowsOfBatch);
  Bind(batch, "update", UpdateBatch);
}

}  // namespace plait::python
