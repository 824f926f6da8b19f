// A client's logic: it places each op, moves its inputs, and queues its parts. Nothing here blocks.
#pragma once

#include "base/hash.h"
#include "kernels/literal.h"
#include "remote/client/instance.h"
#include "remote/client/tracker.h"

namespace plait::eager {

using Operand = kernels::Operand<RefPtr>;
using Operands = std::vector<Operand>;

// How and where something was asked for.
struct IssueOptions {
  DeviceName device;
  std::optional<Duration> timeout;
  Site site;
  Status mistake;  // What the caller has already found wrong with it.
};

// Lives on its scheduler, and calls every callback there.
class Client final : Queue::Events {
 public:
  struct Terms {
    Settings settings;
    std::string host_id;
    Duration op_timeout;
    Duration lease;
    Tracer* tracer = nullptr;
  };
  using Done = std::function<void(const Status&)>;

  // `wake` asks for a Poll of the peer pool.
  Client(Scheduler& scheduler, Platform node, Dialer& dialer, const Terms& terms,
         std::function<void()> wake);
  ~Client() { Close(); }

  Status MayJoin(const std::string& task) const;
  // After a failure it may be called again, with any address.
  void Join(const std::string& task, const std::string& address, Done done);
  // Looks for the workers that have exited. `done` runs when each has answered or refused.
  void LookForLost(std::function<void()> done);
  // For any thread. It may be out of date.
  bool any_lost() const { return any_lost_.load(std::memory_order_relaxed); }
  void Close();

  RefPtr Upload(Value value, const IssueOptions& how);
  Refs Run(std::string_view name, Operands inputs, const Attributes& attributes,
           const IssueOptions& how);
  RefPtr Copy(const RefPtr& ref, const IssueOptions& how);

  // A call has three stages, since the second is slow and needs nothing of the client. The first
  // checks the arguments, uploads large constants, and gives the device of each.
  Result<std::vector<int>> Bind(const graph::Draft& function, Operands& arguments,
                                const IssueOptions& how);
  const std::shared_ptr<const ClusterView>& cluster_view() const { return cluster_view_; }
  // `made` may be the error of an earlier stage.
  std::pair<OpPtr, Refs> Call(const std::shared_ptr<const graph::Draft>& function,
                              const Result<std::shared_ptr<Instance>>& made,
                              const Operands& arguments, const IssueOptions& how, bool record);
  CallStats StatsOf(const Op& call) const;
  // Handles that are poisoned from the start: by one of the inputs, or else by `cause`.
  Refs Refuse(std::string name, std::vector<Spec> specs, const IssueOptions& how,
              const Status& cause, const Operands& inputs = {});

  void Fetch(const RefPtr& given, std::function<void(Result<Value>)> done);
  // Why it cannot be used, as far as is known by now.
  Status Check(const Ref& ref) const;
  void Cancel(const OpPtr& op);
  void Stats(std::function<void(std::map<std::string, WorkerStats>)> done);
  void Seed(std::uint64_t seed) { seed_ = Hash().Add(seed); }

  Tracker& tracker() { return tracker_; }
  rendezvous::PeerPool& peer_pool() { return peer_pool_; }
  const graph::Directory& directory() const { return *directory_; }
  const std::shared_ptr<const kernels::Registry>& registry() const { return registry_; }
  std::uint64_t context() const { return queue_terms_.opening.context; }
  std::size_t live_steps() const { return steps_.size(); }

 private:
  Status OnWelcome(Queue& queue) override;
  Status OnEntry(Queue& queue, const OpPtr& op, Entry& entry) override {
    return tracker_.OnEntry(queue, op, entry);
  }
  void OnBrokenLink(Queue& queue, const BrokenLink& link) override;
  void OnLost(Queue& queue) override;
  void OnOwnLinkBroken(std::uint64_t peer, const Status& cause);
  Queue* QueueOf(std::uint64_t incarnation) const;
  Queue& QueueAt(int device) const { return *queues_[directory_->devices[device].worker]; }
  void Announce(Queue& queue);
  void Sweep();
  void Patrol();

  // In client_ops.cc, client_calls.cc and client_fetches.cc.
  static std::optional<std::size_t> BytesOf(const Ref& ref);
  static Input InputFor(const OpPtr& op, const Operand& operand, std::size_t& bytes);
  static int DeviceOf(const Ref& ref) { return ref.op->outputs[ref.output].device; }
  Status Usable(const Queue& queue) const;
  Status FirstPoison(const Operands& operands) const;
  Refs Declare(const OpPtr& op, std::vector<Spec> specs);
  Refs Rejected(const OpPtr& op, std::vector<Spec> specs, const Status& error);
  void Keep(Ref& ref, const Queue& queue, std::uint32_t output) const;
  Item ItemOn(int device) const { return {.device = directory_->devices[device].index}; }
  RefPtr Read(const RefPtr& ref, const IssueOptions& how);
  RefPtr UploadTo(int device, Value value, const IssueOptions& how);
  RefPtr CopyTo(int device, const RefPtr& ref, const IssueOptions& how);
  RefPtr Mirror(int device, const RefPtr& ref, const IssueOptions& how);
  void FetchOnLink(const OpPtr& op, const Ref& ref);
  void Ship(Instance& instance, const IssueOptions& how);
  std::uint64_t NextSeed() { return seed_.Add(1).value(); }

  Scheduler& scheduler_;
  Queue::Terms queue_terms_;
  Queues queues_;
  std::shared_ptr<const graph::Directory> directory_ = std::make_shared<graph::Directory>();
  std::shared_ptr<const kernels::Registry> registry_;
  std::shared_ptr<const ClusterView> cluster_view_;
  Tracker tracker_;
  rendezvous::Steps steps_;
  rendezvous::PeerPool peer_pool_;
  const std::shared_ptr<DeferredReleases> releases_;
  Timer patrol_;
  bool swept_ = false;
  std::atomic<bool> any_lost_{false};  // Publishes nothing.
  Hash seed_;
  Status closed_;
  std::vector<Spec> specs_;  // Scratch.
};

}  // namespace plait::eager
