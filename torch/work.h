// A call in flight, as torch.distributed sees it.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "plait/future.h"

namespace plait::c10d_adapter {

class Work final : public c10d::Work {
 public:
  // `title` is for the profiler, and must be a literal.
  Work(int rank, c10d::OpType type, const char* title, std::uint64_t number,
       const std::vector<at::Tensor>& inputs, std::vector<at::Tensor> outputs);

  // What is left to do once the call has succeeded. Set it before the two below.
  void Then(std::function<void()> epilogue) { epilogue_ = std::move(epilogue); }
  // One of these, once.
  void Follow(Future<> future);
  void Settle(const Status& status);

  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override;
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  std::uint64_t getSequencenumber() const override { return number_; }

 private:
  void Publish(c10::ivalue::Future& future) const;

  const std::uint64_t number_;
  const std::vector<at::Tensor> outputs_;
  std::function<void()> epilogue_;
  std::optional<Future<>> pending_;
  // mutex_ guards these. The future is made on demand, and then Settle may have to complete it.
  c10::intrusive_ptr<c10::ivalue::Future> torch_future_;
  bool unpublished_ = false;
};

// Throws the Python exception that a signal handler has left on this thread.
[[noreturn]] void ThrowInterruption();

}  // namespace plait::c10d_adapter
