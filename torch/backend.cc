#include "backend.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <set>

#include "errors.h"
#include "interpreter.h"
#include "tensors.h"

namespace plait::c10d_adapter {
namespace {

struct LiveBackends {
  static LiveBackends& Get() {
    static auto* const live = new LiveBackends;  // Backends may outlive static destructors.
    return *live;
  }

  std::mutex mutex;  // Guards groups.
  std::set<const Group*> groups;
};

}  // namespace

// One call on its way from PyTorch to the group.
class Backend::Call {
 public:
  template <typename TorchOptions>
  Call(Backend& backend, c10d::OpType type, const char* title, const TorchOptions& options,
       const Tensors& inputs, Tensors outputs)
      : group_(backend.group_),
        name_(std::strchr(title, ':') + 1),
        async_(options.asyncOp),
        work_(c10::make_intrusive<Work>(backend.getRank(), type, title, ++backend.calls_, inputs,
                                        std::move(outputs))) {
    const auto timeout = options.timeout.count() > 0 ? options.timeout : backend.options_->timeout;
    options_.timeout = ToDuration(timeout);
  }

  Tensor View(const at::Tensor& tensor) const { return c10d_adapter::View(tensor, async_); }
  Work& work() { return *work_; }

  // Runs `body`, which ends with Make. If it throws first, the other ranks are told.
  template <typename Body>
  WorkPtr Guard(Body body) {
    Status error;
    try {
      body();
      return std::move(work_);
    } catch (const StatusError& invalid) {
      if (made_) throw;
      error = invalid.status();
    } catch (const c10::Error& failure) {
      error = {Code::kInvalidArgument, failure.what_without_backtrace()};
    }
    throw StatusError(group_.Refuse(name_, error));
  }

  // A call that PyTorch will wait for at once runs on this thread.
  template <typename... Parameters, typename... Arguments>
  void Make(Status (Group::*block)(Parameters...) const,
            Future<> (Group::*start)(Parameters...) const, const Arguments&... arguments) {
    made_ = true;
    const python::WithoutGil released;
    Status status;
    if (async_) {
      const Future<> future = (group_.*start)(arguments..., options_);
      if (future.ready()) status = future.Wait();
      work_->Follow(future);
    } else {
      status = (group_.*block)(arguments..., options_);
      work_->Settle(status);
      if (!status.ok() && python::Interrupted()) ThrowInterruption();
    }
    if (status.code() == Code::kInvalidArgument) throw StatusError(status);
  }

 private:
  const Group& group_;
  const char* name_;
  const bool async_;
  bool made_ = false;
  CallOptions options_;
  c10::intrusive_ptr<Work> work_;
};

Backend::Backend(Group group, std::chrono::milliseconds timeout)
    : c10d::Backend(group.rank(), group.size()),
      group_(std::move(group)),
      options_(c10::make_intrusive<Options>("plait", timeout)) {
  const std::lock_guard lock(LiveBackends::Get().mutex);
  LiveBackends::Get().groups.insert(&group_);
}

Backend::~Backend() {
  {
    const std::lock_guard lock(LiveBackends::Get().mutex);
    LiveBackends::Get().groups.erase(&group_);
  }
  Backend::shutdown();
}

void Backend::CloseAll(const std::string& reason) {
  std::vector<Group> groups;
  {
    const std::lock_guard lock(LiveBackends::Get().mutex);
    for (const Group* group : LiveBackends::Get().groups) groups.push_back(*group);
  }
  const python::WithoutGil released;
  for (const Group& group : groups) group.Close(reason);
}

void Backend::shutdown() {
  // The progress thread may need the GIL to finish a callback.
  const python::WithoutGil released;
  group_.Close();
}

void Backend::abort() {
  const python::WithoutGil released;
  group_.Abort("");
}

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  Call call(*this, c10d::OpType::ALLREDUCE, "plait:all_reduce", options, tensors, tensors);
  return call.Guard([&] {
    call.Make<const Tensor&, ReduceOp, const CallOptions&>(
        &Group::AllReduce, &Group::AllReduceAsync, call.View(Only(tensors)),
        Convert(options.reduceOp));
  });
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  Call call(*this, c10d::OpType::BROADCAST, "plait:broadcast", options, tensors, tensors);
  return call.Guard([&] {
    call.Make(&Group::Broadcast, &Group::BroadcastAsync, call.View(Only(tensors)),
              ToRank(options.rootRank));
  });
}

Backend::WorkPtr Backend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  Call call(*this, c10d::OpType::ALLGATHER, "plait:all_gather", options, inputs,
            outputs.empty() ? Tensors() : outputs[0]);
  return call.Guard([&] {
    const at::Tensor& input = Only(inputs);
    const Tensors& parts = Only(outputs);
    if (std::ssize(parts) != size_) {
      ThrowInvalid(c10::str("the output list has ", parts.size(), " tensors, but needs ", size_));
    }
    for (const at::Tensor& part : parts) {
      if (part.numel() != input.numel() || part.dtype() != input.dtype()) {
        ThrowInvalid(c10::str("an output has ", part.numel(), " ", part.dtype(),
                              ", but the input has ", input.numel(), " ", input.dtype()));
      }
    }
    const at::Tensor joined = at::empty({size_, input.numel()}, input.options());
    call.work().Then([joined, parts] {
      const c10::InferenceMode untracked;
      for (std::int64_t rank = 0; const at::Tensor& part : parts) {
        part.copy_(joined[rank++].view(part.sizes()));
      }
    });
    call.Make(&Group::AllGather, &Group::AllGatherAsync, call.View(input), call.View(joined));
  });
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  Call call(*this, c10d::OpType::_ALLGATHER_BASE, "plait:all_gather", options, {input}, {output});
  return call.Guard([&] {
    call.Make(&Group::AllGather, &Group::AllGatherAsync, call.View(input), call.View(output));
  });
}

Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  Call call(*this, c10d::OpType::BARRIER, "plait:barrier", options, {}, {});
  return call.Guard([&] { call.Make(&Group::Barrier, &Group::BarrierAsync); });
}

}  // namespace plait::c10d_adapter
