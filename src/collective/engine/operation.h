// One collective call on one rank, as a state machine that never waits.
//
//   queued -> exchanging -> moving     -> done
//                        -> explaining -> done     the ranks disagree
//          -> matching   -> moving     -> done     a send or a receive
//   any    -> draining                 -> done     aborted; links and device give back its memory
//
// With tensors on an accelerator, nothing moves until the caller's streams have reached the call,
// and a call that succeeds is *landing* while its last batch runs.
//
// Operations are recycled, and keep their buffers from call to call.
#pragma once

#include <memory>
#include <optional>

#include "base/tracer.h"
#include "collective/diagnostics/mismatch.h"
#include "collective/engine/group_state.h"
#include "collective/engine/plan_run.h"
#include "collective/engine/staging.h"
#include "collective/p2p/transfer.h"

namespace plait {

class Operation final : public BufferOwner {
 public:
  enum class Phase : std::uint8_t {
    kQueued,
    kExchanging,
    kMatching,
    kMoving,
    kExplaining,
    kLanding,
    kDraining,
    kDone
  };

  // What a call needs if its caller does not wait for it.
  struct Detached {
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    std::vector<std::size_t> input_counts;
    std::vector<std::size_t> output_counts;
    CallOptions options;
    Status refusal;  // For Collective::kRefused.
    // None, or one: a receive promises its sender.
    std::optional<Promise<>> promise;
    std::optional<Promise<int>> source_promise;
    std::optional<CancellationScope::Token> watch;
  };

  // It puts itself in `ready` when Advance has something to do. Its accelerator rings `bell`
  // instead.
  Operation(PeerTable& peers, Fifo<Operation*>& ready, const std::function<void()>& bell,
            Tracer* tracer)
      : ready_(ready), bell_(bell), tracer_(tracer) {
    port_.peers = &peers;
    port_.owner = this;
  }

  // The call must be valid. Its arguments must last until it is done, unless `detached` is given,
  // which then gets copies of them.
  void Prepare(GroupState& group, Stream& stream, const Call& call,
               std::unique_ptr<Detached> detached);
  // Once it is the first of its stream.
  void Start();

  // Returns false if the message belongs to a later phase or call.
  bool Accept(int rank, Message* message);
  std::byte* PlaceFor(int rank, const Header& header) const;
  void OnSent(std::uint32_t cookie) override;

  // Returns a failure of this rank's own, for which the caller must abort the call everywhere.
  Status Advance();
  // The first cause stays.
  void Abort(const Status& cause);

  void Wake() {
    if (!std::exchange(awake_, true)) ready_.Push(this);
  }

  // Whether the call cannot end without more from that rank, or without its taking more.
  bool Needs(int rank) const;
  // The same, but for a collective's sends, which that rank may have taken and yet to confirm.
  bool Expects(int rank) const;
  std::vector<int> Awaited() const;

  Phase phase() const { return phase_; }
  bool running() const { return phase_ > Phase::kQueued && phase_ < Phase::kDraining; }
  bool aborted() const { return aborted_; }
  // Once done: whether any rank has skipped the call, whose output is then untouched.
  bool skipped() const { return skipped_; }
  // Once done: the cause of its failure, without the name of the call.
  const Status& cause() const { return cause_; }
  GroupState& group() const { return *group_; }
  Stream& stream() const { return *stream_; }
  std::uint64_t number() const { return number_; }
  const Call& call() const { return call_; }
  DeviceRun* device() const { return device_.get(); }
  // Whether this rank's own device is what it waits for.
  bool AwaitsDevice() const { return device_ && (!device_->CallerReady() || !device_->Idle()); }
  // Whether it is a send whose offer waits for room in the link.
  bool blocked() const { return phase_ == Phase::kMatching && port_.unfinished_sends > 0; }
  // For a send or a receive.
  const Transfer& transfer() const { return transfer_; }
  const Detached* detached() const { return detached_.get(); }
  std::unique_ptr<Detached> TakeDetached() { return std::move(detached_); }
  // `all_reduce #7` or `all_reduce "key"`.
  std::string Title() const;

  // The executor's own notes.
  TimePoint started = kNever;
  Duration timeout{};
  TimePoint deadline = kNever;
  TimePoint blocked_since = kNever;
  bool first_in_queue = false;
  std::uint64_t ticket = 0;
  Status outcome;
  std::uint64_t span = 0;  // In the trace, if there is one.

 private:
  bool DeviceReady();
  Status AdvancePhase();
  Status AdvanceExchange();
  bool follows_plan() const { return phase_ == Phase::kMoving || phase_ == Phase::kExplaining; }
  Status AdvanceTransfer();
  Status AdvancePlan();
  Status Succeed();
  void StartExplaining();
  void TakeEarlyMessages();
  void Enter(Phase phase);

  Fifo<Operation*>& ready_;
  const std::function<void()>& bell_;
  Tracer* const tracer_;
  bool awake_ = false;
  bool aborted_ = false;
  bool skipped_ = false;
  Phase phase_ = Phase::kDone;
  Status cause_;

  GroupState* group_ = nullptr;
  Stream* stream_ = nullptr;
  std::uint64_t number_ = 0;
  Call call_;
  Signature signature_;
  std::shared_ptr<const Plan> plan_;
  std::unique_ptr<Detached> detached_;

  Port port_;
  Buffers buffers_;
  std::unique_ptr<DeviceRun> device_;
  Staging staging_;
  Exchange exchange_;
  PlanRun run_;
  Transfer transfer_;
  Plan own_plan_;  // Of a transfer or an explanation.
  Statements statements_;
};

// `all_reduce #7` or `all_reduce "key"`.
std::string TitleOf(std::string_view kind, std::string_view key, std::uint64_t number);
// `send to rank 1 with tag 0`.
std::string TitleOf(const Call& transfer);

}  // namespace plait
