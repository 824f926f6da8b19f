// The product of two row-major matrices, in SIMD that is dispatched at run time.
//
// An element is summed in one order whatever the width of the vectors, with fused multiply-adds on
// every processor that has them.
#pragma once

#include <cstddef>

namespace plait::kernels {

// (rows x depth) times (depth x columns). None is 0.
struct GemmShape {
  std::size_t rows;
  std::size_t depth;
  std::size_t columns;
};

void Gemm(const GemmShape& shape, const float* a, const float* b, float* out);
void Gemm(const GemmShape& shape, const double* a, const double* b, double* out);

}  // namespace plait::kernels
