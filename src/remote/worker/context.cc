#include "remote/worker/context.h"

#include <algorithm>

#include "remote/worker/worker.h"

namespace plait::eager {
namespace {

using kernels::Access;

constexpr int kTicksPerLease = 4;
constexpr int kTasksPerSlice = 64;

bool Computes(const Item& item) {
  return std::holds_alternative<RunOp>(item.body) || std::holds_alternative<RunFunction>(item.body);
}

std::size_t ConstantBytes(const Item& item) {
  const auto* run = std::get_if<RunOp>(&item.body);
  const auto* call = std::get_if<RunFunction>(&item.body);
  if (run == nullptr && call == nullptr) return 0;
  std::size_t bytes = 0;
  for (const Input& input : run != nullptr ? run->inputs : call->arguments) {
    bytes += input.constant ? input.constant->bytes() : 0;
  }
  return bytes;
}

}  // namespace

Context::Context(Worker& worker, ReplyWriter& replies)
    : worker_(worker),
      replies_(&replies),
      pacer_(worker.compute(), [&worker] { return worker.Crowded(); }, [this] { Wake(); }) {}

Status Context::Open(const Opening& opening) {
  if (opening_.context != 0) return Invalid("the stream has been opened already");
  if (opening.version != kVersion) {
    return {Code::kMismatch, fmt::format("the client speaks protocol version {} and the worker {}: "
                                         "install the same Plait release everywhere",
                                         opening.version, kVersion)};
  }
  if (opening.context == 0) return Invalid("a context id must not be 0");
  PLAIT_RETURN_IF_ERROR(worker_.Enrol(opening, shared_from_this()));
  opening_ = opening;
  members_[opening.client] = {opening.client};
  reply_.welcome = worker_.Greeting();
  lease_.emplace(worker_.scheduler());
  if (opening.lease > Duration::zero()) Tick();
  return {};
}

// Counting ticks, not time, spares the client when it is this process that was suspended.
void Context::Renew() {
  silent_ticks_ = 0;
  renewed_ = worker_.scheduler().Now();
}

void Context::Tick() {
  if (silent_ticks_++ <= kTicksPerLease) {
    return lease_->Start(opening_.lease / kTicksPerLease, [this] { Tick(); });
  }
  End({Code::kFailedPrecondition,
       fmt::format("the context expired, as the client was silent for its lease of {:g} s",
                   Seconds(opening_.lease))});
}

void Context::Take(Request request) {
  if (replies_ == nullptr) return;
  const auto self = shared_from_this();
  if (request.opening) {
    if (const Status status = Open(*request.opening); !status.ok()) return End(status);
  }
  if (opening_.context == 0) return End(Invalid("the first request must open a context"));
  if (request.items.size() > kWindowItems) {
    return End(Invalid("a request has more items than the limit of {}", kWindowItems));
  }
  Renew();
  const bool was_awake = std::exchange(awake_, true);
  reply_.answers = true;
  reply_.entries.resize(request.items.size());
  for (std::size_t entry = 0; Item & item : request.items) {
    reply_.entries[entry].id = item.id;
    Admit(std::move(item), entry++);
    Drain();
  }
  for (const Entry& entry : reply_.entries) {
    if (entry.pending) unfinished_.at(entry.id)->entry = Task::kAnswered;
  }
  awake_ = was_awake;
  Flush();
}

void Context::TakeNoMore() {
  closing_ = true;
  Wake();
}

void Context::Admit(Item item, std::size_t entry) {
  if (const auto* release = std::get_if<Release>(&item.body)) {
    const auto slot = slots_.extract(release->handle);
    if (!slot) return;
    slot.mapped()->Release();
    functions_ -= slot.mapped()->is_function ? 1 : 0;
    return;
  }
  if (const auto* cancel = std::get_if<Cancel>(&item.body)) return GiveUp(cancel->item);

  const std::size_t bytes = ConstantBytes(item);
  Status& refusal = reply_.entries[entry].error;
  if (item.id <= steps_.last()) {
    refusal = Invalid("the id {} does not follow {}: ids must rise", item.id, steps_.last());
  } else if (item.outputs > kernels::kMostOutputs) {
    refusal = Invalid("an item has more outputs than the limit of {}", kernels::kMostOutputs);
  } else if (unfinished_.size() >= 4 * kWindowItems || waiting_bytes_ > 4 * kWindowBytes) {
    refusal = {Code::kResourceExhausted, "the client has too much outstanding on the worker"};
  }
  if (!refusal.ok()) return steps_.Pass(item.id);

  const auto task = std::make_shared<Task>(
      Task{.item = std::move(item), .ticket = worker_.compute().Ticket(), .entry = entry});
  const std::uint64_t id = task->item.id;
  const auto& body = task->item.body;
  reply_.entries[entry].pending = true;
  if (unfinished_.empty()) pacer_.SetOldest(task->ticket);
  unfinished_.emplace_hint(unfinished_.end(), id, task);
  waiting_bytes_ += task->bytes = bytes;
  if (std::holds_alternative<RunFunction>(body) || std::holds_alternative<Receive>(body) ||
      std::holds_alternative<Send>(body)) {
    task->table = steps_.Open(id);
  } else {
    steps_.Pass(id);
  }
  task->blockers = 1;
  const Status status = Prepare(task);
  for (std::uint32_t output = 0; output < task->item.outputs; ++output) {
    const SlotPtr& slot = task->outputs.emplace_back(std::make_shared<Slot>());
    slot->device = task->item.device;
    slot->is_function = std::holds_alternative<Register>(body);
    functions_ += slot->is_function ? 1 : 0;
    slots_.emplace(HandleId{id, output}, slot);
  }
  status.ok() ? Unblock(task) : Finish(task, status);
}

// Finds what the task must wait for.
Status Context::Prepare(const TaskPtr& task) {
  const Item& item = task->item;
  if (item.device < 0 || std::cmp_greater_equal(item.device, worker_.devices().size())) {
    return Invalid("the worker has no device {}", item.device);
  }
  if (const auto* run = std::get_if<RunOp>(&item.body)) {
    PLAIT_TRY(task->op, worker_.registry().Find(run->op));
    PLAIT_RETURN_IF_ERROR(task->op->CheckUse(run->inputs.size(), run->attributes, item.outputs));
    task->inputs.reserve(run->inputs.size());
    for (const Input& input : run->inputs) {
      PLAIT_RETURN_IF_ERROR(
          Await(task, input, task->inputs.empty() ? task->op->access : Access::kNone));
    }
    uses_shared_state_ |= task->op->on_shared_state;
    if (task->op->signature.stateful) Claim(task, stateful_, true);
    return task->op->on_storages ? Consume(*run) : Status();
  }
  if (const auto* call = std::get_if<RunFunction>(&item.body)) {
    PLAIT_RETURN_IF_ERROR(Await(task, {{call->function}}, Access::kNone));
    for (const Input& argument : call->arguments) {
      PLAIT_RETURN_IF_ERROR(Await(task, argument, argument.access));
    }
    uses_shared_state_ |= call->stateful;
    if (call->stateful) Claim(task, stateful_, true);
    return {};
  }
  if (const auto* malformed = std::get_if<Malformed>(&item.body)) return malformed->why;
  const bool makes_one = std::holds_alternative<Upload>(item.body) ||
                         std::holds_alternative<Receive>(item.body) ||
                         std::holds_alternative<Register>(item.body);
  if (item.outputs != (makes_one ? 1 : 0)) {
    return Invalid("the item has {} outputs, not {}", makes_one ? 1 : 0, item.outputs);
  }
  if (const auto* fetch = std::get_if<Fetch>(&item.body)) return Await(task, {fetch->handle}, {});
  if (const auto* send = std::get_if<Send>(&item.body)) return Await(task, {send->handle}, {});
  if (std::holds_alternative<Wait>(item.body) && unfinished_.size() > 1) ++task->blockers;
  return {};
}

// Its release would come too late for the op, which may have begun by then.
Status Context::Consume(const RunOp& run) {
  PLAIT_TRY(const Ints consumed, run.attributes.Get<Ints>("consumes", Ints()));
  for (const std::int64_t input : consumed) {
    if (input < 0 || std::cmp_greater_equal(input, run.inputs.size())) {
      return Invalid("it has no input {} to consume", input);
    }
    if (run.inputs[input].constant) continue;
    if (const auto slot = slots_.extract(run.inputs[input].handle)) slot.mapped()->Release();
  }
  return {};
}

Status Context::Await(const TaskPtr& task, const Input& input, Access access) {
  if (input.constant) {
    task->inputs.emplace_back();
    return {};
  }
  const auto known = slots_.find(input.handle);
  if (known == slots_.end()) {
    return Invalid("there is no handle {}:{}", input.handle.item, input.handle.output);
  }
  const SlotPtr& slot = task->inputs.emplace_back(known->second);
  PLAIT_RETURN_IF_ERROR(slot->poison);
  if (slot->is_function !=
      (task->inputs.size() == 1 && std::holds_alternative<RunFunction>(task->item.body))) {
    return Invalid("item {} is {}a function", input.handle.item, slot->is_function ? "" : "not ");
  }
  if (!slot->settled && slot->waiters.emplace(task->item.id, task).second) ++task->blockers;
  if (access == Access::kNone) return {};
  if (slot->last_claimed_by == task->item.id) return Invalid("it is given a variable twice");
  Claim(task, slot, access == Access::kWrite);
  return {};
}

void Context::Claim(const TaskPtr& task, const SlotPtr& slot, bool writes) {
  slot->last_claimed_by = task->item.id;
  task->claims.push_back(slot);
  if (!slot->turns.Claim(task, writes)) ++task->blockers;
}

void Context::Unblock(const TaskPtr& task) {
  if (--task->blockers == 0) ready_.Push({task, {}});
}

void Context::GiveUp(std::uint64_t id) {
  steps_.Pass(id);
  const auto known = unfinished_.find(id);
  if (known == unfinished_.end()) return;
  const TaskPtr task = known->second;
  const Status cause = GivenUp();
  task->abort ? std::exchange(task->abort, [](const Status&) {})(cause) : Finish(task, cause);
}

void Context::Settle(Task& task, const Status& status, std::span<Value> values, Entry& entry) {
  const auto poison = [&](const Status& cause, std::string_view what) {
    if (cause.derived()) return cause;
    return Status(cause.code(), fmt::format("{} item {}: {}", what, task.item.id, cause.message()),
                  {}, true);
  };
  for (std::size_t i = 0; i < task.outputs.size(); ++i) {
    Slot& slot = *task.outputs[i];
    slot.settled = true;
    if (!status.ok()) {
      slot.poison = poison(status, "an input comes from the failed");
    } else if (!slot.is_function) {
      Output& output = entry.outputs.emplace_back(Output{.device = slot.device});
      slot.value = std::move(values[i]);
      if (slot.value) {
        if (!slot.released) slot.pin.emplace(slot.value);
        Spec spec = kernels::SpecOf(slot.value);
        output.dtype = spec.dtype;
        output.shape = *std::move(spec.shape);
        const bool shown = task.item.peek && !spec.variable && i < kMostPeeks;
        if (shown && slot.value->bytes() <= kLargestPeek && slot.value->accelerator() == nullptr) {
          output.value = slot.value;
        }
      } else {
        slot.poison = poison(Invalid("its output {} is dead", i), "an input comes from");
      }
    }
    for (const auto& [id, waiter] : std::exchange(slot.waiters, {})) {
      slot.poison.ok() ? Unblock(waiter) : ready_.Push({waiter, slot.poison});
    }
  }
}

void Context::Finish(const TaskPtr& task, const Status& outcome, std::span<Value> values,
                     std::shared_ptr<Details> details) {
  if (replies_ == nullptr || std::exchange(task->finished, true)) return;
  const std::uint64_t id = task->item.id;
  Entry& entry = task->entry != Task::kAnswered ? reply_.entries[task->entry]
                                                : reply_.finished.emplace_back(Entry{id});
  Status status = outcome;
  const auto* fetch = std::get_if<Fetch>(&task->item.body);
  for (Value& value : fetch == nullptr && status.ok() ? values : std::span<Value>()) {
    // A constant that came with the request counts against the memory limit once it is kept.
    if (!value || value.variable() != nullptr || value.charged()) continue;
    Result<Value> copy = Value::Copy(worker_.devices()[0].host.ledger, *value);
    copy.ok() ? void(value = *std::move(copy)) : void(status = copy.status());
  }
  if (fetch != nullptr && status.ok()) {
    const Value& value = values[0];
    entry.outputs = {{value->dtype(), task->inputs[0]->device, value->shape(),
                      value->bytes() <= fetch->most_bytes ? value : Value()}};
  }
  if (task->span != 0) worker_.tracer()->End(task->span, status, dataflow::BytesOf(values));
  Settle(*task, status, values, entry);
  entry.pending = false;
  entry.error = status;
  entry.details = std::move(details);
  awaited_ |= !status.ok() || task->item.peek || task->op == nullptr || !task->op->on_storages;

  for (const SlotPtr& slot : task->inputs) {
    if (slot && !slot->settled) slot->waiters.erase(id);
  }
  for (const SlotPtr& slot : task->claims) {
    slot->turns.Leave(id, [this](const TaskPtr& next) { Unblock(next); });
  }
  if (const auto lane = lanes_.find(task->item.device); lane != lanes_.end()) {
    lane->second.waiting.erase(id);
  }
  held_back_.erase(id);
  if (task->table) {
    steps_.Close(id);
    if (!status.ok()) worker_.peer_pool().Withdraw({opening_.context, id});
  }
  waiting_bytes_ -= task->bytes;
  const bool oldest = unfinished_.begin()->first == id;
  const TaskPtr kept = std::move(unfinished_.extract(id).mapped());
  kept->Empty();
  if (oldest && !unfinished_.empty()) {
    const TaskPtr& next = unfinished_.begin()->second;
    pacer_.SetOldest(next->ticket);
    if (std::holds_alternative<Wait>(next->item.body)) Unblock(next);
  }
  Wake();
}

void Context::Wake() {
  if (replies_ == nullptr || std::exchange(awake_, true)) return;
  worker_.scheduler().Post([self = shared_from_this()] {
    if (self->replies_ == nullptr) return;
    self->Drain();
    self->awake_ = false;
    self->Flush();
  });
}

void Context::Drain() {
  for (int left = kTasksPerSlice; left > 0 && AnyReady(); --left) {
    if (ready_.empty()) {
      Start(held_back_.extract(held_back_.begin()).mapped());
      continue;
    }
    const auto [task, poison] = ready_.Pop();
    if (task->finished) continue;
    if (poison.ok() && Computes(task->item) && !pacer_.MayRun(task->ticket)) {
      held_back_.emplace(task->item.id, task);
    } else {
      poison.ok() ? Start(task) : Finish(task, poison);
    }
  }
  pacer_.Advance();
  if (AnyReady()) return;  // One of those may come before what waits for a device.
  for (auto& [device, lane] : lanes_) {
    if (!lane.busy && !lane.waiting.empty() && pacer_.MayRun(lane.waiting.begin()->second->ticket))
      Launch(lane);
  }
}

bool Context::AnyReady() const {
  return !ready_.empty() ||
         (!held_back_.empty() && pacer_.MayRun(held_back_.begin()->second->ticket));
}

// A model is a long run of ops that nobody waits for. A reply for each would take more of the cores
// than many of them do.
bool Context::MayHoldReply() const {
  constexpr Duration kLongestHold = std::chrono::milliseconds(20);
  const auto goes_on = [](const auto& it) { return it.second.busy && it.second.on_storages; };
  return !awaited_ && std::ranges::any_of(lanes_, goes_on) &&
         worker_.scheduler().Now() < last_reply_ + kLongestHold;
}

void Context::Flush() {
  constexpr std::size_t kWorthAReply = 1024;
  const bool busy = AnyReady();
  if (busy) Wake();
  const std::size_t least = !busy && !MayHoldReply() ? 1 : kWorthAReply;
  if (reply_.answers || !reply_.broken_links.empty() || reply_.finished.size() >= least) {
    awaited_ = false;
    last_reply_ = worker_.scheduler().Now();
    reply_.window = worker_.Window();
    replies_->Write(std::exchange(reply_, {}));
  }
  if (closing_ && unfinished_.empty()) End({});
}

void Context::OnBrokenLink(std::uint64_t peer, const Status& cause) {
  if (peer == opening_.client || !members_.contains(peer)) return;
  reply_.broken_links.push_back(
      {peer, std::string(cause.message()), cause.code() == Code::kResourceExhausted});
  Wake();
}

void Context::End(const Status& why, bool silently) {
  ReplyWriter* replies = std::exchange(replies_, nullptr);
  if (replies == nullptr) return;
  const auto self = shared_from_this();
  worker_.Strike(opening_.context, *this);
  lease_.reset();
  const Status cause(Code::kCancelled, "the context has ended", {}, true);
  for (const auto& [id, task] : std::exchange(unfinished_, {})) {
    if (task->abort) std::exchange(task->abort, nullptr)(cause);
    if (task->table) worker_.peer_pool().Withdraw({opening_.context, id});
    if (task->span != 0) worker_.tracer()->End(task->span, cause);
    task->Empty();
  }
  steps_.CloseAll();
  slots_.clear();
  held_back_.clear();
  lanes_.clear();
  ready_ = {};
  reply_ = {};
  if (!silently) replies->End(why);
}

void Context::Count(WorkerStats& stats) const {
  stats.live_tensors += slots_.size() - functions_;
  stats.live_functions += functions_;
  stats.live_steps += steps_.size();
  stats.queue_depth += unfinished_.size();
}

}  // namespace plait::eager
