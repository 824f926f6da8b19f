#include "remote/client/tracker.h"

#include <algorithm>

namespace plait::eager {

OpPtr Tracker::Make(std::string name, Site site, int device) {
  OpPtr op = std::make_shared<Op>();
  op->id = NextId();
  op->name = std::move(name);
  op->site = site;
  op->device = device;
  ++live_;
  return op;
}

void Tracker::Follow(const OpPtr& op, const OpPtr& input) {
  if (input->settled) return;
  input->dependents.push_back(op);
  ++op->waits;
  ++op->inputs_left;
  op->latest_input = input;
}

void Tracker::AddPart(const OpPtr& op, Queue& queue, Item item, std::vector<int> outputs,
                      std::size_t bytes) {
  // An op that brings next to nothing need not wait for the large ones before it.
  if (queue.load_items >= kWindowItems || (bytes > kLargestPeek && Full(queue))) {
    congested_ = true;
    fullest_ = &queue;
  }
  ++queue.load_items;
  queue.load_bytes += bytes;
  item.id = op->id;
  item.outputs = static_cast<std::uint32_t>(outputs.size());
  op->parts.push_back({.worker = queue.number(),
                       .position = queue.Push(std::move(item), op, bytes),
                       .bytes = bytes,
                       .outputs = std::move(outputs)});
  ++op->waits;
}

void Tracker::Begin(const OpPtr& op, std::optional<Duration> timeout) {
  if (tracer_ != nullptr) {
    op->span = tracer_->Begin({.scope = context_,
                               .step = op->id,
                               .kind = op->function ? Span::Kind::kCall : Span::Kind::kOp},
                              op->name);
  }
  if (op->waits == 0) return Settle(op, {});
  if (begun_.size() > 2 * live_ + 64) std::erase_if(begun_, [](auto& it) { return it->settled; });
  begun_.push_back(op);
  if (timeout) {
    op->deadline = kNever;
    op->timer = scheduler_.After(*timeout, [this, op, timeout] { Expire(op, *timeout); });
  } else {
    op->deadline = Later(scheduler_.Now(), timeout_);
    if (!alarm_set_ && op->deadline != kNever) CheckDeadlines();
  }
  for (const Op::Part& part : op->parts) queues_[part.worker]->Flush();
}

void Tracker::CheckDeadlines() {
  const TimePoint now = scheduler_.Now();
  std::vector<OpPtr> late;
  alarm_set_ = false;
  for (const OpPtr& op : begun_) {
    if (op->settled || op->deadline == kNever) continue;
    if (op->deadline > now) {
      alarm_set_ = true;
      alarm_.Start(op->deadline - now, [this] { CheckDeadlines(); });
      break;
    }
    late.push_back(op);
  }
  for (const OpPtr& op : late) Expire(op, timeout_);
}

void Tracker::Expire(const OpPtr& op, Duration timeout) {
  if (op->settled) return;
  // The workers to name are those of the earliest op which this one still waits for. Any of them
  // may only be waiting for another.
  constexpr std::size_t kMostNamed = 8;
  OpPtr first = op;
  for (OpPtr input; (input = first->latest_input.lock()) && !input->settled;) first = input;
  std::vector<const Queue*> slow;
  for (const Op::Part& part : first->parts) {
    if (first->inputs_left == 0 && part.open) slow.push_back(queues_[part.worker].get());
  }
  std::string who = slow.empty() ? "an input" : slow[0]->Describe();
  for (std::size_t i = 1; i < std::min(slow.size(), kMostNamed); ++i)
    who += " and " + slow[i]->Describe();
  if (slow.size() > kMostNamed) who += fmt::format(" and {} more", slow.size() - kMostNamed);
  if (first->name == "table_update")
    who += ", where a synchronous table waits for its other trainers";
  const Status cause(
      Code::kDeadlineExceeded,
      fmt::format("its deadline of {:g} s passed while it waited for {}", Seconds(timeout), who));
  Fail(op, slow.empty() ? cause : cause.WithTask(slow[0]->task()));
}

Status Tracker::Word(const Op& op, const Status& cause, int device, int node) const {
  const auto on = [&](int number) {
    return number < 0 ? "" : " on " + directory_->devices[number].text;
  };
  const std::string where = graph::ToString(op.site);
  std::string context = fmt::format("{}{}{} failed", op.name, on(op.device),
                                    where.empty() ? "" : ", issued at " + where + ",");
  if (op.function && node >= 0 && std::cmp_less(node, op.function->notes.size())) {
    context += fmt::format(": {}{}{}", op.function->scopes[op.function->notes[node].scope],
                           op.function->Describe(node), on(device));
  }
  const int culprit = device >= 0 ? device : op.device;
  Status error = cause.WithContext(context);
  if (!error.task().empty() || culprit < 0) return error;
  return error.WithTask(queues_[directory_->devices[culprit].worker]->task());
}

Status Tracker::OnEntry(Queue& queue, const OpPtr& op, Entry& entry) {
  if (op->settled) return {};
  Op::Part& part = *std::ranges::find(op->parts, queue.number(), &Op::Part::worker);
  const auto device_of = [&](int own) {
    return own >= 0 && std::cmp_less(own, queue.devices.size()) ? queue.devices[own] : -1;
  };
  if (!entry.error.ok()) {
    ClosePart(part);
    const Details* details = entry.details.get();
    Advance(op, Word(*op, entry.error.WithTask(queue.task()),
                     details != nullptr ? device_of(details->device) : -1,
                     details != nullptr ? details->node : -1));
    return {};
  }
  if (entry.outputs.size() != (op->fetches ? 1 : op->outputs.empty() ? 0 : part.outputs.size())) {
    return Violation("an entry does not have one shape for each output");
  }
  for (std::size_t i = 0; Output & output : entry.outputs) {
    Output& known = op->outputs[op->fetches ? 0 : part.outputs[i++]];
    output.device = device_of(output.device);
    if (output.device < 0 || (output.dtype != known.dtype && output.dtype != DType::kBytes)) {
      return Violation("an output has a wrong type or device");
    }
    known = std::move(output);
  }
  if (entry.details) op->details.emplace_back(queue.number(), std::move(entry.details));
  ClosePart(part);
  Advance(op);
  return {};
}

void Tracker::ClosePart(Op::Part& part) {
  part.open = false;
  Queue& queue = *queues_[part.worker];
  --queue.load_items;
  queue.load_bytes -= part.bytes;
  // Half of the window, so that the caller is not woken for every op.
  if (blocked_.empty() || queue.load_items > kWindowItems / 2 ||
      queue.load_bytes > queue.window() / 2) {
    return;
  }
  for (auto& [awaited, callback] : std::exchange(blocked_, {})) {
    awaited == &queue ? callback() : void(blocked_.emplace_back(awaited, std::move(callback)));
  }
}

void Tracker::WhenRoom(std::function<void()> callback) {
  congested_ = false;
  Full(*fullest_) ? void(blocked_.emplace_back(fullest_, std::move(callback))) : callback();
}

// The root of a derived error is in an input or in another part, so those are heard out first. The
// other parts may be waiting for the one that has given up, and so are told to stop.
bool Tracker::Decided(Op& op) {
  if (op.echo.ok() || op.inputs_left > 0) return op.waits == 0;
  if (!std::exchange(op.recalled, true)) {
    for (Op::Part& part : op.parts) {
      Queue& queue = *queues_[part.worker];
      if (!part.open || !queue.up()) continue;
      if (queue.Unsent(part.position) != nullptr) ClosePart(part);
      queue.GiveUp(part.position, op.id);
      queue.Flush();
    }
  }
  return std::ranges::none_of(op.parts, &Op::Part::open);
}

void Tracker::Advance(const OpPtr& op) {
  --op->waits;
  if (!op->settled && Decided(*op)) Settle(op, op->echo);
}

void Tracker::Advance(const OpPtr& op, const Status& error) {
  if (!error.derived()) return Poison(op, error);
  if (op->echo.ok()) op->echo = error;
  Advance(op);
}

void Tracker::Poison(const OpPtr& op, const Status& error) {
  if (!op->settled) Settle(op, error);
}

void Tracker::Settle(const OpPtr& first, const Status& outcome) {
  const auto mark = [this](const OpPtr& op, const Status& error) {
    op->settled = true;
    op->error = error;
    settling_.Push(op);
  };
  mark(first, outcome);
  if (std::exchange(busy_, true)) return;
  bool cancels = false;
  while (!settling_.empty()) {
    const OpPtr op = settling_.Pop();
    --live_;
    if (op->span != 0) tracer_->End(op->span, op->error);
    if (op->has_effect && lost_effect_.ok()) lost_effect_ = op->error;
    if (op->timer != 0) scheduler_.Cancel(op->timer);
    for (Op::Part& part : op->parts) {
      if (!part.open) continue;
      Queue& queue = *queues_[part.worker];
      if (queue.up()) queue.GiveUp(part.position, op->id);
      ClosePart(part);
      cancels = true;
    }
    for (const OpPtr& dependent : std::exchange(op->dependents, {})) {
      if (dependent->settled) continue;
      --dependent->inputs_left;
      --dependent->waits;
      if (!op->error.ok()) {
        mark(dependent, op->error);
      } else if (Decided(*dependent)) {
        mark(dependent, dependent->echo);
      }
    }
    for (const auto& watcher : std::exchange(op->watchers, {})) watcher();
    for (Output& output : op->outputs) output.value = {};
  }
  busy_ = false;
  while (!begun_.empty() && begun_.front()->settled) begun_.pop_front();
  if (!cancels) return;
  for (const auto& queue : queues_) queue->Flush();
}

void Tracker::FailIf(const std::function<bool(const Op&)>& affected, const Status& cause) {
  for (const OpPtr& op : std::vector(begun_.begin(), begun_.end())) {
    if (!op->settled && affected(*op)) Fail(op, cause);
  }
}

void Tracker::Watch(const OpPtr& op, std::function<void()> watcher) {
  op->settled ? watcher() : op->watchers.push_back(std::move(watcher));
}

void Tracker::WatchAll(std::function<void()> watcher) {
  const std::shared_ptr<void> last(nullptr, [watcher = std::move(watcher)](void*) { watcher(); });
  for (const OpPtr& op : begun_) Watch(op, [last] {});
}

}  // namespace plait::eager
