#include "dataflow/step.h"

#include <algorithm>
#include <cstring>

#include "base/hash.h"

namespace plait::dataflow {
namespace {

using graph::Kind;
using rendezvous::Bundle;

constexpr int kNodesPerSlice = 256;

rendezvous::Key KeyOf(Ready node, std::uint64_t source) {
  return {source, node.iteration->frame->id, node.iteration->number,
          static_cast<std::uint32_t>(node.item->node->number)};
}

}  // namespace

std::uint64_t FlowOf(std::uint64_t context, std::uint64_t step, const rendezvous::Key& key) {
  return Hash()
      .Add(context)
      .Add(step)
      .Add(key.source)
      .Add(key.frame)
      .Add(key.iteration)
      .Add(key.edge)
      .value();
}

std::uint64_t BytesOf(std::span<const Value> values) {
  std::uint64_t bytes = 0;
  for (const Value& value : values) bytes += value ? value->bytes() : 0;
  return bytes;
}

Step::Step(Setting setting, std::shared_ptr<const Program> program, std::vector<Value> arguments,
           std::function<void(Outcome)> done)
    : setting_(std::move(setting)),
      program_(std::move(program)),
      arguments_(std::move(arguments)),
      done_(std::move(done)),
      outputs_(program_->most_outputs) {
  outcome_.results.resize(program_->result_devices.size());
  if (setting_.record) {
    wall_clock_lead_ = std::chrono::system_clock::now().time_since_epoch() -
                       SystemClock().Now().time_since_epoch();
  }
}

void Step::Start() {
  frames_.Start(*program_);
  Advance();
}

void Step::Wake() {
  if (!std::exchange(awake_, true)) {
    setting_.scheduler.Post([self = shared_from_this()] { self->Advance(); });
  }
}

void Step::Advance() {
  if (!done_) return;
  awake_ = true;
  for (int left = kNodesPerSlice; left > 0 && !failed() && frames_.any_ready(); --left) {
    Run(frames_.Next());
  }
  awake_ = false;
  if (failed()) {
    frames_.Clear();
    lanes_.clear();
  }
  if (frames_.any_ready()) Wake();
  for (auto& [device, lane] : lanes_) {
    if (!lane.busy && !lane.waiting.empty()) Launch(lane);
  }
  if (!frames_.finished() || jobs_ > 0) return;
  if (resources_) resources_->Release();
  arguments_.clear();
  outputs_.clear();
  if (failed()) outcome_.results.clear();
  const Status status = outcome_.status;
  Outcome outcome = std::exchange(outcome_, {status});
  std::exchange(done_, nullptr)(std::move(outcome));
}

void Step::Abort(const Status& cause) {
  if (failed() || !done_) return;
  outcome_.status = cause;
  setting_.table->Abort(cause);
  if (scope_) scope_->Cancel();
  Wake();
}

void Step::Fail(Ready node, const Status& cause) {
  if (failed()) return;
  outcome_.origin = node.item->node->origin;
  outcome_.device = DeviceOf(node).index;
  Abort(cause);
}

void Step::Complete(Ready node, std::span<Value> outputs, bool dead) {
  for (Value& input : node.inputs()) input = {};
  frames_.Complete(node, outputs, dead);
}

void Step::Run(Ready node) {
  const Item& item = *node.item;
  const graph::Node& about = *item.node;
  const bool dead = node.dead();
  switch (item.kind) {
    case Kind::kMerge:
      return RunMerge(node);
    case Kind::kSend:
      return Send(node);
    case Kind::kReceive:
      return Receive(node);
    case Kind::kCollective:
      return Collect(node);
    case Kind::kEnter:
    case Kind::kExit:
    case Kind::kNextIteration: {
      Value value = std::move(node.inputs()[0]);
      return frames_.Cross(node, dead ? Value() : std::move(value));
    }
    default:
      break;
  }
  if (dead) return Complete(node, std::span(outputs_).first(about.outputs), true);
  switch (item.kind) {
    case Kind::kOp:
      return RunOp(node);
    case Kind::kSwitch:
      return RunSwitch(node);
    case Kind::kResult:
      outcome_.results[about.number] = std::move(node.inputs()[0]);
      return Complete(node, {});
    case Kind::kConstant:
      outputs_[0] = about.constant;
      break;
    case Kind::kArgument:
      outputs_[0] = arguments_[about.number];
      break;
    default:
      outputs_[0] = std::move(node.inputs()[0]);
  }
  Complete(node, std::span(outputs_).first(1));
}

std::uint64_t Step::SeedOf(Ready node) const {
  if (node.item->inputs > 0 && node.item->op->kernel != nullptr) return 0;  // It draws nothing.
  const Iteration& at = *node.iteration;
  return Hash()
      .Add(setting_.seed)
      .Add(node.item->node->origin)
      .Add(at.frame->id)
      .Add(at.number)
      .value();
}

void Step::RunOp(Ready node) {
  const graph::Node& about = *node.item->node;
  const std::span<Value> outputs = std::span(outputs_).first(about.outputs);
  const kernels::Device& device = DeviceOf(node);
  const TimePoint began = timed() ? SystemClock().Now() : TimePoint();
  kernels::Invocation call(*node.item->op, about.attributes, device, node.inputs(), outputs,
                           SeedOf(node));
  Status status;
  if (!call.TryInHurry(status)) {
    for (Value& output : outputs) output = {};
    return lanes_[device.index].waiting.push(node);
  }
  if (!status.ok()) return Fail(node, status);
  if (timed()) Record(node, began, SystemClock().Now(), outputs);
  Complete(node, outputs);
}

void Step::Launch(Lane& lane) {
  const Ready node = lane.waiting.top();
  lane.waiting.pop();
  lane.busy = true;
  ++jobs_;
  if (!scope_) {
    scope_.emplace();
    resources_ = std::make_shared<kernels::Resources>();
  }
  const std::span<Value> inputs = node.inputs();
  const auto job = std::make_shared<kernels::Job>(kernels::Job{
      node.item->op,
      node.item->node->attributes,
      DeviceOf(node),
      std::vector(std::move_iterator(inputs.begin()), std::move_iterator(inputs.end())),
      std::vector<Value>(node.item->node->outputs),
      SeedOf(node),
      *scope_,
      setting_.ticket,
      {setting_.id.context, setting_.id.step},
      resources_});
  const auto self = shared_from_this();
  const auto done = [this, self, node, &job = *job](const Status& status) {
    --jobs_;
    Wake();
    std::vector<Value> outputs = std::move(job.outputs);
    if (failed()) return;
    if (!status.ok()) return Fail(node, status);
    if (timed()) Record(node, job.began, job.ended, outputs);
    Complete(node, outputs);
  };
  setting_.launch(job, done, [this, self, &lane] {
    if (failed()) return;
    lane.busy = false;
    Wake();
  });
}

std::uint64_t Step::BeginSpan(Ready node, Span span) const {
  if (setting_.tracer == nullptr) return 0;
  const graph::Node& about = *node.item->node;
  span.scope = setting_.id.context;
  span.step = setting_.id.step;
  if (span.kind != Span::Kind::kNode) {
    span.flow =
        FlowOf(span.scope, span.step,
               KeyOf(node, span.kind == Span::Kind::kSend ? setting_.incarnation : about.peer));
  }
  const std::string& device = DeviceOf(node).name;
  return setting_.tracer->Begin(span, fmt::format("{}#{} on {}", NameOf(about), about.origin,
                                                  device.substr(device.rfind("/device:") + 8)));
}

void Step::EndSpan(std::uint64_t span, const Status& outcome, std::uint64_t bytes) const {
  if (span != 0) setting_.tracer->End(span, outcome, bytes);
}

void Step::Record(Ready node, TimePoint began, TimePoint ended, std::span<const Value> outputs) {
  const std::uint64_t bytes = BytesOf(outputs);
  BeginSpan(node, {.start = Tracer::Stamp(began),
                   .end = Tracer::Stamp(ended),
                   .bytes = bytes,
                   .kind = Span::Kind::kNode});
  if (!setting_.record || outcome_.records.size() == kMostRecords) return;
  outcome_.records.push_back({node.item->node->origin, DeviceOf(node).index,
                              (began.time_since_epoch() + wall_clock_lead_).count(),
                              (ended - began).count(), bytes});
}

void Step::Bring(Ready node, const Memory& memory, std::vector<Value> values,
                 std::function<void(std::vector<Value>)> then) {
  ++jobs_;
  kernels::Bring(
      setting_.compute, memory, std::move(values),
      [this, self = shared_from_this(), node, then = std::move(then)](Result<Bundle> brought) {
        --jobs_;
        Wake();
        if (failed()) return;
        brought.ok() ? then(*std::move(brought)) : Fail(node, brought.status());
      });
}

void Step::RunSwitch(Ready node) {
  const Value& predicate = node.inputs()[1];
  if (predicate->dtype() != DType::kBool || predicate->count() != 1) {
    return Fail(node, Invalid("the predicate must be one bool, but is {}",
                              kernels::SpecOf(predicate).ToString()));
  }
  if (predicate->accelerator() != nullptr) {
    return Bring(node, DeviceOf(node).host, {predicate}, [this, node](Bundle on_host) {
      node.inputs()[1] = std::move(on_host[0]);
      RunSwitch(node);
    });
  }
  outputs_[*predicate->data() != std::byte{} ? 1 : 0] = std::move(node.inputs()[0]);
  Complete(node, std::span(outputs_).first(2));
}

void Step::RunMerge(Ready node) {
  const std::span<Value> inputs = node.inputs();
  const std::span<Value> outputs = std::span(outputs_).first(node.item->node->outputs);
  const auto live = std::ranges::find_if(inputs, [](const Value& value) { return bool{value}; });
  if (live == inputs.end()) return Complete(node, outputs, true);
  if (outputs.size() > 1) {
    const auto index = static_cast<std::int32_t>(live - inputs.begin());
    Result<Value> value = Value::Copy(DeviceOf(node).host.ledger,
                                      Tensor(const_cast<std::int32_t*>(&index), DType::kInt32, {}));
    if (!value.ok()) return Fail(node, value.status());
    outputs[1] = *std::move(value);
  }
  outputs[0] = std::move(*live);
  Complete(node, outputs);
}

// It lasts until the bundle has left or been taken. That keeps a loop from running ever further
// ahead of its consumers.
void Step::Send(Ready node) {
  const std::span<Value> inputs = node.inputs();
  if (std::ranges::any_of(inputs, [](const Value& it) { return it && it.variable() != nullptr; })) {
    return Fail(node, Invalid("a variable cannot leave its device"));
  }
  Bundle bundle(std::move_iterator(inputs.begin()), std::move_iterator(inputs.end()));
  const rendezvous::Key key = KeyOf(node, setting_.incarnation);
  const std::uint64_t span = BeginSpan(node, {.bytes = BytesOf(bundle), .kind = Span::Kind::kSend});
  const auto sent = [this, self = shared_from_this(), node, span](const Status& status) {
    EndSpan(span, status);
    if (failed()) return;
    status.ok() ? Complete(node, {}) : Fail(node, status);
    Wake();
  };
  const std::uint64_t peer = node.item->node->peer;
  if (peer == setting_.incarnation) {
    return setting_.table->Send(key, rendezvous::AtHand(std::move(bundle), [sent] { sent({}); }));
  }
  ++outcome_.messages;
  const Result<rendezvous::Channel*> channel = setting_.peers.channel_to(peer);
  channel.ok() ? (*channel)->Send(setting_.id, key, std::move(bundle), sent)
               : sent(channel.status());
}

void Step::Receive(Ready node) {
  const std::uint64_t span = BeginSpan(node, {.kind = Span::Kind::kReceive});
  const auto received = [this, self = shared_from_this(), node, span](Result<Bundle> bundle) {
    EndSpan(span, bundle.status(), bundle.ok() ? BytesOf(*bundle) : 0);
    if (failed()) return;
    if (!bundle.ok()) return Fail(node, bundle.status());
    if (std::cmp_not_equal(bundle->size(), node.item->node->outputs)) {
      return Fail(node, Invalid("a transfer has {} values, but its receive expects {}",
                                bundle->size(), node.item->node->outputs));
    }
    const Memory& memory = DeviceOf(node).memory;
    if (std::ranges::all_of(*bundle, [&](const Value& it) { return memory.Holds(it); })) {
      return Deliver(node, *std::move(bundle));
    }
    Bring(node, memory, *std::move(bundle),
          [this, node](Bundle here) { Deliver(node, std::move(here)); });
  };
  setting_.table->Receive(KeyOf(node, node.item->node->peer), received, &DeviceOf(node).memory);
}

void Step::Collect(Ready node) {
  Value input = std::move(node.inputs()[0]);
  if (node.dead()) return JoinCircuit(node, {});
  if (input.variable() != nullptr) return Fail(node, Invalid("a variable must be read first"));
  Bundle alone(1);
  alone[0] = std::move(input);
  Bring(node, DeviceOf(node).memory, std::move(alone),
        [this, node](Bundle here) { JoinCircuit(node, std::move(here[0])); });
}

void Step::JoinCircuit(Ready node, Value input) {
  const rendezvous::Key key = KeyOf(node, 0);
  const std::shared_ptr<rendezvous::Circuit> circuit = setting_.table->CircuitOf(key);
  if (!circuit) return Fail(node, {Code::kCancelled, "the step has ended", {}, true});
  const TimePoint began = timed() ? SystemClock().Now() : TimePoint();
  const auto done = [this, self = shared_from_this(), node, key, began](Result<Value> output) {
    --jobs_;
    Wake();
    if (failed()) return;
    if (!output.ok()) return Fail(node, output.status());
    setting_.table->ForgetIfOver(key);
    if (*output && timed()) Record(node, began, SystemClock().Now(), {&*output, 1});
    Complete(node, {&*output, 1}, !*output);
  };
  const Status started =
      StartCollective({setting_.scheduler,
                       setting_.compute,
                       DeviceOf(node),
                       setting_.peers,
                       {setting_.id, key},
                       outcome_.messages},
                      *node.item->participation, *circuit, std::move(input), done);
  started.ok() ? void(++jobs_) : Fail(node, started);
}

void Step::Deliver(Ready node, Bundle bundle) {
  Complete(node, bundle, std::ranges::none_of(bundle, [](const Value& it) { return bool{it}; }));
  Wake();
}

}  // namespace plait::dataflow
