#include "kernels/routing.h"

#include <absl/container/flat_hash_map.h>

#include "kernels/invocation.h"
#include "kernels/rules.h"
#include "table/config.h"
#include "table/sharding.h"

namespace plait::kernels {
namespace {

// A place is a device, and in so many bits the offset of a row among its floats.
constexpr int kOffsetBits = 44;

std::int64_t AsInt64(std::size_t count) { return static_cast<std::int64_t>(count); }

// Where a feature's inputs are. -1 is for none.
struct FeatureInputs {
  int ids;
  int offsets;
  int weights;
  int gradient;
};

Result<std::vector<FeatureInputs>> Locate(const RoutingPlan& plan, int first, bool gradients,
                                          std::size_t inputs) {
  std::vector<FeatureInputs> all;
  all.reserve(plan.features.size());
  const auto next = [&](bool present) { return present ? first++ : -1; };
  for (const RoutingPlan::Feature& feature : plan.features)
    all.push_back({next(true), next(feature.offsets), next(feature.weights), next(gradients)});
  if (std::cmp_equal(first, inputs)) return all;
  return Invalid("its plan is for {} inputs, not {}", first, inputs);
}

Status CheckWholes(const char* what, const Spec& spec) {
  if (KindOf(spec.dtype) == 1) return {};
  return Invalid("{} must be integers, not {}", what, Name(spec.dtype));
}

Status CheckReals(const char* what, const Spec& spec, const std::optional<Dims>& shape) {
  if (IsComplex(spec.dtype)) return Invalid("{} must be real, not {}", what, Name(spec.dtype));
  if (!spec.shape || !shape || spec.shape == shape) return {};
  return Invalid("{} have the shape {}, but must have {}", what, spec.shape->ToString(),
                 shape->ToString());
}

// Of a feature's rows, pooled or not.
Result<Spec> InferRows(const RoutingPlan& plan, const RoutingPlan::Feature& feature,
                       const FeatureInputs& at, Specs inputs) {
  const Spec& ids = inputs[at.ids];
  PLAIT_RETURN_IF_ERROR(CheckWholes("ids", ids));
  if (feature.weights) PLAIT_RETURN_IF_ERROR(CheckReals("weights", inputs[at.weights], ids.shape));
  Spec rows = {DType::kFloat32, ids.shape};
  if (feature.offsets) {
    const Spec& offsets = inputs[at.offsets];
    PLAIT_RETURN_IF_ERROR(CheckWholes("offsets", offsets));
    if ((ids.shape && ids.shape->size() != 1) || (offsets.shape && offsets.shape->size() != 1))
      return Invalid("ids and their offsets must have one axis each");
    rows.shape = offsets.shape;
  } else if (feature.pooling != Pooling::kNone && ids.shape && ids.shape->size() > 1) {
    rows.shape = Axes(*ids.shape, 0, ids.shape->size() - 1);
  }
  if (rows.shape) rows.shape->push_back(plan.tables[feature.table].width);
  return rows;
}

Status InferRoute(Specs inputs, const Attributes& attributes, std::vector<Spec>& outputs) {
  PLAIT_TRY(const RoutingPlan plan, RoutingPlan::Decode(attributes));
  if (inputs.size() != plan.features.size()) return Invalid("it needs the ids of each feature");
  for (const Spec& ids : inputs) PLAIT_RETURN_IF_ERROR(CheckWholes("ids", ids));
  outputs.resize(plan.devices + 1, {DType::kInt64});
  return {};
}

Status InferCombine(Specs inputs, const Attributes& attributes, std::vector<Spec>& outputs) {
  PLAIT_TRY(const RoutingPlan plan, RoutingPlan::Decode(attributes));
  PLAIT_TRY(const auto all, Locate(plan, 1 + plan.devices, false, inputs.size()));
  for (std::size_t i = 0; i < all.size(); ++i) {
    PLAIT_TRY(outputs.emplace_back(), InferRows(plan, plan.features[i], all[i], inputs));
  }
  return {};
}

Status InferSpread(Specs inputs, const Attributes& attributes, std::vector<Spec>& outputs) {
  PLAIT_TRY(const RoutingPlan plan, RoutingPlan::Decode(attributes));
  PLAIT_TRY(const auto all, Locate(plan, 1, true, inputs.size()));
  for (std::size_t i = 0; i < all.size(); ++i) {
    PLAIT_TRY(const Spec rows, InferRows(plan, plan.features[i], all[i], inputs));
    PLAIT_RETURN_IF_ERROR(CheckReals("gradients", inputs[all[i].gradient], rows.shape));
  }
  outputs.resize(plan.devices, {DType::kFloat32});
  return {};
}

// Checks the inputs, and gives the outputs' specs.
Result<std::vector<Spec>> BeginRouting(Invocation& call, std::size_t work_of_element) {
  std::size_t elements = 0;
  for (int i = 0; i < call.inputs(); ++i) elements += call.input(i).count();
  PLAIT_RETURN_IF_ERROR(call.Expect(elements * work_of_element));
  return call.InferAll();
}

// One table's unique ids for one device.
struct Share {
  Ints ids;
  Ints counts;
};

Status Route(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(BeginRouting(call, 16).status());
  PLAIT_TRY(const RoutingPlan plan, RoutingPlan::Decode(call.attributes()));
  std::vector<std::size_t> first_place = {static_cast<std::size_t>(plan.devices)};
  std::vector<std::vector<int>> features_of(plan.tables.size());
  for (int i = 0; i < call.inputs(); ++i) {
    first_place.push_back(first_place.back() + call.input(i).count());
    features_of[plan.features[i].table].push_back(i);
  }
  PLAIT_TRY(const Tensor* output,
            call.Allocate(plan.devices, DType::kInt64, {AsInt64(first_place.back())}));
  const std::span<std::int64_t> places = output->elements<std::int64_t>();
  const std::span<std::int64_t> floats = places.first(plan.devices);
  std::ranges::fill(floats, 0);

  std::vector<Ints> heads(plan.devices);
  std::vector<Ints> bodies(plan.devices);
  absl::flat_hash_map<std::int64_t, std::pair<std::uint32_t, std::uint32_t>> known;
  for (std::size_t number = 0; const RoutingPlan::Table& table : plan.tables) {
    std::vector<Share> shares(table.devices.size());
    known.erase(known.begin(), known.end());  // Unlike clear, it keeps the memory.
    for (const int feature : features_of[number++]) {
      PLAIT_TRY(const Value ids, call.Convert(call.value(feature), DType::kInt64));
      std::int64_t* place = places.data() + first_place[feature];
      for (const std::int64_t id : ids->elements<std::int64_t>()) {
        const auto [entry, first] = known.try_emplace(id);
        auto& [shard, row] = entry->second;
        if (first) {
          shard = table::ShardOf(id, shares.size());
          row = shares[shard].ids.size();
          shares[shard].ids.push_back(id);
          if (table.counted) shares[shard].counts.push_back(0);
        }
        if (table.counted) ++shares[shard].counts[row];
        const std::int64_t device = table.devices[shard];
        *place++ = device << kOffsetBits | (floats[device] + row * table.width);
      }
    }
    for (std::size_t shard = 0; const auto& [ids, counts] : shares) {
      const std::int64_t device = table.devices[shard++];
      floats[device] += AsInt64(ids.size()) * table.width;
      heads[device].push_back(AsInt64(ids.size()));
      bodies[device].insert(bodies[device].end(), ids.begin(), ids.end());
      bodies[device].insert(bodies[device].end(), counts.begin(), counts.end());
    }
  }
  for (int device = 0; device < plan.devices; ++device) {
    const std::size_t count = heads[device].size() + bodies[device].size();
    PLAIT_TRY(const Tensor* request, call.Allocate(device, DType::kInt64, {AsInt64(count)}));
    std::ranges::copy(
        bodies[device],
        std::ranges::copy(heads[device], request->elements<std::int64_t>().begin()).out);
  }
  return {};
}

// The rows of all devices, and the places that have not been used yet.
struct PlacedRows {
  std::vector<std::span<float>> of_device;
  std::span<const std::int64_t> places;
};

Status OtherPlaces() { return Invalid("the places are not those of these ids"); }

Status CheckOffsets(std::span<const std::int64_t> offsets, std::size_t ids) {
  if (offsets.empty() ? ids == 0
                      : offsets[0] == 0 && std::ranges::is_sorted(offsets) &&
                            std::cmp_less_equal(offsets.back(), ids)) {
    return {};
  }
  return Invalid("offsets must start at 0, never fall, and stay within the {} ids", ids);
}

// Calls `visit` with each id's bag, its row and its share in that bag.
template <typename Visit>
Status ForEachId(Invocation& call, const RoutingPlan::Feature& feature, const FeatureInputs& at,
                 std::size_t width, std::size_t bags, PlacedRows& rows, Visit visit) {
  const std::size_t count = call.input(at.ids).count();
  if (count > rows.places.size()) return OtherPlaces();
  Value offsets;
  Value weights;
  if (feature.offsets) {
    PLAIT_TRY(offsets, call.Convert(call.value(at.offsets), DType::kInt64));
    PLAIT_RETURN_IF_ERROR(CheckOffsets(offsets->elements<const std::int64_t>(), count));
  }
  if (feature.weights) {
    PLAIT_TRY(weights, call.Convert(call.value(at.weights), DType::kFloat32));
  }
  const std::size_t even = bags > 0 ? count / bags : 0;
  for (std::size_t bag = 0, id = 0; bag < bags; ++bag) {
    std::size_t end = count;
    if (bag + 1 < bags) end = offsets ? offsets->elements<std::int64_t>()[bag + 1] : id + even;
    const float share = feature.pooling == Pooling::kMean ? 1.0F / static_cast<float>(end - id) : 1;
    for (; id < end; ++id) {
      const auto device = static_cast<std::size_t>(rows.places[id] >> kOffsetBits);
      const std::size_t offset = rows.places[id] & ((1LL << kOffsetBits) - 1);
      if (device >= rows.of_device.size() || offset + width > rows.of_device[device].size())
        return OtherPlaces();
      visit(bag, &rows.of_device[device][offset], weights ? weights->elements<float>()[id] : share);
    }
  }
  rows.places = rows.places.subspan(count);
  return {};
}

void AddScaled(float* __restrict to, const float* __restrict from, float factor,
               std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

Result<std::span<const std::int64_t>> PlacesOf(Invocation& call, const RoutingPlan& plan) {
  const Tensor& places = call.input(0);
  if (places.dtype() != DType::kInt64 || std::cmp_less(places.count(), plan.devices))
    return OtherPlaces();
  return places.elements<const std::int64_t>();
}

Status CombineRows(Invocation& call) {
  PLAIT_TRY(const std::vector<Spec> outputs, BeginRouting(call, 2));
  PLAIT_TRY(const RoutingPlan plan, RoutingPlan::Decode(call.attributes()));
  PLAIT_TRY(const auto all, Locate(plan, 1 + plan.devices, false, call.inputs()));
  PLAIT_TRY(const auto places, PlacesOf(call, plan));
  PlacedRows rows = {.places = places.subspan(plan.devices)};
  for (int device = 0; device < plan.devices; ++device) {
    if (call.input(1 + device).dtype() != DType::kFloat32) return OtherPlaces();
    rows.of_device.push_back(call.input(1 + device).elements<float>());
  }
  for (int i = 0; const RoutingPlan::Feature& feature : plan.features) {
    const std::size_t width = plan.tables[feature.table].width;
    PLAIT_TRY(const Tensor* output, call.Allocate(i, DType::kFloat32, *outputs[i].shape));
    float* const pooled = output->elements<float>().data();
    const bool single = output->count() == call.input(all[i].ids).count() * width &&
                        !feature.offsets && !feature.weights;
    if (!single) std::fill_n(pooled, output->count(), 0.0F);
    PLAIT_RETURN_IF_ERROR(ForEachId(call, feature, all[i++], width, output->count() / width, rows,
                                    [&](std::size_t bag, const float* row, float share) {
                                      single ? void(std::copy_n(row, width, pooled + bag * width))
                                             : AddScaled(pooled + bag * width, row, share, width);
                                    }));
  }
  return {};
}

Status SpreadGradients(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(BeginRouting(call, 2).status());
  PLAIT_TRY(const RoutingPlan plan, RoutingPlan::Decode(call.attributes()));
  PLAIT_TRY(const auto all, Locate(plan, 1, true, call.inputs()));
  PLAIT_TRY(const auto places, PlacesOf(call, plan));
  PlacedRows sums = {.places = places.subspan(plan.devices)};
  for (int device = 0; device < plan.devices; ++device) {
    PLAIT_TRY(const Tensor* output, call.Allocate(device, DType::kFloat32, {places[device]}));
    std::ranges::fill(sums.of_device.emplace_back(output->elements<float>()), 0.0F);
  }
  for (int i = 0; const RoutingPlan::Feature& feature : plan.features) {
    const std::size_t width = plan.tables[feature.table].width;
    PLAIT_TRY(const Value gradient, call.Convert(call.value(all[i].gradient), DType::kFloat32));
    const float* const of_bags = gradient->elements<float>().data();
    PLAIT_RETURN_IF_ERROR(ForEachId(call, feature, all[i++], width, gradient->count() / width, sums,
                                    [&](std::size_t bag, float* sum, float share) {
                                      AddScaled(sum, of_bags + bag * width, share, width);
                                    }));
  }
  return {};
}

Op RoutingOp(std::string name, decltype(Op::infer_all) infer, decltype(Op::kernel) kernel) {
  Op op = MakeOp(std::move(name), 1, nullptr, kernel, {"plan", "outputs"});
  op.signature.most_inputs = kMostInputs;
  op.infer_all = infer;
  return op;
}

}  // namespace

Attributes RoutingPlan::Encode(std::size_t outputs) const {
  Ints plan = {devices, AsInt64(tables.size()), AsInt64(features.size())};
  for (const Table& table : tables) {
    plan.insert(plan.end(), {table.width, table.counted ? 1 : 0, AsInt64(table.devices.size())});
    plan.insert(plan.end(), table.devices.begin(), table.devices.end());
  }
  for (const Feature& it : features) {
    plan.insert(plan.end(), {it.table, static_cast<std::int64_t>(it.pooling), it.offsets ? 1 : 0,
                             it.weights ? 1 : 0});
  }
  return {{"plan", std::move(plan)}, {"outputs", AsInt64(outputs)}};
}

Result<RoutingPlan> RoutingPlan::Decode(const Attributes& attributes) {
  PLAIT_TRY(const Ints numbers, attributes.Get<Ints>("plan"));
  std::size_t read = 0;
  bool sound = true;
  const auto next = [&](std::int64_t least, std::int64_t most) {
    sound = sound && read < numbers.size() && numbers[read] >= least && numbers[read] <= most;
    return sound ? numbers[read++] : least;
  };
  RoutingPlan plan = {.devices = next(1, kMostOutputs - 1)};
  plan.tables.resize(next(1, AsInt64(numbers.size())));
  plan.features.resize(next(1, AsInt64(numbers.size())));
  for (Table& table : plan.tables) {
    table = {next(1, table::kWidest), next(0, 1) != 0, Ints(next(1, plan.devices))};
    for (std::int64_t& device : table.devices) device = next(0, plan.devices - 1);
  }
  for (Feature& feature : plan.features) {
    feature = {next(0, AsInt64(plan.tables.size()) - 1), static_cast<Pooling>(next(0, 2)),
               next(0, 1) != 0, next(0, 1) != 0};
  }
  if (sound && read == numbers.size()) return plan;
  return Invalid("its plan is malformed");
}

void AddRouting(Registry& registry) {
  registry.Add(RoutingOp("table_route", InferRoute, Route));
  registry.Add(RoutingOp("table_combine", InferCombine, CombineRows));
  registry.Add(RoutingOp("table_spread", InferSpread, SpreadGradients));
}

}  // namespace plait::kernels
