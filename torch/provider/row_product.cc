#include "row_product.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>

#ifdef __x86_64__
#define PLAIT_FOR_EACH_SIMD __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define PLAIT_FOR_EACH_SIMD
#endif

namespace plait::aten {
namespace {

constexpr std::int64_t kSmallestMatrix = 1 << 18;  // Elements. A smaller one stays in the cache.
constexpr std::int64_t kLanes = 16;
constexpr int kStreams = 8;  // Distant parts of the matrix that are read side by side.
using Floats = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

const Floats& At(const float* first) { return *reinterpret_cast<const Floats*>(first); }

struct Product {
  const float* row;
  const float* matrix;
  float* out;
  std::int64_t depth;
  std::int64_t stride;  // Between the matrix's rows, or its columns if those are contiguous.
};

// These add to `out` the product's elements from `begin` up to `end`. kLanes divides the depth.
PLAIT_FOR_EACH_SIMD void AddByRows(const Product& it, std::int64_t begin, std::int64_t end) {
  const std::int64_t apart = it.depth / kStreams;
  const std::int64_t gap = apart * it.stride;
  for (std::int64_t k = 0; k < apart; ++k) {
    const float* rows = it.matrix + k * it.stride;
    float factors[kStreams];
    for (int s = 0; s < kStreams; ++s) factors[s] = it.row[k + s * apart];
    std::int64_t n = begin;
    for (; n + kLanes <= end; n += kLanes) {
      Floats sum = {};
#pragma GCC unroll 8
      for (int s = 0; s < kStreams; ++s) sum += factors[s] * At(rows + s * gap + n);
      *reinterpret_cast<Floats*>(it.out + n) += sum;
    }
    for (; n < end; ++n) {
      float sum = 0;
      for (int s = 0; s < kStreams; ++s) sum += factors[s] * rows[s * gap + n];
      it.out[n] += sum;
    }
  }
}

PLAIT_FOR_EACH_SIMD void AddByColumns(const Product& it, std::int64_t begin, std::int64_t end) {
  const std::int64_t apart = (end - begin + kStreams - 1) / kStreams;
  for (std::int64_t n = begin; n < begin + apart; ++n) {
    const float* columns[kStreams];
    Floats sums[kStreams] = {};
    for (int s = 0; s < kStreams; ++s)
      columns[s] = it.matrix + std::min(n + s * apart, end - 1) * it.stride;
    for (std::int64_t k = 0; k < it.depth; k += kLanes) {
#pragma GCC unroll 8
      for (int s = 0; s < kStreams; ++s) sums[s] += At(it.row + k) * At(columns[s] + k);
    }
    for (int s = 0; s < kStreams && n + s * apart < end; ++s) {
      float sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += sums[s][lane];
      it.out[n + s * apart] += sum;
    }
  }
}

bool IsPlain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && !tensor.is_neg();
}

bool IsOne(const c10::IValue& factor) { return factor.toScalar().equal(1); }

// at::parallel_for would need OpenMP in this library. An iterator has PyTorch's own.
void Share(std::int64_t width, const std::function<void(std::int64_t, std::int64_t)>& work) {
  const std::int64_t threads = at::get_num_threads() / 2;  // Half of them keep the memory busy.
  if (threads <= 1) return work(0, width);
  const std::int64_t share = (width + threads * kLanes - 1) / (threads * kLanes) * kLanes;
  const at::Tensor begins = at::arange(0, width, share, at::kLong);
  at::TensorIteratorConfig().add_const_input(begins).build().for_each(
      [&](char** data, const std::int64_t* strides, std::int64_t count) {
        for (std::int64_t i = 0, begin = 0; i < count; ++i) {
          std::memcpy(&begin, data[0] + i * strides[0], sizeof begin);
          work(begin, std::min(begin + share, width));
        }
      },
      1);
}

}  // namespace

bool TryRowProduct(const c10::OperatorName& op, torch::jit::Stack& stack) {
  const bool adds = op.name == "aten::addmm";
  if ((!adds && op.name != "aten::mm") || !op.overload_name.empty()) return false;
  const at::Tensor& row = stack[adds ? 1 : 0].toTensor();
  const at::Tensor& matrix = stack[adds ? 2 : 1].toTensor();
  if (!IsPlain(row) || !IsPlain(matrix) || matrix.dim() != 2 || matrix.numel() < kSmallestMatrix)
    return false;
  const std::int64_t depth = matrix.size(0);
  const std::int64_t width = matrix.size(1);
  const bool by_rows = matrix.stride(1) == 1;
  if (!row.sizes().equals({1, depth}) || !row.is_contiguous() || depth % kLanes != 0 ||
      (!by_rows && matrix.stride(0) != 1)) {
    return false;
  }
  if (adds && !(IsPlain(stack[0].toTensor()) && stack[0].toTensor().sizes().equals({width}) &&
                IsOne(stack[3]) && IsOne(stack[4]))) {
    return false;
  }
  at::Tensor out = at::zeros({1, width}, row.options());
  const Product product = {row.const_data_ptr<float>(), matrix.const_data_ptr<float>(),
                           out.mutable_data_ptr<float>(), depth, matrix.stride(by_rows ? 0 : 1)};
  Share(width, [&](std::int64_t begin, std::int64_t end) {
    by_rows ? AddByRows(product, begin, end) : AddByColumns(product, begin, end);
  });
  if (adds) out.add_(stack[0].toTensor());
  stack = {std::move(out)};
  return true;
}

}  // namespace plait::aten
