#include "sparse.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include <numeric>

namespace plait::c10d_adapter {
namespace {

at::Tensor GatherRows(TorchCall& call, const at::Tensor& own,
                      const std::vector<std::int64_t>& rows) {
  std::vector<std::int64_t> shape = own.sizes().vec();
  shape[0] = std::reduce(rows.begin(), rows.end());
  at::Tensor all = at::empty(shape, own.options());
  call.Block(&Group::AllGather, call.View(own), call.ViewAll(all.split_with_sizes(rows)));
  return all;
}

}  // namespace

void AllReduceSparse(TorchCall& call, const Group& group, at::Tensor& tensor, ReduceOp op) {
  if (op != ReduceOp::kSum) ThrowInvalid("a sparse tensor can only be summed");
  const at::NoGradGuard untracked;
  const at::Tensor own = tensor.coalesce();

  // Each rank's number of entries, and then what all must agree on.
  std::vector<std::int64_t> form = {own._nnz(), own.sparse_dim()};
  form.insert(form.end(), own.sizes().begin(), own.sizes().end());
  std::vector<std::int64_t> forms(form.size() * group.size());
  call.Block(&Group::AllGather, Tensor::Of(form), Parts(Tensor::Of(forms)));
  std::vector<std::int64_t> rows;
  const auto form_of = [&](int rank) {
    return at::IntArrayRef(forms).slice(rank * form.size(), form.size());
  };
  for (int rank = 0; rank < group.size(); ++rank) {
    rows.push_back(form_of(rank)[0]);
    if (form_of(rank).slice(1) == form_of(0).slice(1)) continue;
    call.Throw(
        {Code::kMismatch,
         c10::str("all_reduce of a sparse tensor failed: rank ", rank, " has the shape ",
                  form_of(rank).slice(2), " with ", form_of(rank)[1],
                  " sparse axes, but rank 0 has ", form_of(0).slice(2), " with ", form_of(0)[1]),
         {0, rank}});
  }
  const at::Tensor indices = GatherRows(call, own._indices().t(), rows).t();
  const at::Tensor values = GatherRows(call, own._values(), rows);
  // Coalescing rounds after each addition, in the type of the values.
  const at::Tensor wide =
      at::isReducedFloatingType(own.scalar_type()) ? values.to(at::kDouble) : values;
  const at::TensorOptions options = own.options().dtype(wide.dtype());
  tensor.copy_(at::_sparse_coo_tensor_unsafe(indices, wide, own.sizes(), options)
                   .coalesce()
                   .to(own.dtype()));
}

}  // namespace plait::c10d_adapter
