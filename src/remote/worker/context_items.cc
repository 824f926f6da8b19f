// What each kind of item does once its inputs exist.

#include "remote/worker/context.h"
#include "remote/worker/worker.h"

namespace plait::eager {
namespace {

using rendezvous::Bundle;

std::vector<Value> Gather(std::span<const SlotPtr> slots, const std::vector<Input>& inputs) {
  std::vector<Value> values(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    values[i] = slots[i] ? slots[i]->value : inputs[i].constant;
  }
  return values;
}

}  // namespace

void Context::BeginSpan(Task& task) const {
  const auto& body = task.item.body;
  Span span = {.scope = opening_.context, .step = task.item.id};
  const auto transfer = [&](Span::Kind kind, std::uint64_t source) {
    span.kind = kind;
    span.flow = dataflow::FlowOf(span.scope, span.step, {source});
  };
  if (std::holds_alternative<RunFunction>(body)) span.kind = Span::Kind::kCall;
  if (std::holds_alternative<Send>(body)) transfer(Span::Kind::kSend, worker_.incarnation());
  if (const auto* receive = std::get_if<Receive>(&body))
    transfer(Span::Kind::kReceive, receive->from);
  task.span = worker_.tracer()->Begin(span, NameOf(task.item));
}

void Context::Start(const TaskPtr& task) {
  if (worker_.tracer() != nullptr) BeginSpan(*task);
  auto& body = task->item.body;
  if (auto* run = std::get_if<RunOp>(&body)) return StartOp(task, *run);
  if (auto* call = std::get_if<RunFunction>(&body)) return StartCall(task, *call);
  if (auto* upload = std::get_if<Upload>(&body)) {
    return FinishIn(task, worker_.devices()[task->item.device].memory, std::move(upload->value));
  }
  if (auto* receive = std::get_if<Receive>(&body)) return StartReceive(task, receive->from);
  if (auto* function = std::get_if<Register>(&body)) return Compile(task, *function);
  if (auto* view = std::get_if<View>(&body)) return Finish(task, ChangeView(*view));
  if (std::holds_alternative<Wait>(body)) return Finish(task, {});
  if (std::holds_alternative<Report>(body)) {
    const auto details = std::make_shared<Details>(Details{worker_.Stats()});
    --details->stats->queue_depth;  // This item.
    return Finish(task, {}, {}, details);
  }
  Value value = task->inputs[0]->value;
  if (value.variable() != nullptr) return Finish(task, Invalid("a variable must be read first"));
  if (auto* send = std::get_if<Send>(&body)) return StartSend(task, send->to);
  std::uint64_t& most = std::get<Fetch>(body).most_bytes;
  most = std::min<std::uint64_t>(most == 0 ? kWindowBytes : most, kWindowBytes);
  if (value->bytes() > most) return Finish(task, {}, {&value, 1});  // Only its shape is given.
  FinishIn(task, worker_.devices()[0].host, std::move(value));
}

void Context::FinishIn(const TaskPtr& task, const Memory& memory, Value value) {
  kernels::Bring(worker_.compute(), memory, {std::move(value)},
                 [self = shared_from_this(), task](Result<Bundle> there) {
                   self->Finish(task, there.status(), there.ok() ? *there : std::span<Value>());
                 });
}

void Context::StartOp(const TaskPtr& task, RunOp& run) {
  std::vector<Value> inputs = Gather(task->inputs, run.inputs);
  std::vector<Value> outputs(task->outputs.size());
  kernels::Invocation call(*task->op, run.attributes, worker_.devices()[task->item.device], inputs,
                           outputs, run.seed);
  if (Status status; call.TryInHurry(status)) return Finish(task, status, outputs);
  lanes_[task->item.device].waiting.emplace(task->item.id, task);
}

void Context::Launch(Lane& lane) {
  const TaskPtr task = std::move(lane.waiting.extract(lane.waiting.begin()).mapped());
  auto& run = std::get<RunOp>(task->item.body);
  const auto job =
      std::make_shared<kernels::Job>(kernels::Job{task->op,
                                                  std::move(run.attributes),
                                                  worker_.devices()[task->item.device],
                                                  Gather(task->inputs, run.inputs),
                                                  std::vector<Value>(task->outputs.size()),
                                                  run.seed,
                                                  {},
                                                  task->ticket,
                                                  {opening_.context, task->item.id}});
  // What has been released meanwhile is now the kernel's alone, which may overwrite it.
  task->inputs.clear();
  task->abort = [scope = job->scope](const Status& /*cause*/) { scope.Cancel(); };
  lane.busy = true;
  lane.on_storages = task->op->on_storages;
  const auto self = shared_from_this();
  const auto done = [this, self, task, &job = *job](const Status& status) {
    std::vector<Value> outputs = std::move(job.outputs);
    const bool given_up = status.ok() && job.scope.cancelled();
    Finish(task, given_up ? GivenUp() : status, outputs);
  };
  kernels::Launch(worker_.compute(), job, done, [this, self, &lane] {
    if (replies_ == nullptr) return;
    lane.busy = false;
    Wake();
  });
}

Result<const rendezvous::Endpoint*> Context::Member(std::uint64_t incarnation) const {
  const auto member = members_.find(incarnation);
  if (member != members_.end()) return &member->second;
  return Status(Code::kPeerFailed,
                fmt::format("incarnation {:x} is not in view {}: that task has left or restarted",
                            incarnation, opening_.view));
}

Result<rendezvous::Channel*> Context::ChannelTo(std::uint64_t incarnation) const {
  if (replies_ == nullptr) return GivenUp();
  PLAIT_TRY(const rendezvous::Endpoint* member, Member(incarnation));
  return &worker_.peer_pool().ChannelTo(*member);
}

void Context::StartSend(const TaskPtr& task, std::uint64_t to) {
  const Result<rendezvous::Channel*> channel = ChannelTo(to);
  if (!channel.ok()) return Finish(task, channel.status());
  (*channel)->Send(
      {opening_.context, task->item.id}, {worker_.incarnation()}, {task->inputs[0]->value},
      [self = shared_from_this(), task](const Status& status) { self->Finish(task, status); });
}

void Context::StartReceive(const TaskPtr& task, std::uint64_t from) {
  if (const Status known = Member(from).status(); !known.ok()) return Finish(task, known);
  const std::shared_ptr<rendezvous::Table> table = task->table;
  const Memory* memory = &worker_.devices()[task->item.device].memory;
  const auto received = [self = shared_from_this(), task, memory](Result<Bundle> bundle) {
    if (!bundle.ok()) return self->Finish(task, bundle.status());
    if (bundle->size() != 1) return self->Finish(task, Invalid("it was sent a fused transfer"));
    self->FinishIn(task, *memory, std::move(bundle->front()));
  };
  table->Receive({from}, received, memory);
}

// On a device's thread, since a large graph takes long.
void Context::Compile(const TaskPtr& task, Register& function) {
  struct Compiling {
    std::vector<graph::Partition> partitions;
    std::optional<Result<std::shared_ptr<const dataflow::Program>>> program;
  };
  const auto job = std::make_shared<Compiling>(Compiling{std::move(function.partitions)});
  const auto work = [job, &registry = worker_.registry(), devices = worker_.devices().size()] {
    job->program =
        dataflow::Program::Compile(std::move(job->partitions), registry, static_cast<int>(devices));
  };
  const auto done = [self = shared_from_this(), task, job] {
    if (task->outputs.empty()) return;  // It was given up.
    if (job->program->ok()) task->outputs[0]->program = **job->program;
    self->Finish(task, job->program->status());
  };
  // A small one must not wait behind a long op.
  constexpr std::size_t kFewNodes = 2048;
  std::size_t nodes = 0;
  for (const graph::Partition& partition : job->partitions) nodes += partition.graph.nodes.size();
  if (nodes > kFewNodes) return worker_.compute().Run(task->item.device, task->ticket, work, done);
  work();
  done();
}

void Context::StartCall(const TaskPtr& task, RunFunction& call) {
  const std::shared_ptr<const dataflow::Program> program = task->inputs[0]->program;
  if (call.arguments.size() < program->arguments ||
      task->outputs.size() != program->result_devices.size()) {
    return Finish(task, Invalid("the function has {} arguments and {} results, not {} and {}",
                                program->arguments, program->result_devices.size(),
                                call.arguments.size(), task->outputs.size()));
  }
  for (std::size_t i = 0; i < task->outputs.size(); ++i) {
    task->outputs[i]->device = program->result_devices[i];
  }
  const auto self = shared_from_this();
  const dataflow::Peers peers = {
      [this](std::uint64_t incarnation) { return ChannelTo(incarnation); },
      [this] { worker_.peer_pool().Wake(); }};
  const auto done = [self, task, record = call.record](dataflow::Outcome outcome) {
    std::shared_ptr<Details> details;
    if (record || !outcome.status.ok()) {
      details = std::make_shared<Details>(Details{
          {}, std::move(outcome.records), outcome.messages, outcome.origin, outcome.device});
    }
    self->Finish(task, outcome.status, outcome.results, std::move(details));
  };
  const auto step = std::make_shared<dataflow::Step>(
      dataflow::Step::Setting{worker_.scheduler(),
                              worker_.compute(),
                              worker_.devices(),
                              worker_.incarnation(),
                              task->table,
                              peers,
                              call.seed,
                              call.record,
                              task->ticket,
                              worker_.tracer(),
                              {opening_.context, task->item.id},
                              std::bind_front(&Pacer::Launch, &pacer_)},
      program, Gather(std::span(task->inputs).subspan(1), call.arguments), done);
  task->inputs.clear();
  task->abort = [this, step, ticket = task->ticket](const Status& cause) {
    step->Abort(cause);
    pacer_.Dismiss(ticket);
  };
  step->Start();
}

Status Context::ChangeView(View& view) {
  if (view.id != opening_.view + 1) {
    return Invalid("view {} cannot follow view {}", view.id, opening_.view);
  }
  opening_.view = view.id;
  members_ = {{opening_.client, {opening_.client}}};
  for (rendezvous::Endpoint& member : view.members) {
    if (member.incarnation != worker_.incarnation()) members_[member.incarnation] = member;
  }
  return {};
}

}  // namespace plait::eager
