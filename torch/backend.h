// A Plait group as a backend of torch.distributed.
#pragma once

#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "call.h"
#include "plait/mutex.h"
#include "release.h"

namespace plait::c10d_adapter {

class Backend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;

  using Ptr = c10::intrusive_ptr<c10d::Backend>;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;

  struct Origin {
    StorePtr store;
    std::string name;
    std::string alias;  // The backend that the program asked for.
    int global_rank;
  };

  // It has no group until Join, or until PyTorch reconfigures it.
  Backend(Origin origin, int rank, int size, std::chrono::milliseconds timeout);
  ~Backend() override {
    if (session_) session_->Close("");
  }

  // Its calls, in backend.cc.
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  // A mean, in place, with CallOptions::compress and CallOptions::residual.
  WorkPtr CompressedMean(const at::Tensor& tensor, const at::Tensor& residual,
                         const std::string& compression);
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  // NOLINTNEXTLINE(modernize-use-override): older releases of PyTorch lack it.
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options);
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_rows,
                        std::vector<std::int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override;

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override;

  WorkPtr send(Tensors& tensors, int to, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return recv(tensors, kAnySource, tag);
  }

  // DistributedDataParallel takes its buckets from here, so that peers read them in place.
  bool supportsTensorAlloc(c10::DeviceIndex device) override { return device < 0; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;

  const std::string getBackendName() const override { return "plait"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override {
    const auto live = current();
    return live ? live->calls() : 0;
  }
  void enableCollectivesTiming() override {}
  void waitForPendingWorks() override;

  // Its life, in membership.cc.
  void Join();
  // The same without the store, as these ranks of `parent`, whose links and threads it shares.
  void JoinWithin(const Backend& parent, const std::vector<int>& ranks);
  // Whether its ranks are still those with which it was made.
  bool keeps_its_ranks() const { return current() != nullptr && !reconfigured_; }
  // Group::Shrink. For a `world`, the process's other groups are closed first, as ranks may be
  // waiting in them.
  c10::intrusive_ptr<Backend> CarryOn(std::optional<std::chrono::milliseconds> timeout, bool world);
  // Group::Grow, for a world, whose other groups it then closes. Null if the group is the same.
  c10::intrusive_ptr<Backend> Grow(std::optional<std::chrono::milliseconds> timeout);
  // plait::Join, or without an address Rejoin, which may give null. It has yet to get a store.
  static c10::intrusive_ptr<Backend> JoinJob(const std::optional<std::string>& address,
                                             std::string alias, std::chrono::milliseconds timeout);
  std::vector<int> newcomers() const { return group().newcomers(); }
  std::string address() const;
  void UseStore(StorePtr store) { origin_.store = std::move(store); }
  int global_rank() const { return origin_.global_rank; }
  std::string host() const { return group().host(); }
  std::vector<int> global_ranks() const { return group().global_ranks(); }

  void abort() override;
  void shutdown() override;
  c10d::ErrorType getError() override;
  bool supportsSplitting() const override { return true; }
  Ptr split(const StorePtr& store, const std::vector<int>& ranks,
            const c10::intrusive_ptr<Options>& options) override;
  Ptr merge(const StorePtr& store, const c10::intrusive_ptr<Options>& options, const int& rank,
            const int& size) override;
#if PLAIT_TORCH_SINCE(2, 10)
  bool supportsShrinking() const override { return true; }
  Ptr shrink(const std::vector<std::int64_t>& excluded, int flags,
             const c10::intrusive_ptr<Options>& options) override;
#endif
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }
  WorkPtr reconfigure(const c10d::ReconfigureOptions& options) override;
#endif
#if PLAIT_TORCH_SINCE(2, 15)
  bool supportsAbortHooks() const override { return true; }
#endif
#ifdef C10D_BACKEND_HAS_HOOKS
  void registerAbortHook(std::int64_t id, c10d::AbortHook hook) override;
  void unregisterAbortHook(std::int64_t id) override;
#endif

 private:
  struct AbortHooks {
    internal::Mutex mutex;
    std::map<std::int64_t, std::function<void()>> by_id PLAIT_GUARDED_BY(mutex);
  };

  // Reconfiguring replaces the session, so each call keeps its own. The second throws without one.
  std::shared_ptr<Session> current() const;
  std::shared_ptr<Session> session() const;
  Group group() const { return session()->group(); }
  void Adopt(const Group& group);
  c10::intrusive_ptr<Backend> Heir(const Group& group) const;
  // It has yet to join.
  c10::intrusive_ptr<Backend> Offspring(const StorePtr& store, const std::string& label, int rank,
                                        int size, const c10::intrusive_ptr<Options>& options) const;

  template <typename TorchOptions>
  TorchCall Begin(c10d::OpType type, const char* name, const TorchOptions& options,
                  const Tensors& inputs, Tensors outputs) {
    const auto timeout = options.timeout.count() > 0 ? options.timeout : options_->timeout;
    return {session(),         type, name, options.asyncOp, ToDuration(timeout), inputs,
            std::move(outputs)};
  }

  Origin origin_;
  const std::string handle_;  // Tells this backend from any other, in any process.
  const std::shared_ptr<AbortHooks> abort_hooks_ = std::make_shared<AbortHooks>();
  std::atomic<bool> reconfigured_{false};  // Publishes nothing.
  mutable internal::Mutex mutex_;
  std::shared_ptr<Session> session_ PLAIT_GUARDED_BY(mutex_);
  const c10::intrusive_ptr<Options> options_;
};

}  // namespace plait::c10d_adapter
