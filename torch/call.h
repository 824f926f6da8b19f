// One torch.distributed call on its way to a group, where it may be several.
#pragma once

#include <c10/util/Exception.h>

#include "errors.h"
#include "interpreter.h"
#include "session.h"
#include "sparse.h"
#include "tensors.h"
#include "work.h"

namespace plait::c10d_adapter {

using Tensors = std::vector<at::Tensor>;

class TorchCall {
 public:
  TorchCall(std::shared_ptr<Session> session, c10d::OpType type, const char* name, bool async,
            Duration timeout, const Tensors& inputs, Tensors outputs)
      : session_(std::move(session)),
        name_(name),
        async_(async),
        options_{.timeout = timeout},
        work_(c10::make_intrusive<Work>(*session_, type, name, inputs, std::move(outputs))) {}

  void Compress(Compression compression, const at::Tensor& residual) {
    options_.compress = compression;
    options_.residual = View(residual);
  }

  Tensor View(const at::Tensor& tensor) const { return c10d_adapter::View(tensor, async_); }

  Parts ViewAll(const Tensors& tensors) const {
    std::vector<Tensor> views;
    views.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) views.push_back(View(tensor));
    return views;
  }

  // Runs `body`, which calls Make. If it throws, the other ranks are told.
  template <typename Body>
  c10::intrusive_ptr<c10d::Work> Run(Body body) {
    try {
      body();
    } catch (const StatusError& error) {
      if (!error_.ok()) throw;
      throw StatusError(session_->group().Refuse(name_, error.status()));
    } catch (const c10::Error& error) {
      const Status cause(Code::kInvalidArgument, error.what_without_backtrace());
      throw StatusError(session_->group().Refuse(name_, cause));
    }
    // They run in order, and one that fails takes all later ones with it.
    if (last_) {
      work_->Follow(session_->NoteInFlight(*last_));
    } else {
      if (const auto earlier = session_->sparse_in_flight()) Await(*earlier);
      work_->Settle({});
    }
    return std::move(work_);
  }

  // A call that PyTorch will wait for at once runs on this thread.
  template <typename... Parameters, typename... Arguments>
  void Make(Status (Group::*block)(Parameters...) const,
            Future<> (Group::*start)(Parameters...) const, const Arguments&... arguments) {
    const python::WithoutGil released;
    if (async_) {
      last_ = (session_->group().*start)(arguments..., options_);
      if (last_->ready() && last_->Wait().code() == Code::kInvalidArgument) Throw(last_->Wait());
    } else if (const Status status = (session_->group().*block)(arguments..., options_);
               !status.ok()) {
      Throw(status);
    }
  }

  void SumSparse(const at::Tensor& tensor) {
    const python::WithoutGil released;
    const Future<> sum =
        session_->NoteSparse(c10d_adapter::SumSparse(*session_, tensor, *options_.timeout));
    async_ ? void(last_ = sum) : Await(sum);
  }

 private:
  void Await(const Future<>& call) {
    const python::WithoutGil released;
    if (python::Await(call, Duration::max()) == python::Waited::kInterrupted) ThrowInterruption();
    if (!call.Wait().ok()) Throw(call.Wait());
  }

  // For an error that the other ranks have already.
  [[noreturn]] void Throw(const Status& error) {
    error_ = error;
    session_->NoteFailure();
    if (python::Interrupted()) ThrowInterruption();
    throw StatusError(error);
  }

  const std::shared_ptr<Session> session_;
  const char* name_;
  const bool async_;
  CallOptions options_;
  c10::intrusive_ptr<Work> work_;
  std::optional<Future<>> last_;
  Status error_;
};

}  // namespace plait::c10d_adapter
