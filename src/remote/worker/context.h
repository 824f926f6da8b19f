// A worker's side of one client: its stream's items, its handles and its lease.
//
// Items are admitted in order, and each starts as soon as its inputs exist and its variables are
// free. A small op runs there and then. Large ones go to their device's thread one at a time,
// earliest first. So an op that waits for a peer holds up only what depends on it, and the rest
// behave as if run one by one. The Pacer bounds how far they go ahead of it.
#pragma once

#include <unordered_map>

#include "base/hash.h"
#include "remote/protocol/stream.h"
#include "remote/worker/pacer.h"
#include "remote/worker/task.h"

namespace plait::eager {

class Worker;

// Lives on the worker's scheduler.
class Context : public std::enable_shared_from_this<Context> {
 public:
  Context(Worker& worker, ReplyWriter& replies);

  void Take(Request request);
  // The client will send no more. The context ends when its items have.
  void TakeNoMore();
  // Frees everything, and tells the client why unless `silently`.
  void End(const Status& why, bool silently = false);

  void Renew();
  // Whether it is that client's, which has sent neither a request nor a ping since then.
  bool IsSilent(std::uint64_t client, TimePoint since) const {
    return opening_.client == client && renewed_ < since;
  }
  void OnBrokenLink(std::uint64_t peer, const Status& cause);
  std::shared_ptr<rendezvous::Table> FindTable(std::uint64_t step) { return steps_.Find(step); }
  std::uint64_t view() const { return opening_.view; }
  bool HasEnded(std::uint64_t item) const {
    return item <= steps_.last() && !unfinished_.contains(item);
  }
  bool uses_shared_state() const { return uses_shared_state_; }
  void Count(WorkerStats& stats) const;

 private:
  struct HashId {
    std::size_t operator()(HandleId id) const { return id.item + std::size_t{id.output} * 1000003; }
  };
  struct Lane {
    std::map<std::uint64_t, TaskPtr> waiting;  // By id.
    bool busy = false;
    bool on_storages = false;  // Said of the op that keeps it busy.
  };

  Status Open(const Opening& opening);
  void Tick();
  void Admit(Item item, std::size_t entry);
  Status Prepare(const TaskPtr& task);
  Status Consume(const RunOp& run);
  Status Await(const TaskPtr& task, const Input& input, kernels::Access access);
  void Claim(const TaskPtr& task, const SlotPtr& slot, bool writes);
  void Unblock(const TaskPtr& task);
  void GiveUp(std::uint64_t id);
  void Finish(const TaskPtr& task, const Status& outcome, std::span<Value> values = {},
              std::shared_ptr<Details> details = nullptr);
  void Settle(Task& task, const Status& status, std::span<Value> values, Entry& entry);
  void Wake();
  void Drain();
  bool AnyReady() const;
  bool MayHoldReply() const;
  void Flush();

  // In context_items.cc: what each kind of item does.
  void Start(const TaskPtr& task);
  void BeginSpan(Task& task) const;
  void FinishIn(const TaskPtr& task, const Memory& memory, Value value);
  void StartOp(const TaskPtr& task, RunOp& run);
  void StartSend(const TaskPtr& task, std::uint64_t to);
  void StartReceive(const TaskPtr& task, std::uint64_t from);
  void StartCall(const TaskPtr& task, RunFunction& call);
  Status ChangeView(View& view);
  void Launch(Lane& lane);
  void Compile(const TaskPtr& task, Register& function);
  Result<rendezvous::Channel*> ChannelTo(std::uint64_t incarnation) const;
  Result<const rendezvous::Endpoint*> Member(std::uint64_t incarnation) const;

  Worker& worker_;
  ReplyWriter* replies_;  // Null once it has ended, when the worker may be gone too.
  Opening opening_;
  std::map<std::uint64_t, rendezvous::Endpoint> members_;  // By incarnation, with the client.
  TimePoint renewed_;
  std::optional<Timer> lease_;  // None once it has ended: it may then be dropped on any thread.
  int silent_ticks_ = 0;

  std::unordered_map<HandleId, SlotPtr, HashId> slots_;
  std::size_t functions_ = 0;                          // Among the slots.
  const SlotPtr stateful_ = std::make_shared<Slot>();  // What stateful ops take turns on.
  std::map<std::uint64_t, TaskPtr> unfinished_;        // By id.
  std::size_t waiting_bytes_ = 0;                      // Of their constants.
  Fifo<std::pair<TaskPtr, Status>> ready_;             // To start, or to fail.
  std::map<std::uint64_t, TaskPtr> held_back_;         // By id: ready, but for the pacer.
  Pacer pacer_;
  std::map<int, Lane> lanes_;  // By device.
  rendezvous::Steps steps_;
  Reply reply_;
  bool awaited_ = false;  // The client may be waiting for an entry of that.
  TimePoint last_reply_;
  bool awake_ = false;
  bool closing_ = false;
  bool uses_shared_state_ = false;  // Or may have, in a function.
};

}  // namespace plait::eager
