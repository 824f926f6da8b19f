#include "collective/operation.h"

#include "collective/planner.h"
#include "tensor/mapped_heap.h"

namespace plait {

std::string TitleOf(std::string_view kind, std::string_view key, std::uint64_t number) {
  return key.empty() ? fmt::format("{} #{}", kind, number) : fmt::format("{} \"{}\"", kind, key);
}

std::string Operation::Title() const { return TitleOf(Name(call_.kind), stream_->key, number_); }

void Operation::Prepare(GroupState& group, Stream& stream, const Call& call,
                        std::unique_ptr<Detached> detached) {
  const Signature signature = Sign(call);
  if (!plan_ || signature != signature_ || group.id != plan_group_) {
    plan_ = group.PlanFor(signature, *call.options);
    signature_ = signature;
    plan_group_ = group.id;
  }
  group_ = &group;
  stream_ = &stream;
  number_ = stream.submitted++;
  call_ = call;
  if (detached) {
    detached_ = std::move(detached);
    call_.options = &(detached_->options = *call.options);
    if (call.input != nullptr) call_.input = &(detached_->input = *call.input);
    if (call.output != nullptr) {
      call_.output = call.output == call.input ? call_.input : &(detached_->output = *call.output);
    }
  }
  phase_ = Phase::kQueued;
  aborted_ = false;
  if (!cause_.ok()) cause_ = {};
  deadline = kNever;
  port_.members = group.members;
  port_.group = group.id;
  port_.key = stream.key;
  operands_.reduction = {signature.dtype, call.op, call.op == ReduceOp::kMean ? group.size() : 1};
}

void Operation::Start() {
  cause_ = staging_.Begin(call_, group_->rank, operands_);
  Wake();
  if (!cause_.ok()) return;
  const auto mapped = [](const void* data) {
    return data == nullptr || MappedHeap::Get().Find(data, 1);
  };
  operands_.mapped = plan_->if_mapped && mapped(operands_.input) && mapped(operands_.output);
  exchange_.Start(group_->pattern, signature_, *plan_, operands_, call_.signatures_sent);
  phase_ = Phase::kExchanging;
  TakeEarlyMessages();
}

void Operation::TakeEarlyMessages() {
  stream_->early.RemoveIf([&](const auto& early) { return Accept(early.first, early.second); });
}

bool Operation::Accept(int rank, Message* message) {
  const bool taken = phase_ == Phase::kExchanging ? exchange_.Accept(rank, message)
                                                  : running() && run_.Accept(rank, message);
  if (taken) Wake();
  return taken;
}

std::byte* Operation::PlaceFor(int rank, const Header& header) const {
  return phase_ == Phase::kMoving ? run_.PlaceFor(rank, header) : nullptr;
}

void Operation::OnSent(std::uint32_t cookie) {
  --port_.unfinished_sends;
  if (phase_ == Phase::kExchanging) {
    exchange_.OnSent(cookie);
  } else if (running()) {
    run_.OnSent(cookie);
  }
  Wake();
}

Status Operation::Advance() {
  awake_ = false;
  switch (phase_) {
    case Phase::kQueued:
      return std::exchange(cause_, {});  // Start failed, if anything did.
    case Phase::kExchanging:
      return AdvanceExchange();
    case Phase::kMoving:
    case Phase::kExplaining:
      return AdvancePlan();
    case Phase::kDraining:
      if (port_.unfinished_sends == 0) Enter(Phase::kDone);
      break;
    case Phase::kDone:
      break;
  }
  return {};
}

Status Operation::AdvanceExchange() {
  if (!exchange_.Advance(port_)) return {};
  if (!exchange_.error().ok()) return exchange_.error();
  if (!exchange_.agreed()) {
    StartExplaining();
  } else if (plan_->ride == Ride::kNone && !plan_->lanes.empty()) {
    Enter(Phase::kMoving);
    operands_.mapped = exchange_.all_mapped();
    run_.Start(operands_.mapped ? *plan_->if_mapped : *plan_, operands_);
  } else {
    staging_.Commit(call_);
    Enter(Phase::kDone);
    return {};
  }
  TakeEarlyMessages();
  return AdvancePlan();
}

Status Operation::AdvancePlan() {
  if (!run_.error().ok()) return run_.error();
  if (run_.Advance(port_)) Wake();
  if (!run_.issued_all() || port_.unfinished_sends > 0) return {};
  if (phase_ == Phase::kExplaining) {
    cause_ = ExplainMismatch(std::exchange(statements_, {}));
  } else {
    staging_.Commit(call_);
  }
  Enter(Phase::kDone);
  return {};
}

void Operation::StartExplaining() {
  Enter(Phase::kExplaining);
  const bool refused = call_.kind == Collective::kRefused;
  statements_.resize(group_->size());
  Statement& own = statements_[group_->rank];
  own = Statement::Of(signature_, refused ? detached_->refusal.message() : Describe(call_));
  explanation_plan_ = MakeGatherPlan(group_->topology, group_->rank, sizeof own);
  run_.Start(explanation_plan_, {.input = reinterpret_cast<std::byte*>(&own),
                                 .output = reinterpret_cast<std::byte*>(statements_.data())});
}

void Operation::Enter(Phase phase) {
  if (phase_ == Phase::kExchanging) {
    exchange_.Clear();
  } else if (running()) {
    run_.Clear();
  }
  phase_ = phase;
  if (phase != Phase::kDone) return;
  staging_.Clear();
  if (std::exchange(awake_, false)) ready_.RemoveIf([&](Operation* op) { return op == this; });
}

void Operation::Abort(const Status& cause) {
  if (phase_ >= Phase::kDraining) return;
  const bool started = running();
  cause_ = cause;
  aborted_ = true;
  Enter(Phase::kDraining);
  if (started) port_.peers->Withdraw(this);
  Wake();
}

bool Operation::Needs(int rank) const {
  return phase_ == Phase::kExchanging ? exchange_.Needs(rank) : running() && run_.Needs(rank);
}

std::vector<int> Operation::Awaited() const {
  if (!running()) return {};
  return phase_ == Phase::kExchanging ? exchange_.Awaited() : run_.Awaited();
}

}  // namespace plait
