#include "sim/runtime.h"

namespace plait::sim {

Runtime::Runtime(World& world, std::string address)
    : address_(std::move(address)),
      host_(world),
      membership_({host_, host_, host_}),
      step_(host_),
      alarm_(host_) {
  host_.Freeze();  // Until it has started.
  (void)membership_.Listen(address_);
}

Runtime::~Runtime() {
  host_.Kill();
  if (executor_ && !closed_) CloseGroups("");
}

Future<> Runtime::Connect(const std::shared_ptr<const Roster>& roster, int rank,
                          Duration deadline) {
  executor_.emplace(membership_, host_, roster, rank,
                    Settings{.peer_timeout = kPeerTimeout, .stall_warning = kStallWarning});
  executor_->SetBell([this] {
    host_.Post([this] {
      executor_->OnBell();
      Wake();
    });
  });
  group_ = executor_->AddWorld("world", deadline);
  Future<> connected =
      membership_.Start({.roster = roster,
                         .rank = rank,
                         .peer_timeout = kPeerTimeout,
                         .on_event =
                             [this](JobEvent event) {
                               executor_->Handle(std::move(event));
                               Wake();
                             },
                         .activity =
                             [this] {
                               Activity activity;
                               executor_->Report(true, activity);
                               return activity;
                             },
                         .warn = [this](std::string_view text) { warnings_.emplace_back(text); }});
  host_.Thaw();
  return connected;
}

Future<> Runtime::Start(GroupState& group, const Call& call) {
  auto detached = std::make_unique<Operation::Detached>();
  Future<> future = detached->promise.emplace().future();
  const Result<Operation*> submitted = executor_->Submit(group, call, std::move(detached));
  Wake();
  return submitted.ok() ? future : Future<>::Ready(submitted.status());
}

GroupState& Runtime::AddSubgroup(const std::string& name, const std::vector<int>& ranks) {
  return *subgroups_.emplace_back(executor_->AddSubgroup(*group_, name, ranks, group_->timeout));
}

void Runtime::Abort(GroupState& group, std::string_view reason) {
  executor_->Abort(group, reason);
  Wake();
}

Future<Survivors> Runtime::Shrink(const Runtime& heir,
                                  std::optional<std::vector<Roster::Member>> newcomers) {
  Wake();
  return executor_->BeginShrinking(*group_, {{heir.address_, heir.address_}, std::move(newcomers)});
}

void Runtime::Close(GroupState& group, std::string_view reason, bool last) {
  if (group.closed) return;
  executor_->Close(group, reason, last);
  while (group.in_flight > 0) executor_->Poll();
  Deliver();
  executor_->Remove(group);
}

void Runtime::CloseSubgroup(GroupState& group, std::string_view reason) {
  Close(group, reason, false);
  Wake();
}

void Runtime::CloseGroups(std::string_view reason) {
  // NOLINTNEXTLINE(modernize-loop-convert): a callback may add one.
  for (std::size_t i = 0; i < subgroups_.size(); ++i) Close(*subgroups_[i], reason, false);
  Close(*group_, reason, true);
}

void Runtime::Close(std::string_view reason, bool stays) {
  if (!executor_) return host_.Kill();
  if (std::exchange(closed_, true)) return;
  CloseGroups(reason);
  leftovers_ = executor_->leftovers();
  membership_.Leave(std::string(reason), std::chrono::seconds(1))
      .OnReady([this, stays](const Status& /*status*/) {
        host_.Post([this, stays] { stays ? executor_->Disconnect() : host_.Kill(); });
      });
}

void Runtime::Wake() {
  if (!std::exchange(awake_, true)) step_.Start(host_.world().Delay() / 10, [this] { Step(); });
}

void Runtime::Step() {
  awake_ = false;
  executor_->RunTimers(host_.Now());
  const bool moved = executor_->Poll();
  if (Deliver() || moved) return Wake();
  const TimePoint next = std::max(executor_->next_timer(), host_.Now());
  next == kNever ? alarm_.Stop() : alarm_.Start(next - host_.Now(), [this] { Wake(); });
}

bool Runtime::Deliver() {
  bool any = false;
  while (Operation* operation = executor_->TakeFinished()) {
    const std::unique_ptr<Operation::Detached> detached = operation->TakeDetached();
    const Status outcome = std::move(operation->outcome);
    executor_->Recycle(operation);
    if (auto& promise = detached->promise) promise->Set(outcome);
    any = true;
  }
  return any;
}

}  // namespace plait::sim
