#include "backend.h"

#include <ATen/ops/empty.h>

#include "mapped_tensor.h"

namespace plait::c10d_adapter {
namespace {

using c10d::OpType;

void AllReduce(TorchCall& call, at::Tensor& tensor, const c10d::ReduceOp& given) {
  const ReduceOp op = Convert(given);
  Scale(tensor, given);
  if (tensor.is_sparse()) {
    if (op != ReduceOp::kSum) ThrowInvalid("a sparse tensor can only be summed");
    return call.SumSparse(tensor);
  }
  call.Make<const Tensor&, ReduceOp, const CallOptions&>(&Group::AllReduce, &Group::AllReduceAsync,
                                                         call.View(tensor), op);
}

void CheckPaired(const Tensors& outputs, const Tensors& inputs) {
  if (outputs.size() == inputs.size()) return;
  ThrowInvalid(c10::str("there are ", inputs.size(), " inputs, but ", outputs.size(), " outputs"));
}

Tensors Flatten(const Backend::Lists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

Parts CutRows(const TorchCall& call, const at::Tensor& tensor,
              const std::vector<std::int64_t>& rows, int ranks) {
  Tensor whole = call.View(tensor);
  const std::int64_t height = tensor.dim() == 0 ? 1 : tensor.size(0);
  if (rows.empty()) {
    if (height % ranks != 0)
      ThrowInvalid(c10::str(height, " rows do not make ", ranks, " equal parts"));
    return whole;
  }
  std::int64_t left = height;
  std::vector<std::size_t> counts;
  for (const std::int64_t part : rows) {
    left = part < 0 || left < 0 ? -1 : left - part;
    counts.push_back(height == 0 ? 0 : whole.count() / height * part);
  }
  if (left != 0)
    ThrowInvalid(c10::str("the splits [", rows, "] do not add up to ", height, " rows"));
  return {std::move(whole), std::move(counts)};
}

}  // namespace

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  TorchCall call = Begin(OpType::ALLREDUCE, "all_reduce", options, tensors, tensors);
  return call.Run([&] { AllReduce(call, Only(tensors), options.reduceOp); });
}

Backend::WorkPtr Backend::allreduce_sparse(Tensors& tensors,
                                           const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

Backend::WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                              const c10d::AllreduceCoalescedOptions& options) {
  TorchCall call = Begin(OpType::ALLREDUCE_COALESCED, "all_reduce", options, tensors, tensors);
  return call.Run([&] {
    for (at::Tensor& tensor : tensors) AllReduce(call, tensor, options.reduceOp);
  });
}

Backend::WorkPtr Backend::CompressedMean(const at::Tensor& tensor, const at::Tensor& residual,
                                         const std::string& compression) {
  TorchCall call =
      Begin(OpType::ALLREDUCE, "all_reduce", c10d::AllreduceOptions(), {tensor}, {tensor});
  return call.Run([&] {
    const Result<Compression> parsed = ParseCompression(compression);
    ThrowIfFailed(parsed.status());
    call.Compress(*parsed, residual);
    call.Make<const Tensor&, ReduceOp, const CallOptions&>(
        &Group::AllReduce, &Group::AllReduceAsync, call.View(tensor), ReduceOp::kMean);
  });
}

Backend::WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  TorchCall call = Begin(OpType::REDUCE, "reduce", options, tensors, tensors);
  return call.Run([&] {
    at::Tensor tensor = Only(tensors);
    if (options.rootRank == rank_) {
      Scale(tensor, options.reduceOp);
    } else {
      tensor = Scaled(tensor, options.reduceOp);
    }
    call.Make(&Group::Reduce, &Group::ReduceAsync, call.View(tensor), ToRank(options.rootRank),
              Convert(options.reduceOp));
  });
}

Backend::WorkPtr Backend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  TorchCall call =
      Begin(OpType::REDUCE_SCATTER, "reduce_scatter", options, Flatten(inputs), outputs);
  return call.Run([&] {
    Tensors parts = Only(inputs);
    for (at::Tensor& part : parts) part = Scaled(part, options.reduceOp);
    call.Make(&Group::ReduceScatter, &Group::ReduceScatterAsync, call.ViewAll(parts),
              call.View(Only(outputs)), Convert(options.reduceOp));
  });
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  Tensors outputs = {output};
  Tensors inputs = {input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  TorchCall call = Begin(OpType::_REDUCE_SCATTER_BASE, "reduce_scatter", options, inputs, outputs);
  return call.Run([&] {
    CheckPaired(outputs, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      call.Make(&Group::ReduceScatter, &Group::ReduceScatterAsync,
                call.View(Scaled(inputs[i], options.reduceOp)), call.View(outputs[i]),
                Convert(options.reduceOp));
    }
  });
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  TorchCall call = Begin(OpType::BROADCAST, "broadcast", options, tensors, tensors);
  return call.Run([&] {
    call.Make(&Group::Broadcast, &Group::BroadcastAsync, call.View(Only(tensors)),
              ToRank(options.rootRank));
  });
}

Backend::WorkPtr Backend::allgather(Lists& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  TorchCall call = Begin(OpType::ALLGATHER, "all_gather", options, inputs, Flatten(outputs));
  return call.Run([&] {
    call.Make(&Group::AllGather, &Group::AllGatherAsync, call.View(Only(inputs)),
              call.ViewAll(Only(outputs)));
  });
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  Tensors outputs = {output};
  Tensors inputs = {input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

Backend::WorkPtr Backend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  TorchCall call =
      Begin(OpType::ALLGATHER_COALESCED, "all_gather", options, inputs, Flatten(outputs));
  return call.Run([&] {
    for (const Tensors& of_rank : outputs) CheckPaired(of_rank, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      Tensors parts;
      for (const Tensors& of_rank : outputs) parts.push_back(of_rank[i]);
      call.Make(&Group::AllGather, &Group::AllGatherAsync, call.View(inputs[i]),
                call.ViewAll(parts));
    }
  });
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  TorchCall call = Begin(OpType::_ALLGATHER_BASE, "all_gather", options, inputs, outputs);
  return call.Run([&] {
    CheckPaired(outputs, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      call.Make(&Group::AllGather, &Group::AllGatherAsync, call.View(inputs[i]),
                call.View(outputs[i]));
    }
  });
}

Backend::WorkPtr Backend::gather(Lists& outputs, Tensors& inputs,
                                 const c10d::GatherOptions& options) {
  TorchCall call = Begin(OpType::GATHER, "gather", options, inputs, Flatten(outputs));
  return call.Run([&] {
    call.Make(&Group::Gather, &Group::GatherAsync, call.View(Only(inputs)),
              options.rootRank == rank_ ? call.ViewAll(Only(outputs)) : Parts(),
              ToRank(options.rootRank));
  });
}

Backend::WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                                        const c10d::GatherOptions& options) {
  const bool root = options.rootRank == rank_;
  TorchCall call =
      Begin(OpType::GATHER, "gather", options, {input}, root ? Tensors{output} : Tensors());
  return call.Run([&] {
    call.Make(&Group::Gather, &Group::GatherAsync, call.View(input),
              root ? Parts(call.View(output)) : Parts(), ToRank(options.rootRank));
  });
}

Backend::WorkPtr Backend::scatter(Tensors& outputs, Lists& inputs,
                                  const c10d::ScatterOptions& options) {
  TorchCall call = Begin(OpType::SCATTER, "scatter", options, Flatten(inputs), outputs);
  return call.Run([&] {
    call.Make(&Group::Scatter, &Group::ScatterAsync,
              options.rootRank == rank_ ? call.ViewAll(Only(inputs)) : Parts(),
              call.View(Only(outputs)), ToRank(options.rootRank));
  });
}

Backend::WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs,
                                   const c10d::AllToAllOptions& options) {
  TorchCall call = Begin(OpType::ALLTOALL, "all_to_all", options, inputs, outputs);
  return call.Run([&] {
    call.Make(&Group::AllToAll, &Group::AllToAllAsync, call.ViewAll(inputs), call.ViewAll(outputs));
  });
}

Backend::WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                        std::vector<std::int64_t>& output_rows,
                                        std::vector<std::int64_t>& input_rows,
                                        const c10d::AllToAllOptions& options) {
  TorchCall call = Begin(OpType::ALLTOALL_BASE, "all_to_all", options, {input}, {output});
  return call.Run([&] {
    call.Make(&Group::AllToAll, &Group::AllToAllAsync, CutRows(call, input, input_rows, size_),
              CutRows(call, output, output_rows, size_));
  });
}

Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  TorchCall call = Begin(OpType::BARRIER, "barrier", options, {}, {});
  return call.Run([&] { call.Make(&Group::Barrier, &Group::BarrierAsync); });
}

// Every barrier names the ranks that are missing at its deadline. This one is there to find a hang,
// so its time runs even while it is queued. As with Gloo, it is rank 0 that does the timing.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_for_all*/) {
  auto timeout = options.timeout.count() >= 0 ? options.timeout : options_->timeout;
  if (rank_ != 0) timeout = std::max(timeout, options_->timeout);
  const auto work =
      c10::make_intrusive<Work>(*session(), OpType::BARRIER, "barrier", Tensors(), Tensors());
  const python::WithoutGil released;
  work->TimeFromWait(ToDuration(std::max(timeout, std::chrono::milliseconds(1))));
  work->Follow(session()->NoteInFlight(group().BarrierAsync({.standing = true})));
  work->wait(kNoTimeout);
}

Backend::WorkPtr Backend::send(Tensors& tensors, int to, int tag) {
  auto work = c10::make_intrusive<Work>(*session(), OpType::SEND, "send", tensors, tensors);
  const Tensor tensor = View(Only(tensors), true);
  const python::WithoutGil released;
  work->TimeFromWait(ToDuration(options_->timeout));
  work->Follow(group().SendAsync(tensor, to, tag, {.standing = true}));
  return work;
}

Backend::WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  auto work = c10::make_intrusive<Work>(
      *session(), OpType::RECV, source == kAnySource ? "recvAnySource" : "recv", tensors, tensors);
  const Tensor tensor = View(Only(tensors), true);
  const python::WithoutGil released;
  work->TimeFromWait(ToDuration(options_->timeout));
  work->Follow(
      group().RecvAsync(tensor, source, tag, {.compare_bytes_only = true, .standing = true}));
  return work;
}

void Backend::waitForPendingWorks() {
  const python::WithoutGil released;
  const auto live = current();
  const std::optional<Future<>> last = live ? live->latest() : std::nullopt;
  if (last && python::Await(*last, Duration::max()) == python::Waited::kInterrupted)
    ThrowInterruption();
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  return options.device().is_cpu() ? MappedTensor(size, options.dtype().toScalarType())
                                   : at::empty({size}, options);
}

}  // namespace plait::c10d_adapter
