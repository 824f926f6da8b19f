// A call in flight, as torch.distributed sees it.
#pragma once

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <variant>
#include <vector>

#include "session.h"

namespace plait::c10d_adapter {

class Work final : public c10d::Work {
 public:
  Work(Session& session, c10d::OpType type, const char* name, const std::vector<at::Tensor>& inputs,
       std::vector<at::Tensor> outputs);

  // For a standing call, before Follow. As with Gloo, each wait then has the time that it is given,
  // or else this.
  void TimeFromWait(Duration timeout) { wait_timeout_ = timeout; }

  // One of these, once. An invalid call throws here, where the mistake is.
  void Follow(const Future<>& future);
  void Follow(const Future<int>& receive);
  void Settle(const Status& status);

  bool isCompleted() override;
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override;
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;
  // NOLINTNEXTLINE(modernize-use-override): older releases of PyTorch lack it.
  bool hasFutureResult() const;
  std::uint64_t getSequencenumber() const override { return number_; }

 private:
  // Waking a callback's thread costs more than a small call. So unless somebody needs to be told, a
  // call that has ended is settled only when it is asked about.
  void SettleIfEnded();
  void SettleWhenEnded(c10::intrusive_ptr<c10::ivalue::Future> future);
  template <typename T>
  void FollowAny(const Future<T>& future);
  c10::intrusive_ptr<c10::ivalue::Future> UntimedFuture();
  void Publish(c10::ivalue::Future& future) const;
  void ExpireAfter(Duration timeout) const;

  const std::weak_ptr<Session> session_;
  const std::uint64_t number_;
  const std::vector<at::Tensor> outputs_;
  std::variant<std::monostate, Future<>, Future<int>> pending_;
  std::optional<Duration> wait_timeout_;
  mutable bool recorder_asks_ = false;
  std::atomic<bool> settling_{false};                     // Publishes nothing.
  c10::intrusive_ptr<c10::ivalue::Future> torch_future_;  // Made on demand. mutex_ guards it.
};

// Throws the Python exception that a signal handler has left on this thread.
[[noreturn]] void ThrowInterruption();
// That exception if there is one, and else the status unless it is good.
void ThrowIfFailed(const Status& status);

}  // namespace plait::c10d_adapter
