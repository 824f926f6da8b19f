// The Client's ops: uploads, kernels and copies.

#include <algorithm>
#include <numeric>

#include "kernels/aten.h"
#include "kernels/rules.h"
#include "remote/client/client.h"

namespace plait::eager {

using kernels::Access;

std::optional<std::size_t> Client::BytesOf(const Ref& ref) {
  const Op& op = *ref.op;
  const Dims* shape =
      op.settled ? &op.outputs[ref.output].shape : (ref.spec.shape ? &*ref.spec.shape : nullptr);
  if (shape == nullptr) return std::nullopt;
  return kernels::Product(*shape, 0, shape->size()) * SizeOf(ref.spec.dtype);
}

// The operand has been resolved, and so is no number.
Input Client::InputFor(const OpPtr& op, const Operand& operand, std::size_t& bytes) {
  if (const auto* ref = std::get_if<RefPtr>(&operand)) {
    Tracker::Follow(op, (*ref)->op);
    bytes += std::exchange((*ref)->unused_bytes, 0);
    return {(*ref)->place.handle};
  }
  bytes += std::get<Value>(operand)->bytes();
  return {.constant = std::get<Value>(operand)};
}

Status Client::Usable(const Queue& queue) const {
  PLAIT_RETURN_IF_ERROR(closed_);
  return queue.up() ? Status() : queue.loss();
}

Status Client::Check(const Ref& ref) const {
  const Op& op = *ref.op;
  PLAIT_RETURN_IF_ERROR(op.error);
  PLAIT_RETURN_IF_ERROR(closed_);
  const auto about = [&] {
    const std::string where = graph::ToString(op.site);
    return fmt::format("result {} of {}{}", ref.output, op.name,
                       where.empty() ? "" : ", issued at " + where + ",");
  };
  const Queue& queue = *queues_[ref.place.worker];
  if (!queue.up() || queue.generation() != ref.place.generation) {
    return queue.loss().WithContext(about() + " is gone");
  }
  if (!op.settled || op.outputs[ref.output].dtype != DType::kBytes || !op.function) return {};
  const graph::Draft& function = *op.function;
  const int source = function.graph.nodes[function.results[ref.output]].inputs[0].node;
  return Invalid("{} is dead: it comes from {}, on a branch that was not taken", about(),
                 function.Describe(source))
      .WithTask(queue.task());
}

Status Client::FirstPoison(const Operands& operands) const {
  for (const Operand& operand : operands) {
    if (const auto* ref = std::get_if<RefPtr>(&operand)) PLAIT_RETURN_IF_ERROR(Check(**ref));
  }
  return {};
}

Refs Client::Declare(const OpPtr& op, std::vector<Spec> specs) {
  Refs refs(specs.size());
  op->outputs.resize(specs.size());
  for (std::size_t i = 0; i < specs.size(); ++i) {
    op->outputs[i].dtype = specs[i].dtype;
    op->outputs[i].device = op->device;
    refs[i] = std::make_shared<Ref>();
    refs[i]->op = op;
    refs[i]->output = static_cast<int>(i);
    refs[i]->spec = std::move(specs[i]);
  }
  return refs;
}

Refs Client::Rejected(const OpPtr& op, std::vector<Spec> specs, const Status& error) {
  tracker_.Poison(op, error);
  return Declare(op, std::move(specs));
}

Refs Client::Refuse(std::string name, std::vector<Spec> specs, const IssueOptions& how,
                    const Status& cause, const Operands& inputs) {
  const OpPtr op = tracker_.Make(std::move(name), how.site);
  const Status poison = FirstPoison(inputs);
  return Rejected(op, std::move(specs), poison.ok() ? tracker_.Word(*op, cause) : poison);
}

void Client::Keep(Ref& ref, const Queue& queue, std::uint32_t output) const {
  ref.place = {queue.number(), queue.generation(), {ref.op->id, output}};
  ref.releases = releases_;
}

RefPtr Client::Upload(Value value, const IssueOptions& how) {
  const Result<int> device = how.mistake.ok() ? directory_->Choose(how.device) : how.mistake;
  if (device.ok()) return UploadTo(*device, std::move(value), how);
  return Refuse("upload", {value ? kernels::SpecOf(value) : Spec()}, how, device.status())[0];
}

RefPtr Client::UploadTo(int device, Value value, const IssueOptions& how) {
  Sweep();
  Queue& queue = QueueAt(device);
  const OpPtr op = tracker_.Make("upload", how.site, device);
  RefPtr ref = Declare(op, {kernels::SpecOf(value)})[0];
  if (const Status status = Usable(queue); !status.ok()) {
    tracker_.Fail(op, status);
    return ref;
  }
  Keep(*ref, queue, 0);
  const std::size_t bytes = ref->unused_bytes = value->bytes();
  const std::uint64_t own = peer_pool_.endpoint().incarnation;
  Item item = ItemOn(device);
  op->uses_link = bytes > kLargestInline;
  op->uses_link ? void(item.body = Receive{own}) : void(item.body = eager::Upload{value});
  tracker_.AddPart(op, queue, std::move(item), {0}, bytes);
  tracker_.Begin(op, how.timeout);
  if (!op->uses_link) return ref;
  // How it ends shows in the worker's entry, or in the breaking of the link.
  const rendezvous::StepId step = {context(), op->id};
  peer_pool_.ChannelTo(queue.welcome().endpoint)
      .Send(step, {own}, {std::move(value)}, [](const Status&) {});
  Tracker::Watch(op, [this, step] { peer_pool_.Withdraw(step); });
  return ref;
}

RefPtr Client::Read(const RefPtr& ref, const IssueOptions& how) {
  if (!ref->spec.variable) return ref;
  return Run("read", {ref}, {}, {{}, how.timeout, how.site})[0];
}

RefPtr Client::Copy(const RefPtr& ref, const IssueOptions& how) {
  const RefPtr source = Read(ref, how);
  const Result<int> device =
      how.mistake.ok() ? directory_->Choose(how.device, DeviceOf(*source)) : how.mistake;
  if (!device.ok()) return Refuse("copy", {source->spec}, how, device.status())[0];
  if (QueueAt(*device).number() != source->place.worker) return CopyTo(*device, source, how);
  return Run("identity", {source}, {},
             {directory_->devices[*device].name, how.timeout, how.site})[0];
}

RefPtr Client::CopyTo(int device, const RefPtr& ref, const IssueOptions& how) {
  Sweep();
  Queue& to = QueueAt(device);
  const Status poison = Check(*ref);
  const bool possible = poison.ok() && to.up();
  if (possible) {
    Announce(*queues_[ref->place.worker]);
    Announce(to);
  }
  const OpPtr op = tracker_.Make("copy", how.site, device);
  if (!possible) {
    return Rejected(op, {ref->spec}, poison.ok() ? tracker_.Word(*op, to.loss()) : poison)[0];
  }
  Queue& from = *queues_[ref->place.worker];
  RefPtr copy = Declare(op, {ref->spec})[0];
  Keep(*copy, to, 0);
  copy->unused_bytes = BytesOf(*ref).value_or(to.unknown_bytes());
  Tracker::Follow(op, ref->op);
  tracker_.AddPart(op, from, {.body = Send{ref->place.handle, to.incarnation()}}, {},
                   std::exchange(ref->unused_bytes, 0));
  Item receive = ItemOn(device);
  receive.body = Receive{from.incarnation()};
  tracker_.AddPart(op, to, std::move(receive), {0});
  tracker_.Begin(op, how.timeout);
  return copy;
}

RefPtr Client::Mirror(int device, const RefPtr& ref, const IssueOptions& how) {
  const int worker = directory_->devices[device].worker;
  if (ref->place.worker == worker) return ref;
  std::erase_if(ref->mirrors, [&](const Ref::Mirror& mirror) {
    return mirror.epoch != cluster_view_->epoch || !Check(*mirror.copy).ok();
  });
  for (const Ref::Mirror& mirror : ref->mirrors) {
    if (mirror.copy->place.worker == worker) return mirror.copy;
  }
  // Others may come to share it, so it must not have this op's own deadline.
  RefPtr copy = CopyTo(device, ref, {.site = how.site});
  ref->mirrors.push_back({copy, cluster_view_->epoch});
  return copy;
}

Refs Client::Run(std::string_view name, Operands inputs, const Attributes& attributes,
                 const IssueOptions& how) {
  Sweep();
  const Result<const kernels::Op*> found = registry_->Find(name);
  if (!found.ok()) return Refuse(std::string(name), {Spec()}, how, found.status());
  const kernels::Op& kind = **found;
  const auto* first = inputs.empty() ? nullptr : std::get_if<RefPtr>(inputs.data());
  const bool uses_variable =
      kind.access != Access::kNone && first != nullptr && (*first)->spec.variable;
  const bool has_effect = kind.access == Access::kWrite ||
                          (kind.on_shared_state ? name == "table_update" : kind.signature.stateful);

  int near = -1;
  for (const Operand& input : inputs) {
    const auto* ref = std::get_if<RefPtr>(&input);
    if (near < 0 && ref != nullptr) near = DeviceOf(**ref);
  }
  const Result<int> device =
      uses_variable && near >= 0 ? near : directory_->Choose(how.device, near);
  std::vector<Spec> outputs;
  Status mistake = how.mistake.ok() ? device.status() : how.mistake;
  specs_.clear();
  if (how.mistake.ok()) {
    Status status =
        kernels::Resolve<RefPtr>(kind, inputs, [](const RefPtr& ref) { return ref->spec; }, specs_);
    for (std::size_t i = uses_variable ? 1 : 0; i < specs_.size(); ++i) specs_[i].variable = false;
    if (status.ok()) status = kind.Infer(specs_, attributes, outputs);
    if (mistake.ok()) mistake = status;
  }
  if (mistake.ok()) mistake = Usable(QueueAt(*device));

  Status poison = FirstPoison(inputs);
  for (std::size_t i = uses_variable ? 1 : 0; mistake.ok() && poison.ok() && i < inputs.size();
       ++i) {
    if (auto* ref = std::get_if<RefPtr>(&inputs[i])) {
      if (!(*ref)->spec.variable && (*ref)->place.worker == QueueAt(*device).number()) continue;
      *ref = Mirror(*device, Read(*ref, how), how);
      poison = Check(**ref);
    } else if (std::get<Value>(inputs[i])->bytes() > kLargestInline) {
      inputs[i] = UploadTo(*device, std::get<Value>(std::move(inputs[i])), how);
    }
  }
  const OpPtr op = tracker_.Make(std::string(kernels::LabelOf(name, attributes)), how.site,
                                 device.ok() ? *device : -1);
  op->has_effect = has_effect;
  if (!poison.ok() || !mistake.ok()) {
    const Result<std::size_t> count = kind.CountOutputs(attributes);
    outputs.resize(count.ok() ? *count : 1, {.variable = name == "variable"});
    return Rejected(op, std::move(outputs), poison.ok() ? tracker_.Word(*op, mistake) : poison);
  }

  Queue& queue = QueueAt(*device);
  const bool draws = !kind.on_shared_state && (inputs.empty() || kind.kernel == nullptr);
  Item item = ItemOn(*device);
  auto& run =
      item.body.emplace<RunOp>(RunOp{std::string(name), {}, attributes, draws ? NextSeed() : 0});
  std::size_t bytes = 0;
  run.inputs.reserve(inputs.size());
  for (const Operand& input : inputs) run.inputs.push_back(InputFor(op, input, bytes));
  Refs refs = Declare(op, std::move(outputs));
  std::vector<int> numbers(refs.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  for (const int number : numbers) Keep(*refs[number], queue, number);
  tracker_.AddPart(op, queue, std::move(item), std::move(numbers), bytes);
  tracker_.Begin(op, how.timeout);
  return refs;
}

void Client::Cancel(const OpPtr& op) {
  if (!op->settled) tracker_.Fail(op, {Code::kCancelled, "it was cancelled"});
}

}  // namespace plait::eager
