#include "work.h"

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/pybind11.h>

#include "errors.h"
#include "interpreter.h"
#include "tensors.h"

namespace plait::c10d_adapter {
namespace {

using Self = c10::intrusive_ptr<Work>;

Status StatusOf(const Status& outcome) { return outcome; }
Status StatusOf(const Result<int>& outcome) { return outcome.status(); }

}  // namespace

void ThrowInterruption() {
  const pybind11::gil_scoped_acquire gil;
  throw pybind11::error_already_set();
}

void ThrowIfFailed(const Status& status) {
  if (python::Interrupted()) ThrowInterruption();
  if (!status.ok()) throw StatusError(status);
}

Work::Work(Session& session, c10d::OpType type, const char* name,
           const std::vector<at::Tensor>& inputs, std::vector<at::Tensor> outputs)
    : c10d::Work(session.group().rank(), type,
                 at::hasCallbacks() ? (session.alias() + ":" + name).c_str() : nullptr,
                 at::hasCallbacks() ? std::optional(inputs) : std::nullopt),
      session_(session.weak_from_this()),
      number_(session.NextNumber()),
      outputs_(std::move(outputs)) {}

template <typename T>
void Work::FollowAny(const Future<T>& future) {
  if (future.ready() && StatusOf(future.Wait()).code() == Code::kInvalidArgument)
    throw StatusError(StatusOf(future.Wait()));
  pending_ = future;
  if (recordFunctionEndCallback_) return SettleWhenEnded({});
  future.OnFailure([weak = session_] {
    if (const auto session = weak.lock()) session->NoteFailure();
  });
}

void Work::Follow(const Future<>& future) { FollowAny(future); }

void Work::Follow(const Future<int>& receive) { FollowAny(receive); }

void Work::SettleIfEnded() {
  if (const auto* call = std::get_if<Future<>>(&pending_); call != nullptr && call->ready())
    Settle(call->Wait());
  if (const auto* receive = std::get_if<Future<int>>(&pending_);
      receive != nullptr && receive->ready())
    Settle(receive->Wait().status());
}

void Work::SettleWhenEnded(c10::intrusive_ptr<c10::ivalue::Future> future) {
  const auto settle = [self = Self::reclaim_copy(this),
                       future = std::move(future)](const auto& outcome) {
    self->Settle(StatusOf(outcome));
    if (future) self->Publish(*future);
  };
  if (const auto* call = std::get_if<Future<>>(&pending_)) return call->OnReady(settle);
  if (const auto* receive = std::get_if<Future<int>>(&pending_)) return receive->OnReady(settle);
  settle(Status());
}

int Work::sourceRank() const {
  const auto* receive = std::get_if<Future<int>>(&pending_);
  TORCH_CHECK(receive != nullptr && receive->ready() && receive->Wait().ok(),
              "only a receive that has succeeded has a source");
  return *receive->Wait();
}

// It may be called again, from any thread, and then returns when the first call has settled it.
void Work::Settle(const Status& status) {
  if (settling_.exchange(true, std::memory_order_relaxed)) {
    if (c10d::Work::isCompleted()) return;
    const python::WithoutGil released;
    std::unique_lock lock(mutex_);
    return cv_.wait(lock, [&] { return completed_; });
  }
  finish(status.ok() ? nullptr : std::make_exception_ptr(StatusError(status)));
  if (const auto session = status.ok() ? nullptr : session_.lock()) session->NoteFailure();
}

void Work::Publish(c10::ivalue::Future& future) const {
  // Its callbacks get this thread's device.
  const c10::OptionalDeviceGuard guard(
      future.devices().empty() ? std::nullopt : std::optional(future.devices()[0]));
  if (exception_) return future.setError(exception_);
  future.markCompleted(c10::IValue(outputs_));
}

void Work::ExpireAfter(Duration timeout) const {
  const python::WithoutGil released;
  if (const auto* future = std::get_if<Future<>>(&pending_)) future->ExpireAfter(timeout);
  if (const auto* receive = std::get_if<Future<int>>(&pending_)) receive->ExpireAfter(timeout);
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  // A wait for the future cannot be seen from here, and must not be endless.
  if (const auto session = wait_timeout_ ? session_.lock() : nullptr) {
    ExpireAfter(*wait_timeout_);
    const auto ended = std::make_shared<Promise<>>();
    session->NoteAwaited(ended->future());
    const auto end = [ended](const auto& /*outcome*/) { ended->Set({}); };
    if (const auto* future = std::get_if<Future<>>(&pending_)) future->OnReady(end);
    if (const auto* receive = std::get_if<Future<int>>(&pending_)) receive->OnReady(end);
  }
  return UntimedFuture();
}

c10::intrusive_ptr<c10::ivalue::Future> Work::UntimedFuture() {
  std::unique_lock lock(mutex_);
  if (torch_future_) return torch_future_;
  // PyTorch then orders the streams of callbacks, and of whoever waits for what they give.
  std::vector<c10::Device> devices;
  for (const at::Tensor& output : outputs_) {
    if (output.is_cuda()) devices.push_back(output.device());
  }
  auto future = torch_future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
  lock.unlock();
  SettleWhenEnded(future);
  return future;
}

// The flight recorder asks this, and then for the future, before the program has the work. It only
// looks on, and so must not start a transfer's timeout.
bool Work::hasFutureResult() const { return recorder_asks_ = true; }

c10::intrusive_ptr<c10::ivalue::Future> Work::getFutureResult() {
  const auto result_of = [](c10::ivalue::Future& done) {
    auto result = c10d::WorkResult::SUCCESS;
    try {
      if (done.hasError()) std::rethrow_exception(done.exception_ptr());
    } catch (const StatusError& error) {
      const bool late = error.status().code() == Code::kDeadlineExceeded;
      result = late ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
    }
    return c10::IValue(static_cast<std::int64_t>(result));
  };
  const auto future = std::exchange(recorder_asks_, false) ? UntimedFuture() : getFuture();
  return future->then(result_of, c10::IntType::get());
}

// A thread that polls may have the only core, so each poll does a little of the work.
bool Work::isCompleted() {
  if (c10d::Work::isCompleted()) return true;
  const python::WithoutGil released;
  if (const auto* future = std::get_if<Future<>>(&pending_)) future->WaitFor({});
  if (const auto* receive = std::get_if<Future<int>>(&pending_)) receive->WaitFor({});
  SettleIfEnded();
  return c10d::Work::isCompleted();
}

std::exception_ptr Work::exception() const {
  const_cast<Work*>(this)->SettleIfEnded();
  return c10d::Work::exception();
}

bool Work::wait(std::chrono::milliseconds timeout) {
  SettleIfEnded();
  if (!c10d::Work::isCompleted()) {
    const python::WithoutGil released;
    const Duration limit = timeout > kNoTimeout ? ToDuration(timeout) : Duration::max();
    if (wait_timeout_) ExpireAfter(timeout > kNoTimeout ? Duration::max() : *wait_timeout_);
    const auto* receive = std::get_if<Future<int>>(&pending_);
    const python::Waited waited = receive != nullptr
                                      ? python::Await(*receive, limit)
                                      : python::Await(std::get<Future<>>(pending_), limit);
    if (waited == python::Waited::kInterrupted) ThrowInterruption();
    if (waited == python::Waited::kTimedOut) {
      throw StatusError(
          {Code::kDeadlineExceeded, c10::str("Operation timed out! The call has not ended in ",
                                             timeout.count(), " ms, and goes on")});
    }
    SettleIfEnded();
  }
  // Its future is complete by the time that this returns, though its callbacks need not be.
  std::unique_lock lock(mutex_);
  const auto future = torch_future_;
  lock.unlock();
  if (future && !future->completed()) {
    const python::WithoutGil released;
    future->wait();
  }
  synchronize();  // It takes the work off the list that compiled graphs wait for.
  if (exception_) std::rethrow_exception(exception_);
  return true;
}

void Work::abort() {
  if (const auto* future = std::get_if<Future<>>(&pending_)) future->Cancel();
  if (const auto* receive = std::get_if<Future<int>>(&pending_)) receive->Cancel();
}

}  // namespace plait::c10d_adapter
