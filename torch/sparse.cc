#include "sparse.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <numeric>

#include "errors.h"
#include "tensors.h"

namespace plait::c10d_adapter {
namespace {

class SparseSum final : public Producer, public std::enable_shared_from_this<SparseSum> {
 public:
  SparseSum(Group group, const at::Tensor& tensor, Duration timeout)
      : group_(std::move(group)),
        tensor_(tensor),
        own_(tensor.detach().coalesce()),
        stream_(c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device())),
        options_{.timeout = timeout} {}

  Future<> Start(std::uint64_t number) {
    const Future<> outcome = promise_.emplace(weak_from_this()).future();
    header_ = {static_cast<std::int64_t>(number), own_._nnz(), own_.sparse_dim()};
    header_.insert(header_.end(), own_.sizes().begin(), own_.sizes().end());
    headers_.resize(header_.size() * group_.size());
    After(group_.AllGatherAsync(Tensor::Of(header_), Tensor::Of(headers_), options_), 0);
    return outcome;
  }

  void Help(std::uint64_t /*ticket*/, TimePoint /*until*/) override {}
  void Cancel(std::uint64_t /*ticket*/) override {
    group_.Abort("it cancelled the all_reduce of a sparse tensor");
  }

 private:
  // The fields of a header. All ranks must agree on those from kSparseAxes on.
  enum Field : std::uint8_t { kNumber, kEntries, kSparseAxes, kShape };

  at::IntArrayRef HeaderOf(int rank) const {
    return at::IntArrayRef(headers_).slice(rank * header_.size(), header_.size());
  }

  // Once `call` has ended, takes the step with that number. Each gives what the next waits for.
  void After(const Future<>& call, std::size_t step) {
    static constexpr std::array kSteps = {&SparseSum::GatherIndices, &SparseSum::GatherValues,
                                          &SparseSum::Add};
    call.OnReady([self = shared_from_this(), step](const Status& status) {
      if (!status.ok()) return self->Fail(status);
      if (step == kSteps.size()) return self->promise_->Set({});
      self->After(self->Take(kSteps.at(step)), step + 1);
    });
  }

  Future<> Take(Future<> (SparseSum::*step)()) {
    try {
      const c10::StreamGuard on_stream(stream_);
      const c10::InferenceMode as_made(tensor_.is_inference());
      const at::NoGradGuard untracked;
      return (this->*step)();
    } catch (const StatusError& error) {
      return Future<>::Ready(error.status());
    } catch (const c10::Error& error) {
      return Future<>::Ready({Code::kInternal, error.what_without_backtrace()});
    }
  }

  void Fail(const Status& cause) {
    // All ranks find a mismatch by themselves.
    if (cause.code() != Code::kMismatch && group_.failure().ok()) group_.Abort(cause.message());
    promise_->Set(cause);
  }

  Future<> GatherRows(const char* what, const at::Tensor& own, at::Tensor& all) const {
    std::vector<std::int64_t> rows(group_.size());
    for (int rank = 0; rank < group_.size(); ++rank) rows[rank] = HeaderOf(rank)[kEntries];
    std::vector<std::int64_t> shape = own.sizes().vec();
    shape[0] = std::reduce(rows.begin(), rows.end());
    all = at::empty(shape, own.options());
    std::vector<Tensor> parts;
    for (const at::Tensor& part : all.split_with_sizes(rows)) parts.push_back(View(part, true));
    CallOptions keyed = options_;
    keyed.key = c10::str("sparse ", what, " ", HeaderOf(0)[kNumber]);
    return group_.AllGatherAsync(View(own, true), parts, keyed);
  }

  Future<> GatherIndices() {
    for (int rank = 1; rank < group_.size(); ++rank) {
      const at::IntArrayRef theirs = HeaderOf(rank);
      const at::IntArrayRef first = HeaderOf(0);
      if (theirs.slice(kSparseAxes) == first.slice(kSparseAxes)) continue;
      throw StatusError({Code::kMismatch,
                         c10::str("all_reduce of a sparse tensor failed: rank ", rank,
                                  " has the shape ", theirs.slice(kShape), " with ",
                                  theirs[kSparseAxes], " sparse axes, but rank 0 has ",
                                  first.slice(kShape), " with ", first[kSparseAxes]),
                         {0, rank}});
    }
    return GatherRows("indices", own_._indices().t(), indices_);
  }

  Future<> GatherValues() { return GatherRows("values", own_._values(), values_); }

  Future<> Add() {
    // Coalescing rounds after each addition, in the type of the values.
    const at::Tensor wide =
        at::isReducedFloatingType(own_.scalar_type()) ? values_.to(at::kDouble) : values_;
    const at::TensorOptions options = own_.options().dtype(wide.dtype());
    tensor_.copy_(at::_sparse_coo_tensor_unsafe(indices_.t(), wide, own_.sizes(), options)
                      .coalesce()
                      .to(own_.dtype()));
    // Whoever waits for the work may read on another stream.
    if (tensor_.is_cuda()) stream_.synchronize();
    return Future<>::Ready({});
  }

  const Group group_;
  const at::Tensor tensor_;
  const at::Tensor own_;
  const c10::Stream stream_;
  const CallOptions options_;
  std::optional<Promise<>> promise_;
  std::vector<std::int64_t> header_;
  std::vector<std::int64_t> headers_;
  at::Tensor indices_;
  at::Tensor values_;
};

}  // namespace

Future<> SumSparse(Session& session, const at::Tensor& tensor, Duration timeout) {
  const auto sum = std::make_shared<SparseSum>(session.group(), tensor, timeout);
  return sum->Start(session.NextSparseNumber());
}

}  // namespace plait::c10d_adapter
