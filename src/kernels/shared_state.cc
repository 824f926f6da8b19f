// The ops that reach a worker's tables and named variables. Only "shared_cut" runs on the thread
// that schedules, since the others may have to wait for a lock or the disk.

#include "kernels/invocation.h"
#include "table/service.h"

namespace plait::kernels {
namespace {

constexpr std::size_t kNeverSmall = kSmallWork + 1;

Result<Spec> InferLookup(Specs /*inputs*/, const Attributes& attributes) {
  PLAIT_TRY(const std::int64_t floats, attributes.Get<std::int64_t>("floats", -1));
  return Spec{DType::kFloat32, floats < 0 ? std::nullopt : std::optional(Dims{floats})};
}

Status LookUpRows(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(call.Expect(kNeverSmall));
  PLAIT_TRY(const bool read_only, call.attributes().Get<bool>("read_only"));
  PLAIT_TRY(const auto request, table::Request::Decode(call.attributes(), call.input(0)));
  const Dims shape = {static_cast<std::int64_t>(request.floats)};
  PLAIT_TRY(const Spec promised, call.Infer());
  if (promised.shape.value_or(shape) != shape)
    return Invalid("its ids have another number of rows");
  PLAIT_TRY(const Tensor* rows, call.Allocate(0, DType::kFloat32, shape));
  return call.state().Lookup(call.device(), request, read_only, rows->elements<float>().data());
}

Result<Spec> InferDone(Specs /*inputs*/, const Attributes& /*attributes*/) {
  return Spec{DType::kBool, Dims{0}};
}

Result<table::Update> ReadUpdate(Invocation& call) {
  const Attributes& attributes = call.attributes();
  table::Update update = {.origin = call.origin()};
  PLAIT_TRY(update.request, table::Request::Decode(attributes, call.input(0)));
  if (call.input(1).dtype() != DType::kFloat32 || call.input(1).count() != update.request.floats)
    return Invalid("the gradients do not fit the ids");
  update.gradients = call.input(1).elements<float>().data();
  PLAIT_TRY(update.trainer, attributes.Get<std::string>("trainer"));
  PLAIT_TRY(update.devices, attributes.Get<std::string>("devices"));
  PLAIT_TRY(update.stride, attributes.Get<std::int64_t>("stride"));
  PLAIT_TRY(update.position, attributes.Get<std::int64_t>("position"));
  PLAIT_RETURN_IF_ERROR(call.AllocateInferred().status());
  return update;
}

Future<> UpdateRows(KernelContext& context) {
  auto& call = static_cast<Invocation&>(context);
  Result<table::Update> update = ReadUpdate(call);
  if (!update.ok()) return Future<>::Ready(update.status());
  return call.state().Submit(call.device(), *std::move(update), call.cancellation());
}

Result<Spec> InferFacts(Specs /*inputs*/, const Attributes& /*attributes*/) {
  return Spec{DType::kFloat64, Dims{2}};
}

// Gives a shard's number of rows and its learning rate.
Status InspectShard(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(call.Expect(kNeverSmall));
  const std::array<std::int64_t, 1> no_ids = {};
  PLAIT_TRY(const auto request, table::Request::Decode(call.attributes(), Tensor::Of(no_ids)));
  std::optional<double> lr;
  if (call.attributes().Find("lr") != nullptr) {
    PLAIT_TRY(lr, call.attributes().Get<double>("lr"));
  }
  PLAIT_TRY(const Tensor* output, call.AllocateInferred());
  PLAIT_TRY(const auto facts, call.state().Inspect(call.device(), request.parts[0].shard, lr));
  std::ranges::copy(std::array{static_cast<double>(facts.rows), facts.lr},
                    output->elements<double>().begin());
  return {};
}

Result<Spec> InferNamedVariable(Specs /*inputs*/, const Attributes& attributes) {
  PLAIT_TRY(const DType dtype, attributes.Get<DType>("dtype"));
  PLAIT_TRY(const Ints shape, attributes.Get<Ints>("shape"));
  return Spec{dtype, Dims(shape), true};
}

Status OpenNamedVariable(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(call.Expect(kNeverSmall));
  PLAIT_TRY(const std::string name, call.attributes().Get<std::string>("name"));
  PLAIT_TRY(const std::int64_t identity, call.attributes().Get<std::int64_t>("identity"));
  PLAIT_TRY(const Spec wanted, call.Infer());
  PLAIT_TRY(const Value variable, call.state().OpenVariable(name, identity));
  if (const Spec found = SpecOf(variable); found != wanted)
    return Invalid("\"{}\" is now {}, and not {}", name, found.ToString(), wanted.ToString());
  call.outputs()[0] = variable;
  return {};
}

Result<Spec> InferText(Specs /*inputs*/, const Attributes& /*attributes*/) {
  return Spec{DType::kUInt8};
}

Status YieldText(Invocation& call, Result<std::string> text) {
  if (!text.ok()) return text.status();
  const Dims shape = {static_cast<std::int64_t>(text->size())};
  PLAIT_TRY(call.outputs()[0], Value::Copy(nullptr, Tensor(text->data(), DType::kUInt8, shape)));
  return {};
}

Status ServeRequest(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(call.Expect(kNeverSmall));
  if (!call.device().ends_with("/device:CPU:0")) return Invalid("it runs only on CPU:0");
  PLAIT_TRY(const std::string request, call.attributes().Get<std::string>("request"));
  return YieldText(call, call.state().Serve(request, call.origin().context,
                                            call.inputs() > 0 ? call.value(0) : Value()));
}

// Without inputs it is always run in a hurry, on the thread that knows the clients' items.
Status ServeCut(Invocation& call) {
  PLAIT_TRY(const std::string request, call.attributes().Get<std::string>("request"));
  return YieldText(call, call.state().Cut(request));
}

Op OnSharedState(Op op, bool in_order) {
  op.on_shared_state = true;
  op.signature.stateful = in_order;
  return op;
}

}  // namespace

void AddSharedState(Registry& registry) {
  registry.Add(OnSharedState(MakeOp("table_lookup", 1, InferLookup, LookUpRows,
                                    {"tables", "shards", "read_only", "floats"}),
                             true));
  Op update = MakeOp("table_update", 2, InferDone, nullptr,
                     {"tables", "shards", "trainer", "devices", "stride", "position"});
  update.start = UpdateRows;
  registry.Add(OnSharedState(std::move(update), true));
  registry.Add(OnSharedState(
      MakeOp("table_inspect", 0, InferFacts, InspectShard, {"tables", "shards", "lr"}), true));
  registry.Add(OnSharedState(MakeOp("named_variable", 0, InferNamedVariable, OpenNamedVariable,
                                    {"name", "identity", "dtype", "shape"}),
                             false));
  Op serve = MakeOp("shared_state", 0, InferText, ServeRequest, {"request"});
  serve.signature.most_inputs = 1;
  registry.Add(OnSharedState(std::move(serve), false));
  registry.Add(OnSharedState(MakeOp("shared_cut", 0, InferText, ServeCut, {"request"}), false));
}

}  // namespace plait::kernels
