// A Plait group as a backend of torch.distributed.
#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "plait/group.h"
#include "work.h"

namespace plait::c10d_adapter {

class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  Backend(Group group, std::chrono::milliseconds timeout);
  ~Backend() override;

  // Closes the groups of all backends that are alive.
  static void CloseAll(const std::string& reason);

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;

  const std::string getBackendName() const override { return "plait"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return calls_; }
  void abort() override;
  void shutdown() override;

 private:
  class Call;

  const Group group_;
  const c10::intrusive_ptr<Options> options_;
  std::atomic<std::uint64_t> calls_{0};
};

}  // namespace plait::c10d_adapter
