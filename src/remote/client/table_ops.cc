// Lookups and updates: as single ops, in a function, and from a trainer's own memory. All three are
// the ops of kernels/routing.h around one op on each device.

#include <fmt/format.h>
#include <unistd.h>

#include <set>

#include "kernels/routing.h"
#include "node/host.h"
#include "remote/client/state_requests.h"
#include "remote/client/table_impl.h"

namespace plait {
namespace eager {

// Which tables and devices some features involve. Both are sorted, so that all trainers agree.
struct Fanout {
  template <typename Reference>
  static Result<Fanout> Of(const std::vector<FeatureOf<Reference>>& features);

  Attributes ForLookup(std::size_t device, LookupMode mode) const {
    Attributes attributes = table::Encode(shards[device]);
    attributes.Add("read_only", mode == LookupMode::kReadOnly);
    return attributes;
  }

  // `stride` is 0 if the devices' ops are in one call, and 1 if they are issued in a row.
  Attributes ForUpdate(std::size_t device, std::int64_t stride) const {
    Attributes attributes = table::Encode(shards[device]);
    attributes.Add("trainer", fmt::format("host {}, pid {}", HostName(), getpid()));
    attributes.Add("devices", fmt::format("{}", fmt::join(devices, "\n")));
    attributes.Add("stride", stride);
    attributes.Add("position", static_cast<std::int64_t>(device));
    return attributes;
  }

  Status CheckUpdate(std::size_t gradients) const {
    if (gradients == plan.features.size()) return mixed_trainers;
    return Invalid("there are {} features, but {} gradients", plan.features.size(), gradients);
  }

  Attributes ForRoute() const { return plan.Encode(devices.size() + 1); }
  Attributes ForCombine() const { return plan.Encode(plan.features.size()); }
  Attributes ForSpread() const { return plan.Encode(devices.size()); }

  Cluster cluster;
  kernels::RoutingPlan plan;
  std::vector<std::string> devices;
  std::vector<std::vector<table::ShardName>> shards;  // By device.
  Status mixed_trainers;
};

template <typename Reference>
Result<Fanout> Fanout::Of(const std::vector<FeatureOf<Reference>>& features) {
  if (features.empty()) return Invalid("there must be at least one feature");
  const Table::Impl& first = features[0].table.impl();
  Fanout fanout = {first.cluster};
  if (Internals::DriverOf(first.cluster).inherited()) return eager::Driver::Inherited();
  std::map<std::string_view, std::pair<const Table::Impl*, std::int64_t>> tables;
  std::map<std::string_view, std::int64_t> devices;
  for (const FeatureOf<Reference>& feature : features) {
    const Table::Impl& table = feature.table.impl();
    if (&Internals::DriverOf(table.cluster) != &Internals::DriverOf(first.cluster))
      return Invalid("the tables \"{}\" and \"{}\" are of two clusters", first.name, table.name);
    if ((feature.offsets && feature.pooling == Pooling::kNone) ||
        (feature.weights && feature.pooling != Pooling::kSum)) {
      return Invalid("in the table \"{}\", offsets need pooling, and weights need a sum",
                     table.name);
    }
    if (table.options.trainers != first.options.trainers) {
      fanout.mixed_trainers = Invalid(
          "the tables \"{}\" and \"{}\" have {} and {} trainers, and cannot be updated together",
          first.name, table.name, *first.options.trainers, *table.options.trainers);
    }
    tables[table.name].first = &table;
    for (const std::string& device : table.devices) devices[device];
  }
  for (auto& [device, number] : devices) {
    number = fanout.plan.devices++;
    fanout.devices.emplace_back(device);
  }
  fanout.shards.resize(devices.size());
  for (auto& [name, entry] : tables) {
    const Table::Impl& table = *entry.first;
    entry.second = static_cast<std::int64_t>(fanout.plan.tables.size());
    auto& planned = fanout.plan.tables.emplace_back(*table.options.width, table.ShardAt(0).counted);
    for (std::size_t shard = 0; shard < table.devices.size(); ++shard) {
      planned.devices.push_back(devices[table.devices[shard]]);
      fanout.shards[planned.devices.back()].push_back(table.ShardAt(shard));
    }
  }
  for (const FeatureOf<Reference>& it : features) {
    fanout.plan.features.push_back({tables[it.table.name()].second, it.pooling,
                                    it.offsets.has_value(), it.weights.has_value()});
  }
  return fanout;
}

// The inputs of the routing ops, in whatever form their operands have.
template <typename Input>
struct RoutingInputs {
  template <typename Reference, typename Convert>
  static Result<RoutingInputs> Of(const std::vector<FeatureOf<Reference>>& features,
                                  Convert convert) {
    RoutingInputs inputs;
    for (const FeatureOf<Reference>& feature : features) {
      std::vector<Input>& own = inputs.of_feature.emplace_back();
      for (const auto* given : {&feature.ids, feature.offsets ? &*feature.offsets : nullptr,
                                feature.weights ? &*feature.weights : nullptr}) {
        if (given == nullptr) continue;
        PLAIT_TRY(Input input, convert(*given));
        own.push_back(std::move(input));
      }
    }
    return inputs;
  }

  std::vector<Input> ForRoute() const {
    std::vector<Input> inputs;
    inputs.reserve(of_feature.size());
    for (const std::vector<Input>& own : of_feature) inputs.push_back(own[0]);
    return inputs;
  }

  // Appends the features to `inputs`, each with its gradient if there are any.
  std::vector<Input> After(std::vector<Input> inputs, std::span<const Input> gradients = {}) const {
    for (std::size_t i = 0; i < of_feature.size(); ++i) {
      inputs.insert(inputs.end(), of_feature[i].begin(), of_feature[i].end());
      if (!gradients.empty()) inputs.push_back(gradients[i]);
    }
    return inputs;
  }

  std::vector<std::vector<Input>> of_feature;
};

}  // namespace eager

namespace {

using eager::Fanout;
using eager::Internals;
using eager::RoutingInputs;

template <typename Reference>
RoutingInputs<OperandOf<Reference>> InputsOf(const std::vector<FeatureOf<Reference>>& features) {
  using Input = OperandOf<Reference>;
  return *RoutingInputs<Input>::Of(features, [](const Input& it) { return Result<Input>(it); });
}

// Issues each device's op. A checkpoint relies on their ids being in a row, so the inputs go ahead.
Handles UpdateDevices(const Fanout& fanout, std::vector<eager::Operands> inputs,
                      std::optional<Duration> timeout, Site site) {
  eager::Driver& driver = Internals::DriverOf(fanout.cluster);
  Handles done;
  driver.Issue([&] {
    std::vector<eager::IssueOptions> hows;
    for (std::size_t device = 0; device < inputs.size(); ++device) {
      const auto& how =
          hows.emplace_back(*DeviceName::Parse(fanout.devices[device]), timeout, site);
      for (eager::Operand& input : inputs[device]) {
        if (const auto* ref = std::get_if<eager::RefPtr>(&input)) {
          input = driver.client->Copy(*ref, how);
        } else if (std::get<Value>(input)->bytes() > eager::kLargestInline) {
          input = driver.client->Upload(std::get<Value>(std::move(input)), how);
        }
      }
    }
    for (std::size_t device = 0; device < inputs.size(); ++device) {
      eager::Refs refs = driver.client->Run("table_update", std::move(inputs[device]),
                                            fanout.ForUpdate(device, 1), hows[device]);
      done.push_back(Internals::Wrap(driver, std::move(refs[0])));
    }
  });
  return done;
}

// Runs a routing op on the calling thread.
Result<std::vector<Value>> RunHere(std::string_view name, std::vector<Value> inputs,
                                   const Attributes& attributes) {
  const kernels::Op& op = **kernels::Registry::Builtin().Find(name);
  PLAIT_TRY(const std::size_t count, op.CountOutputs(attributes));
  std::vector<Value> outputs(count);
  const kernels::Device device;
  const CancellationScope scope;
  kernels::Resources resources;
  kernels::Invocation call(op, attributes, device, inputs, outputs, 0);
  PLAIT_RETURN_IF_ERROR(call.Start(scope, resources).Wait());
  return outputs;
}

}  // namespace

Result<Handles> Lookup(const Features& features, LookupMode mode, const OpOptions& options,
                       Site site) {
  PLAIT_TRY(const Fanout fanout, Fanout::Of(features));
  const Cluster& cluster = fanout.cluster;
  const auto inputs = InputsOf(features);
  const Handles routed =
      cluster.RunMany("table_route", inputs.ForRoute(), fanout.ForRoute(), options, site);
  if (routed.size() != fanout.devices.size() + 1) return Handles(features.size(), routed[0]);
  Operands answers = {routed.back()};
  for (std::size_t device = 0; device < fanout.devices.size(); ++device) {
    const Handle rows =
        cluster.Run("table_lookup", {routed[device]}, fanout.ForLookup(device, mode),
                    {fanout.devices[device], options.timeout}, site);
    answers.emplace_back(rows);
  }
  return cluster.RunMany("table_combine", inputs.After(answers), fanout.ForCombine(), options,
                         site);
}

Result<Handle> Update(const Features& features, const Operands& gradients, const OpOptions& options,
                      Site site) {
  PLAIT_TRY(const Fanout fanout, Fanout::Of(features));
  PLAIT_RETURN_IF_ERROR(fanout.CheckUpdate(gradients.size()));
  const Cluster& cluster = fanout.cluster;
  const auto inputs = InputsOf(features);
  const Handles routed =
      cluster.RunMany("table_route", inputs.ForRoute(), fanout.ForRoute(), options, site);
  const Handles sums = cluster.RunMany("table_spread", inputs.After({routed.back()}, gradients),
                                       fanout.ForSpread(), options, site);
  if (routed.size() != sums.size() + 1 || sums.size() != fanout.devices.size()) return sums[0];
  std::vector<eager::Operands> of_device;
  of_device.reserve(sums.size());
  for (std::size_t device = 0; device < sums.size(); ++device)
    of_device.push_back({Internals::RefOf(routed[device]), Internals::RefOf(sums[device])});
  const Handles done = UpdateDevices(fanout, std::move(of_device), options.timeout, site);
  if (done.size() == 1) return done[0];
  return cluster.Run("concat", {done.begin(), done.end()}, {}, options, site);
}

Result<Symbols> Lookup(GraphBuilder& builder, const std::vector<FeatureOf<Symbol>>& features,
                       LookupMode mode, const NodeOptions& options, Site site) {
  PLAIT_TRY(const Fanout fanout, Fanout::Of(features));
  const auto inputs = InputsOf(features);
  const Symbols routed =
      builder.AddMany("table_route", inputs.ForRoute(), fanout.ForRoute(), options, site);
  PLAIT_RETURN_IF_ERROR(builder.status());
  Terms answers = {routed.back()};
  for (std::size_t device = 0; device < fanout.devices.size(); ++device) {
    answers.emplace_back(builder.Add("table_lookup", {routed[device]},
                                     fanout.ForLookup(device, mode), {fanout.devices[device]},
                                     site));
  }
  const Symbols rows =
      builder.AddMany("table_combine", inputs.After(answers), fanout.ForCombine(), options, site);
  return builder.status().ok() ? Result(rows) : builder.status();
}

Result<Symbol> Update(GraphBuilder& builder, const std::vector<FeatureOf<Symbol>>& features,
                      const Terms& gradients, const NodeOptions& options, Site site) {
  PLAIT_TRY(const Fanout fanout, Fanout::Of(features));
  PLAIT_RETURN_IF_ERROR(fanout.CheckUpdate(gradients.size()));
  const auto inputs = InputsOf(features);
  const Symbols routed =
      builder.AddMany("table_route", inputs.ForRoute(), fanout.ForRoute(), options, site);
  const Symbols sums = builder.AddMany("table_spread", inputs.After({routed.back()}, gradients),
                                       fanout.ForSpread(), options, site);
  PLAIT_RETURN_IF_ERROR(builder.status());
  Terms done;
  for (std::size_t device = 0; device < sums.size(); ++device) {
    done.emplace_back(builder.Add("table_update", {routed[device], sums[device]},
                                  fanout.ForUpdate(device, 0), {fanout.devices[device]}, site));
  }
  const Symbol all = builder.Add("concat", done, {}, options, site);
  return builder.status().ok() ? Result(all) : builder.status();
}

struct TableBatch::Impl {
  Fanout fanout;
  RoutingInputs<Value> inputs;
  std::vector<Value> routed;
  std::vector<Future<Tensor>> answers;
};

Result<TableBatch> TableBatch::Route(const Features& features) {
  PLAIT_TRY(Fanout fanout, Fanout::Of(features));
  PLAIT_TRY(auto inputs, RoutingInputs<Value>::Of(features, [](const Operand& it) -> Result<Value> {
              if (const auto* tensor = std::get_if<Tensor>(&it))
                return Value::Copy(nullptr, *tensor);
              return Invalid("a batch takes only tensors in this process");
            }));
  PLAIT_TRY(auto routed, RunHere("table_route", inputs.ForRoute(), fanout.ForRoute()));
  return TableBatch(
      std::make_shared<Impl>(Impl{std::move(fanout), std::move(inputs), std::move(routed)}));
}

void TableBatch::StartLookup(LookupMode mode, std::optional<Duration> timeout, Site site) const {
  const Fanout& fanout = impl_->fanout;
  impl_->answers.clear();
  for (std::size_t device = 0; device < fanout.devices.size(); ++device) {
    Attributes attributes = fanout.ForLookup(device, mode);
    // With their size known, the rows come without being asked for twice.
    attributes.Add("floats", impl_->routed.back()->elements<std::int64_t>()[device]);
    const Handle rows = fanout.cluster.Run("table_lookup", {impl_->routed[device].Share()},
                                           attributes, {fanout.devices[device], timeout}, site);
    impl_->answers.push_back(rows.Fetch());
  }
}

Result<std::vector<Tensor>> TableBatch::Rows() const {
  if (impl_->answers.empty()) return Invalid("no lookup has been started");
  std::vector<Value> first = {impl_->routed.back()};
  for (const Future<Tensor>& answer : impl_->answers) {
    PLAIT_TRY(const Tensor rows, eager::AwaitResult(impl_->fanout.cluster, answer));
    PLAIT_TRY(first.emplace_back(), Value::Adopt(nullptr, rows));
  }
  impl_->answers.clear();
  PLAIT_TRY(const auto combined, RunHere("table_combine", impl_->inputs.After(std::move(first)),
                                         impl_->fanout.ForCombine()));
  std::vector<Tensor> rows;
  rows.reserve(combined.size());
  for (const Value& value : combined) rows.push_back(value.Share());
  return rows;
}

Result<Handles> TableBatch::Update(const std::vector<Tensor>& gradients,
                                   std::optional<Duration> timeout, Site site) const {
  const Fanout& fanout = impl_->fanout;
  if (Internals::DriverOf(fanout.cluster).inherited()) return eager::Driver::Inherited();
  PLAIT_RETURN_IF_ERROR(fanout.CheckUpdate(gradients.size()));
  std::vector<Value> values;
  for (const Tensor& it : gradients) {
    const bool in_place = it.contiguous() && it.accelerator() == nullptr;
    PLAIT_TRY(values.emplace_back(),
              in_place ? Value::Adopt(nullptr, it) : Value::Copy(nullptr, it));
  }
  PLAIT_TRY(const auto sums,
            RunHere("table_spread", impl_->inputs.After({impl_->routed.back()}, values),
                    fanout.ForSpread()));
  std::vector<eager::Operands> of_device;
  of_device.reserve(sums.size());
  for (std::size_t device = 0; device < sums.size(); ++device)
    of_device.push_back({impl_->routed[device], sums[device]});
  return UpdateDevices(fanout, std::move(of_device), timeout, site);
}

}  // namespace plait
