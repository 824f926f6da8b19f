// The Client's calls of functions.

#include <algorithm>

#include "kernels/rules.h"
#include "remote/client/client.h"

namespace plait::eager {

Result<std::vector<int>> Client::Bind(const graph::Draft& function, Operands& arguments,
                                      const IssueOptions& how) {
  PLAIT_RETURN_IF_ERROR(how.mistake);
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
      PLAIT_TRY(devices[i], directory_->Choose(how.device));
      if ((*value)->bytes() > kLargestInline)
        argument = UploadTo(devices[i], std::move(*value), how);
      continue;
    }
    auto& ref = std::get<RefPtr>(argument);
    if (!wanted.variable) ref = Read(ref, how);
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

void Client::Ship(Instance& instance, const IssueOptions& how) {
  for (Instance::Component& component : instance.components) {
    Queue& queue = *queues_[component.worker];
    Announce(queue);
    if (component.shipped) continue;
    const OpPtr op = tracker_.Make(instance.function->Title(), how.site);
    component.shipped = std::make_shared<Ref>();
    component.shipped->op = op;
    Keep(*component.shipped, queue, 0);
    tracker_.AddPart(op, queue, {.body = std::move(component.code)}, {0}, component.bytes);
    tracker_.Begin(op, std::nullopt);
  }
}

std::pair<OpPtr, Refs> Client::Call(const std::shared_ptr<const graph::Draft>& function,
                                    const Result<std::shared_ptr<Instance>>& made,
                                    const Operands& arguments, const IssueOptions& how,
                                    bool record) {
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
  if (poison.ok() && mistake.ok()) Ship(**made, how);

  const OpPtr op = tracker_.Make(function->Title(), how.site);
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
      eager::RunFunction call = {
          component.shipped->op->id, {}, seed, !function->stateful.empty(), record};
      std::size_t bytes = component.inflow + (component.unknown_inflow ? queue.unknown_bytes() : 0);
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
    tracker_.Begin(op, how.timeout);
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

}  // namespace plait::eager
