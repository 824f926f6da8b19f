// The Client's ops: uploads, kernels, copies, calls and fetches.

#include <algorithm>
#include <numeric>

#include "eager/client.h"
#include "kernels/rules.h"

namespace plait::eager {
namespace {

using kernels::Access;

std::optional<std::size_t> BytesOf(const Ref& ref) {
  const Op& op = *ref.op;
  const Dims* shape =
      op.settled ? &op.outputs[ref.output].shape : (ref.spec.shape ? &*ref.spec.shape : nullptr);
  if (shape == nullptr) return std::nullopt;
  return kernels::Product(*shape, 0, shape->size()) * SizeOf(ref.spec.dtype);
}

// The operand has been resolved, and so is no number.
Input InputFor(const OpPtr& op, const Operand& operand, std::size_t& bytes) {
  if (const auto* ref = std::get_if<RefPtr>(&operand)) {
    Tracker::Follow(op, (*ref)->op);
    bytes += std::exchange((*ref)->unused_bytes, 0);
    return {(*ref)->place.handle};
  }
  bytes += std::get<Value>(operand)->bytes();
  return {.constant = std::get<Value>(operand)};
}

}  // namespace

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

Refs Client::Stillborn(const OpPtr& op, std::vector<Spec> specs, const Status& error) {
  tracker_.Poison(op, error);
  return Declare(op, std::move(specs));
}

Refs Client::Refuse(std::string name, std::vector<Spec> specs, const Wish& wish,
                    const Status& cause, const Operands& inputs) {
  const OpPtr op = tracker_.Make(std::move(name), wish.site);
  const Status poison = FirstPoison(inputs);
  return Stillborn(op, std::move(specs), poison.ok() ? tracker_.Word(*op, cause) : poison);
}

void Client::Keep(Ref& ref, const Queue& queue, std::uint32_t output) const {
  ref.place = {queue.number(), queue.generation(), {ref.op->id, output}};
  ref.graveyard = graveyard_;
}

RefPtr Client::Upload(Value value, const Wish& wish) {
  const Result<int> device = wish.mistake.ok() ? directory_->Choose(wish.device) : wish.mistake;
  if (device.ok()) return UploadTo(*device, std::move(value), wish);
  return Refuse("upload", {value ? kernels::SpecOf(value) : Spec()}, wish, device.status())[0];
}

RefPtr Client::UploadTo(int device, Value value, const Wish& wish) {
  Sweep();
  Queue& queue = QueueAt(device);
  const OpPtr op = tracker_.Make("upload", wish.site, device);
  RefPtr ref = Declare(op, {kernels::SpecOf(value)})[0];
  if (const Status status = Usable(queue); !status.ok()) {
    tracker_.Fail(op, status);
    return ref;
  }
  Keep(*ref, queue, 0);
  const std::size_t bytes = ref->unused_bytes = value->bytes();
  const std::uint64_t own = courier_.endpoint().incarnation;
  Item item = ItemOn(device);
  op->uses_link = bytes > kLargestInline;
  op->uses_link ? void(item.body = Receive{own}) : void(item.body = eager::Upload{value});
  tracker_.AddPart(op, queue, std::move(item), {0}, bytes);
  tracker_.Begin(op, wish.timeout);
  if (!op->uses_link) return ref;
  // How it ends shows in the worker's entry, or in the breaking of the link.
  const rendezvous::StepId step = {context(), op->id};
  courier_.Send(queue.welcome().endpoint, step, {own}, {std::move(value)}, [](const Status&) {});
  Tracker::Watch(op, [this, step] { courier_.Withdraw(step); });
  return ref;
}

RefPtr Client::Read(const RefPtr& ref, const Wish& wish) {
  if (!ref->spec.variable) return ref;
  return Run("read", {ref}, {}, {{}, wish.timeout, wish.site})[0];
}

RefPtr Client::Copy(const RefPtr& ref, const Wish& wish) {
  const RefPtr source = Read(ref, wish);
  const Result<int> device =
      wish.mistake.ok() ? directory_->Choose(wish.device, DeviceOf(*source)) : wish.mistake;
  if (!device.ok()) return Refuse("copy", {source->spec}, wish, device.status())[0];
  if (QueueAt(*device).number() != source->place.worker) return CopyTo(*device, source, wish);
  return Run("identity", {source}, {},
             {directory_->devices[*device].name, wish.timeout, wish.site})[0];
}

RefPtr Client::CopyTo(int device, const RefPtr& ref, const Wish& wish) {
  Sweep();
  Queue& to = QueueAt(device);
  const Status poison = Check(*ref);
  const bool possible = poison.ok() && to.up();
  if (possible) {
    Announce(*queues_[ref->place.worker]);
    Announce(to);
  }
  const OpPtr op = tracker_.Make("copy", wish.site, device);
  if (!possible) {
    return Stillborn(op, {ref->spec}, poison.ok() ? tracker_.Word(*op, to.loss()) : poison)[0];
  }
  Queue& from = *queues_[ref->place.worker];
  RefPtr copy = Declare(op, {ref->spec})[0];
  Keep(*copy, to, 0);
  copy->unused_bytes = BytesOf(*ref).value_or(0);
  Tracker::Follow(op, ref->op);
  tracker_.AddPart(op, from, {.body = Send{ref->place.handle, to.incarnation()}}, {},
                   std::exchange(ref->unused_bytes, 0));
  Item receive = ItemOn(device);
  receive.body = Receive{from.incarnation()};
  tracker_.AddPart(op, to, std::move(receive), {0});
  tracker_.Begin(op, wish.timeout);
  return copy;
}

RefPtr Client::Mirror(int device, const RefPtr& ref, const Wish& wish) {
  const int worker = directory_->devices[device].worker;
  if (ref->place.worker == worker) return ref;
  std::erase_if(ref->mirrors, [&](const Ref::Mirror& mirror) {
    return mirror.epoch != survey_->epoch || !Check(*mirror.copy).ok();
  });
  for (const Ref::Mirror& mirror : ref->mirrors) {
    if (mirror.copy->place.worker == worker) return mirror.copy;
  }
  // Others may come to share it, so it must not have this op's own deadline.
  RefPtr copy = CopyTo(device, ref, {.site = wish.site});
  ref->mirrors.push_back({copy, survey_->epoch});
  return copy;
}

Refs Client::Run(std::string_view name, Operands inputs, const Attributes& attributes,
                 const Wish& wish) {
  Sweep();
  const Result<const kernels::Op*> found = registry_->Find(name);
  if (!found.ok()) return Refuse(std::string(name), {Spec()}, wish, found.status());
  const kernels::Op& kind = **found;
  const auto* first = inputs.empty() ? nullptr : std::get_if<RefPtr>(inputs.data());
  const bool uses_variable =
      kind.access != Access::kNone && first != nullptr && (*first)->spec.variable;
  const bool has_effect = kind.access == Access::kWrite || kind.signature.stateful;

  int near = -1;
  for (const Operand& input : inputs) {
    const auto* ref = std::get_if<RefPtr>(&input);
    if (near < 0 && ref != nullptr) near = DeviceOf(**ref);
  }
  const Result<int> device =
      uses_variable && near >= 0 ? near : directory_->Choose(wish.device, near);
  std::vector<Spec> outputs;
  Status mistake = wish.mistake.ok() ? device.status() : wish.mistake;
  specs_.clear();
  if (wish.mistake.ok()) {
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
      *ref = Mirror(*device, Read(*ref, wish), wish);
      poison = Check(**ref);
    } else if (std::get<Value>(inputs[i])->bytes() > kLargestInline) {
      inputs[i] = UploadTo(*device, std::get<Value>(std::move(inputs[i])), wish);
    }
  }
  const OpPtr op = tracker_.Make(std::string(name), wish.site, device.ok() ? *device : -1);
  op->has_effect = has_effect;
  if (!poison.ok() || !mistake.ok()) {
    const Result<std::size_t> count = kind.CountOutputs(attributes);
    outputs.resize(count.ok() ? *count : 1, {.variable = name == "variable"});
    return Stillborn(op, std::move(outputs), poison.ok() ? tracker_.Word(*op, mistake) : poison);
  }

  Queue& queue = QueueAt(*device);
  const bool draws = inputs.empty() || kind.kernel == nullptr;
  Item item = ItemOn(*device);
  auto& run = item.body.emplace<RunOp>(RunOp{op->name, {}, attributes, draws ? NextSeed() : 0});
  std::size_t bytes = 0;
  run.inputs.reserve(inputs.size());
  for (const Operand& input : inputs) run.inputs.push_back(InputFor(op, input, bytes));
  Refs refs = Declare(op, std::move(outputs));
  std::vector<int> numbers(refs.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  for (const int number : numbers) Keep(*refs[number], queue, number);
  tracker_.AddPart(op, queue, std::move(item), std::move(numbers), bytes);
  tracker_.Begin(op, wish.timeout);
  return refs;
}

Result<std::vector<int>> Client::Bind(const graph::Draft& function, Operands& arguments,
                                      const Wish& wish) {
  PLAIT_RETURN_IF_ERROR(wish.mistake);
  PLAIT_RETURN_IF_ERROR(FirstPoison(arguments));
  PLAIT_RETURN_IF_ERROR(function.CheckArity(arguments.size()));
  std::vector<int> devices(arguments.size());
  std::vector<const Ref*> variables;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Spec& wanted = function.SpecOf({function.arguments[i]});
    Operand& argument = arguments[i];
    if (const auto* number = std::get_if<kernels::Number>(&argument)) {
      PLAIT_TRY(argument, kernels::ValueOf(*number, wanted.dtype));
    }
    if (auto* value = std::get_if<Value>(&argument)) {
      PLAIT_RETURN_IF_ERROR(function.CheckArgument(i, kernels::SpecOf(*value)));
      PLAIT_TRY(devices[i], directory_->Choose(wish.device));
      if ((*value)->bytes() > kLargestInline)
        argument = UploadTo(devices[i], std::move(*value), wish);
      continue;
    }
    auto& ref = std::get<RefPtr>(argument);
    if (!wanted.variable) ref = Read(ref, wish);
    if (ref->spec.shape || !ref->op->settled) {
      PLAIT_RETURN_IF_ERROR(function.CheckArgument(i, ref->spec));
    } else {
      const Spec now = {ref->spec.dtype, ref->op->outputs[ref->output].shape, ref->spec.variable};
      PLAIT_RETURN_IF_ERROR(function.CheckArgument(i, now));
    }
    if (wanted.variable) variables.push_back(ref.get());
    devices[i] = DeviceOf(*ref);
  }
  std::ranges::sort(variables);
  if (std::ranges::adjacent_find(variables) != variables.end()) return graph::SameVariableTwice();
  return devices;
}

void Client::Ship(Instance& instance, const Wish& wish) {
  for (Instance::Component& component : instance.components) {
    Queue& queue = *queues_[component.worker];
    Announce(queue);
    if (component.shipped) continue;
    const OpPtr op = tracker_.Make(instance.function->Title(), wish.site);
    component.shipped = std::make_shared<Ref>();
    component.shipped->op = op;
    Keep(*component.shipped, queue, 0);
    tracker_.AddPart(op, queue, {.body = std::move(component.code)}, {0}, component.bytes);
    tracker_.Begin(op, std::nullopt);
  }
}

std::pair<OpPtr, Refs> Client::Call(const std::shared_ptr<const graph::Draft>& function,
                                    const Result<std::shared_ptr<Instance>>& made,
                                    const Operands& arguments, const Wish& wish, bool record) {
  Sweep();
  Status poison = FirstPoison(arguments);
  Status mistake = made.ok() ? closed_ : made.status();
  for (std::size_t i = 0; mistake.ok() && i < (*made)->components.size(); ++i) {
    const Instance::Component& component = (*made)->components[i];
    const Queue& queue = *queues_[component.worker];
    mistake = Usable(queue);
    // It was placed for a worker that has come back since.
    if (queue.incarnation() != component.incarnation ||
        (component.shipped && component.shipped->place.generation != queue.generation())) {
      mistake = queue.loss();
    }
    if (component.shipped && poison.ok()) poison = component.shipped->op->error;
  }
  if (poison.ok() && mistake.ok()) Ship(**made, wish);

  const OpPtr op = tracker_.Make(function->Title(), wish.site);
  op->function = function;
  op->has_effect = !function->effects.empty();
  Refs results = Declare(op, function->ResultSpecs());
  if (!poison.ok() || !mistake.ok()) {
    tracker_.Poison(op, poison.ok() ? tracker_.Word(*op, mistake) : poison);
  } else {
    const Instance& instance = **made;
    const std::uint64_t seed = NextSeed();
    for (const Instance::Component& component : instance.components) {
      Queue& queue = *queues_[component.worker];
      Tracker::Follow(op, component.shipped->op);
      eager::Call call = {component.shipped->op->id, {}, seed, function->stateful >= 0, record};
      std::size_t bytes = 0;
      call.arguments.reserve(component.arguments.size());
      for (const int number : component.arguments) {
        call.arguments.push_back(InputFor(op, arguments[number], bytes));
        call.arguments.back().access = function->access[number];
      }
      for (std::uint32_t own = 0; const int number : component.results) {
        op->outputs[number].device = instance.result_devices[number];
        Keep(*results[number], queue, own++);
      }
      tracker_.AddPart(op, queue, {.body = std::move(call)}, component.results, bytes);
    }
    tracker_.Begin(op, wish.timeout);
  }
  // A function whose shipping has failed is made anew for the next call.
  if (made.ok()) {
    Tracker::Watch(op, [instance = *made] {
      for (const Instance::Component& component : instance->components) {
        if (component.shipped && !component.shipped->op->error.ok()) instance->spoilt = true;
      }
    });
  }
  return {op, std::move(results)};
}

CallStats Client::StatsOf(const Op& call) const {
  CallStats stats;
  for (const auto& [worker, details] : call.details) {
    stats.messages += details->messages;
    const std::vector<int>& devices = queues_[worker]->devices;
    for (const dataflow::NodeRecord& record : details->records) {
      if (static_cast<std::size_t>(record.origin) >= call.function->notes.size() ||
          static_cast<std::size_t>(record.device) >= devices.size()) {
        continue;
      }
      stats.nodes.push_back({call.function->Describe(record.origin),
                             directory_->devices[devices[record.device]].text,
                             Duration(record.start), Duration(record.duration), record.bytes});
    }
  }
  std::ranges::stable_sort(stats.nodes, {}, &NodeStats::start);
  return stats;
}

void Client::Cancel(const OpPtr& op) {
  if (!op->settled) tracker_.Fail(op, {Code::kCancelled, "it was cancelled"});
}

void Client::FetchOnLink(const OpPtr& op, const Ref& ref) {
  Queue& queue = *queues_[ref.place.worker];
  op->uses_link = true;
  ++op->waits;
  courier_.Reach(queue.welcome().endpoint);
  tracker_.AddPart(op, queue, {.body = Send{ref.place.handle, courier_.endpoint().incarnation}},
                   {});
  Tracker::Watch(op, [this, id = op->id] { steps_.Close(id); });
  steps_.Open(op->id)->Receive(
      {queue.incarnation()}, [this, op](Result<rendezvous::Bundle> bundle) {
        if (op->settled) return;
        if (!bundle.ok()) return tracker_.Advance(op, tracker_.Word(*op, bundle.status()));
        if (bundle->size() != 1 || !bundle->front()) {
          return tracker_.Fail(op, {Code::kInternal, "the worker sent something else"});
        }
        op->outputs[0].value = std::move(bundle->front());
        tracker_.Advance(op);
      });
}

void Client::Fetch(const RefPtr& given, std::function<void(Result<Value>)> done) {
  const RefPtr ref = Read(given, {.site = given->op->site});
  ref->op->observed = true;
  if (const Status poison = Check(*ref); !poison.ok()) return done(poison);
  Queue& queue = *queues_[ref->place.worker];
  const std::optional<std::size_t> bytes = BytesOf(*ref);
  // Whatever did not bring the value leaves its size known, so a second try does.
  const auto finish = [this, ref, done = std::move(done)](Output& output, const Status& error) {
    if (const Status poison = Check(*ref); !poison.ok()) return done(poison);
    if (!error.ok()) return done(error);
    output.value ? done(Value(output.value)) : Fetch(ref, done);
  };

  // A tiny value can come with its op's own entry, which saves a message each way.
  const auto part = std::ranges::find(ref->op->parts, queue.number(), &Op::Part::worker);
  if (part->open && bytes.value_or(0) <= kLargestPeek && ref->place.handle.output < kMostPeeks) {
    if (Item* unsent = queue.Unsent(part->position)) part->peeks = unsent->peek = true;
    if (part->peeks) {
      return Tracker::Watch(ref->op, [finish, ref] { finish(ref->op->outputs[ref->output], {}); });
    }
  }
  const OpPtr op = tracker_.Make("fetch", ref->op->site, DeviceOf(*ref));
  op->outputs = {{ref->spec.dtype}};
  Tracker::Follow(op, ref->op);
  if (bytes.value_or(0) > kLargestInline) {
    FetchOnLink(op, *ref);
  } else {
    op->fetches = true;
    tracker_.AddPart(op, queue, {.body = eager::Fetch{ref->place.handle, kLargestInline}}, {});
  }
  Tracker::Watch(op, [finish, &op = *op, known = bytes.has_value()] {
    const bool withheld = op.error.ok() && known && !op.outputs[0].value;
    finish(op.outputs[0],
           withheld ? Status(Code::kInternal, "the worker sent no value") : op.error);
  });
  tracker_.Begin(op, std::nullopt);
}

}  // namespace plait::eager
