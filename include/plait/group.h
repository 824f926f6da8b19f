// Collectives among a fixed set of ranks.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "plait/call_options.h"
#include "plait/dtype.h"
#include "plait/future.h"
#include "plait/tensor.h"

namespace plait {

// One rank's handle on a group. Copies name the same group, and the last one closes it. Every
// method is thread-safe, though calls without a key need the same order on every rank.
//
// Each collective has a form that blocks, and runs on the caller's thread, and one that returns a
// future. The second keeps its tensors' owners alive; memory without an owner must stay valid, and
// any memory untouched, until the future is ready.
//
// Every call is compared across ranks before it can succeed anywhere. A failure aborts the call on
// every rank, each of which gets the cause; after it the output is unspecified, and nothing writes
// to it any more. The failure of a call without a key ends the group, and that of a keyed call
// ends its key. A call that is invalid on every rank ends nothing.
class Group {
 public:
  int rank() const;
  int size() const;
  const std::string& name() const;

  // Reduces element by element. All ranks get the same bits, and the same on every run.
  Status AllReduce(const Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                   const CallOptions& options = {}) const;
  Status AllReduce(const Tensor& input, const Tensor& output, ReduceOp op = ReduceOp::kSum,
                   const CallOptions& options = {}) const;
  Future<> AllReduceAsync(const Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                          const CallOptions& options = {}) const;
  Future<> AllReduceAsync(const Tensor& input, const Tensor& output, ReduceOp op = ReduceOp::kSum,
                          const CallOptions& options = {}) const;

  // Overwrites `tensor` with that of `root`, where it is only read.
  Status Broadcast(const Tensor& tensor, int root, const CallOptions& options = {}) const;
  Future<> BroadcastAsync(const Tensor& tensor, int root, const CallOptions& options = {}) const;

  // Joins the inputs in rank order. `output` has size() times as many elements, and may hold
  // `input`.
  Status AllGather(const Tensor& input, const Tensor& output,
                   const CallOptions& options = {}) const;
  Future<> AllGatherAsync(const Tensor& input, const Tensor& output,
                          const CallOptions& options = {}) const;

  // Ends once every rank has called it.
  Status Barrier(const CallOptions& options = {}) const;
  Future<> BarrierAsync(const CallOptions& options = {}) const;

  // For wrappers that find a call invalid before they can make it: takes that call's place, so that
  // ranks whose call was valid get `cause` instead of waiting. Returns the error for the caller.
  Status Refuse(std::string_view call, const Status& cause, std::string_view key = {}) const;

  // Ends the group on every rank. Calls that this rank has finished may still finish elsewhere.
  void Abort(std::string_view reason) const;

  // Aborts the calls in flight, tells the other ranks that this one has left and, if given, why,
  // and frees all threads and descriptors. Later calls fail.
  void Close(std::string_view reason = {}) const;

  struct Impl;
  explicit Group(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace plait
