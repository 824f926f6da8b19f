#include "collective/engine/operation.h"

#include <algorithm>

#include "base/out_of_memory.h"
#include "collective/algorithms/planner.h"
#include "tensor/mapped_heap.h"

namespace plait {
namespace {

bool AllMapped(const Buffers& buffers) {
  const auto mapped = [](const void* data) {
    return data == nullptr || MappedHeap::Get().Find(data, 0).has_value();
  };
  return buffers.strided_inputs.empty() && buffers.strided_outputs.empty() &&
         std::ranges::all_of(buffers.inputs, mapped) &&
         std::ranges::all_of(buffers.outputs, mapped);
}

void KeepCopy(Side& side, std::vector<Tensor>& tensors, std::vector<std::size_t>& counts) {
  tensors.assign(side.tensors.begin(), side.tensors.end());
  counts.assign(side.counts.begin(), side.counts.end());
  side.tensors = tensors;
  side.counts = counts;
}

}  // namespace

std::string TitleOf(std::string_view kind, std::string_view key, std::uint64_t number) {
  return key.empty() ? fmt::format("{} #{}", kind, number) : fmt::format("{} \"{}\"", kind, key);
}

std::string TitleOf(const Call& transfer) {
  const std::string peer = transfer.root < 0 ? "any rank" : fmt::format("rank {}", transfer.root);
  return fmt::format("{} {} with tag {}",
                     transfer.kind == Collective::kSend ? "send to" : "recv from", peer,
                     transfer.tag);
}

std::string Operation::Title() const {
  return IsTransfer(call_.kind) ? TitleOf(call_) : TitleOf(Name(call_.kind), stream_->key, number_);
}

void Operation::Prepare(GroupState& group, Stream& stream, const Call& call,
                        std::unique_ptr<Detached> detached) {
  Accelerator* accelerator = call.accelerator();
  if (accelerator != nullptr) {
    device_ = std::make_unique<DeviceRun>(*accelerator, bell_);
    for (const Side* side : {&call.input, &call.output}) device_->Follow(side->tensors);
  }
  buffers_.on_device = accelerator != nullptr;
  if (IsTransfer(call.kind)) {
    signature_ = {};
  } else {
    signature_ = Sign(call, group.rank, group.size());
    plan_ = group.PlanFor(signature_, call, buffers_.on_device);
  }
  group_ = &group;
  stream_ = &stream;
  number_ = stream.submitted++;
  call_ = call;
  if (detached) {
    detached_ = std::move(detached);
    call_.options = &(detached_->options = *call.options);
    KeepCopy(call_.input, detached_->inputs, detached_->input_counts);
    if (call.in_place() && call.input.parts == 1) {
      call_.output = call_.input;
    } else {
      KeepCopy(call_.output, detached_->outputs, detached_->output_counts);
    }
  }
  phase_ = Phase::kQueued;
  aborted_ = false;
  skipped_ = call.kind == Collective::kSkipped;
  if (!cause_.ok()) cause_ = {};
  started = deadline = blocked_since = kNever;
  first_in_queue = false;
  span = 0;
  port_.members = group.members;
  port_.group = group.id;
  port_.key = call_.options->key;
  port_.transfer = 0;
  port_.greets = &stream == &group.ordered && number_ == 0;
  buffers_.reduction = {signature_.dtype, call.op, call.op == ReduceOp::kMean ? group.size() : 1};
  buffers_.residual = call_.options->residual ? call_.options->residual->data() : nullptr;
  buffers_.mapped = false;
  if (IsTransfer(call.kind)) transfer_.Start(call_, group.mailbox);
}

void Operation::Start() {
  cause_ = staging_.Begin(call_, group_->rank, buffers_, device());
  Wake();
  if (!cause_.ok()) return;
  if (IsTransfer(call_.kind)) {
    phase_ = Phase::kMatching;
    if (device_) transfer_.Prefetch(buffers_, *device_);
    if (call_.kind == Collective::kSend) return group_->mailbox.AddSend(*this);
    return group_->mailbox.AddReceive(*this);
  }
  buffers_.mapped = plan_->if_mapped && AllMapped(buffers_);
  exchange_.Start(group_->pattern, signature_, *plan_, buffers_, call_.signatures_sent);
  phase_ = Phase::kExchanging;
  TakeEarlyMessages();
}

void Operation::TakeEarlyMessages() {
  stream_->early.RemoveIf([&](const auto& early) { return Accept(early.first, early.second); });
}

bool Operation::Accept(int rank, Message* message) {
  const bool taken = phase_ == Phase::kExchanging ? exchange_.Accept(rank, message)
                     : phase_ == Phase::kMatching ? transfer_.Accept(rank, message)
                                                  : follows_plan() && run_.Accept(rank, message);
  if (taken) Wake();
  return taken;
}

std::byte* Operation::PlaceFor(int rank, const Header& header) const {
  return phase_ == Phase::kMoving ? run_.PlaceFor(rank, header) : nullptr;
}

void Operation::OnSent(std::uint32_t cookie) {
  --port_.unfinished_sends;
  if (phase_ == Phase::kExchanging) exchange_.OnSent(cookie);
  if (follows_plan()) run_.OnSent(cookie);
  Wake();
}

Status Operation::Advance() {
  awake_ = false;
  try {
    const Status status = AdvancePhase();
    return device_ && status.ok() && running() ? device_->error() : status;
  } catch (const std::bad_alloc&) {
    return OutOfMemory("the call's buffers");
  }
}

// The first batch is what Start has gathered.
bool Operation::DeviceReady() {
  if (!device_) return true;
  if (!device_->CallerReady()) return false;
  if (device_->Submitted(DeviceRun::kWholeCall) == 0) device_->Submit(DeviceRun::kWholeCall);
  return device_->Ended(DeviceRun::kWholeCall) == device_->Submitted(DeviceRun::kWholeCall) &&
         device_->error().ok();
}

Status Operation::AdvancePhase() {
  switch (phase_) {
    case Phase::kQueued:
      return std::exchange(cause_, {});  // Start failed, if anything did.
    case Phase::kExchanging:
      return AdvanceExchange();
    case Phase::kMatching:
      return AdvanceTransfer();
    case Phase::kMoving:
    case Phase::kExplaining:
      return AdvancePlan();
    case Phase::kLanding:
      if (DeviceReady()) Enter(Phase::kDone);
      break;
    case Phase::kDraining:
      if (port_.unfinished_sends == 0 && (!device_ || device_->Idle())) Enter(Phase::kDone);
      break;
    case Phase::kDone:
      break;
  }
  return {};
}

Status Operation::AdvanceExchange() {
  if (!exchange_.Advance(port_)) return {};
  if (!exchange_.error().ok()) return exchange_.error();
  if (span != 0) tracer_->Meet(span);
  if (!exchange_.agreed()) {
    StartExplaining();
  } else if (plan_->lanes.empty() && !exchange_.any_on_device()) {
    return Succeed();
  } else {
    Enter(Phase::kMoving);
    if (exchange_.any_on_device()) plan_ = group_->PlanFor(signature_, call_, true);
    buffers_.mapped = exchange_.all_mapped();
    run_.Start(buffers_.mapped ? *plan_->if_mapped : *plan_, buffers_, device());
  }
  TakeEarlyMessages();
  return AdvancePlan();
}

Status Operation::AdvanceTransfer() {
  if (!DeviceReady()) return {};
  const Result<Transfer::Progress> progress = transfer_.Advance(*this, port_, buffers_);
  if (!progress.ok() || *progress == Transfer::Progress::kWaiting) return progress.status();
  if (*progress == Transfer::Progress::kDelivered) return Succeed();
  Enter(Phase::kMoving);
  port_.transfer = transfer_.number();
  own_plan_ = MakeTransferPlan(group_->topology, call_.kind == Collective::kSend, transfer_.peer(),
                               transfer_.bytes());
  run_.Start(own_plan_, buffers_, device());
  return AdvancePlan();
}

Status Operation::AdvancePlan() {
  if (!run_.error().ok()) return run_.error();
  if (phase_ == Phase::kMoving && !DeviceReady()) return {};
  if (run_.Advance(port_)) Wake();
  if (!run_.issued_all() || port_.unfinished_sends > 0) return {};
  if (phase_ == Phase::kMoving) return Succeed();
  skipped_ = statements_.AnySkipped();
  if (!skipped_) cause_ = statements_.Explain();
  statements_ = {};
  Enter(Phase::kDone);
  return {};
}

Status Operation::Succeed() {
  staging_.Commit();
  if (device_) {
    Enter(Phase::kLanding);
    device_->Submit(DeviceRun::kWholeCall);
  }
  if (DeviceReady()) Enter(Phase::kDone);
  return {};
}

void Operation::StartExplaining() {
  Enter(Phase::kExplaining);
  const bool refused = call_.kind == Collective::kRefused;
  statements_ =
      Statements(call_, signature_, refused ? detached_->refusal.message() : Describe(call_),
                 group_->rank, group_->size());
  own_plan_ = MakeGatherPlan(group_->topology, group_->rank, statements_.bytes_each());
  run_.Start(own_plan_, {.inputs = statements_.places().subspan(group_->rank, 1),
                         .outputs = statements_.places()});
}

void Operation::Enter(Phase phase) {
  if (phase_ == Phase::kExchanging) exchange_.Clear();
  if (phase_ == Phase::kMatching) transfer_.Clear();
  if (follows_plan()) run_.Clear();
  if (IsTransfer(call_.kind) && running() && phase >= Phase::kDraining)
    group_->mailbox.Remove(*this);
  phase_ = phase;
  if (phase != Phase::kDone) return;
  staging_.Clear();
  device_.reset();
  if (std::exchange(awake_, false)) ready_.RemoveIf([&](Operation* op) { return op == this; });
}

void Operation::Abort(const Status& cause) {
  if (phase_ >= Phase::kDraining) return;
  // Withdrawing searches the queue of every link.
  const bool used_links = follows_plan() || port_.unfinished_sends > 0;
  cause_ = cause;
  aborted_ = true;
  Enter(Phase::kDraining);
  if (used_links) port_.peers->Withdraw(this);
  Wake();
}

bool Operation::Needs(int rank) const {
  if (phase_ == Phase::kMatching) return transfer_.Needs(rank, port_);
  return phase_ == Phase::kExchanging ? exchange_.Needs(rank) : follows_plan() && run_.Needs(rank);
}

bool Operation::Expects(int rank) const {
  if (IsTransfer(call_.kind)) return Needs(rank);
  return phase_ == Phase::kExchanging ? exchange_.Expects(rank)
                                      : follows_plan() && run_.Expects(rank);
}

std::vector<int> Operation::Awaited() const {
  if (phase_ == Phase::kExchanging) return exchange_.Awaited();
  if (follows_plan()) return run_.Awaited();
  return phase_ == Phase::kMatching && transfer_.peer() >= 0 ? std::vector{transfer_.peer()}
                                                             : std::vector<int>();
}

}  // namespace plait
