// Matrix products, with NumPy's rules for vectors and for stacks of matrices.

#include <Eigen/Core>
#include <algorithm>

#include "kernels/dispatch.h"
#include "kernels/gemm.h"
#include "kernels/invocation.h"
#include "kernels/rules.h"

namespace plait::kernels {
namespace {

// A stack of (rows x depth) times (depth x columns).
struct Sizes {
  static Result<Sizes> Of(const Dims& a, const Dims& b) {
    if (a.empty() || b.empty()) return Invalid("it needs vectors or matrices, not a scalar");
    Sizes sizes = {.rows = a.size() > 1 ? a[a.size() - 2] : 1,
                   .depth = a[a.size() - 1],
                   .columns = b.size() > 1 ? b[b.size() - 1] : 1,
                   .a_stack = Axes(a, 0, std::max<std::size_t>(a.size(), 2) - 2),
                   .b_stack = Axes(b, 0, std::max<std::size_t>(b.size(), 2) - 2)};
    const Result<std::optional<Dims>> stack = Broadcast(sizes.a_stack, sizes.b_stack);
    if (!stack.ok() || sizes.depth != b[sizes.b_stack.size()]) {
      return Invalid("the shapes {} and {} cannot be multiplied", a.ToString(), b.ToString());
    }
    sizes.out = sizes.stack = **stack;
    if (a.size() > 1) sizes.out.push_back(sizes.rows);
    if (b.size() > 1) sizes.out.push_back(sizes.columns);
    return sizes;
  }

  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;
  Dims a_stack;
  Dims b_stack;
  Dims stack;
  Dims out;
};

Result<Spec> InferMatmul(Specs inputs, const Attributes& /*none*/) {
  Spec spec = {Promote(inputs[0].dtype, inputs[1].dtype)};
  if (inputs[0].shape && inputs[1].shape) {
    PLAIT_TRY(const Sizes sizes, Sizes::Of(*inputs[0].shape, *inputs[1].shape));
    spec.shape = sizes.out;
  }
  return spec;
}

template <typename T>
void MultiplyOne(const Sizes& sizes, const T* a, const T* b, T* out) {
  if constexpr (std::is_floating_point_v<T>) {
    // Thinner products would spend more on packing their operands than on multiplying them.
    constexpr std::int64_t kThinnest = 8;
    if (std::min({sizes.rows, sizes.depth, sizes.columns}) >= kThinnest) {
      return Gemm({static_cast<std::size_t>(sizes.rows), static_cast<std::size_t>(sizes.depth),
                   static_cast<std::size_t>(sizes.columns)},
                  a, b, out);
    }
    using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
    Eigen::Map<Matrix>(out, sizes.rows, sizes.columns).noalias() =
        Eigen::Map<const Matrix>(a, sizes.rows, sizes.depth) *
        Eigen::Map<const Matrix>(b, sizes.depth, sizes.columns);
  } else {
    // Eigen's signed integers would overflow where NumPy's wrap.
    std::fill_n(out, sizes.rows * sizes.columns, T{});
    for (std::int64_t row = 0; row < sizes.rows; ++row, out += sizes.columns) {
      for (std::int64_t k = 0; k < sizes.depth; ++k, ++a) {
        for (std::int64_t i = 0; i < sizes.columns; ++i) {
          out[i] = static_cast<T>(Wrapping<T>(out[i]) +
                                  Wrapping<T>(*a) * Wrapping<T>(b[k * sizes.columns + i]));
        }
      }
    }
  }
}

// Where the matrix with this number in the whole stack lies in an operand's own.
std::int64_t PlaceInStack(std::int64_t number, const Dims& stack, const Ints& strides) {
  std::int64_t place = 0;
  for (std::size_t axis = stack.size(); axis-- > 0; number /= stack[axis]) {
    place += number % stack[axis] * strides[axis];
  }
  return place;
}

Status Matmul(Invocation& call) {
  PLAIT_TRY(const Sizes sizes, Sizes::Of(call.input(0).shape(), call.input(1).shape()));
  const DType dtype = Promote(call.input(0).dtype(), call.input(1).dtype());
  const DType working = dtype == DType::kBool ? DType::kUInt64 : Working(dtype);
  PLAIT_TRY(Value out, call.Scratch(working, sizes.out));
  if (out->count() == 0) return call.Yield(std::move(out), dtype);
  constexpr std::size_t kProductsAtOnce = 8;
  PLAIT_RETURN_IF_ERROR(call.Expect(out->count() * sizes.depth / kProductsAtOnce));
  PLAIT_TRY(const Value a, call.Convert(call.value(0), working));
  PLAIT_TRY(const Value b, call.Convert(call.value(1), working));
  const Ints a_strides = BroadcastStrides(sizes.a_stack, sizes.stack);
  const Ints b_strides = BroadcastStrides(sizes.b_stack, sizes.stack);
  const std::int64_t each = sizes.rows * sizes.columns;
  WithType(working, [&]<typename T>(T /*zero*/) {
    for (std::int64_t i = 0; std::cmp_less(i * each, out->count()); ++i) {
      MultiplyOne(
          sizes, Data<T>(*a) + PlaceInStack(i, sizes.stack, a_strides) * sizes.rows * sizes.depth,
          Data<T>(*b) + PlaceInStack(i, sizes.stack, b_strides) * sizes.depth * sizes.columns,
          Data<T>(*out) + i * each);
    }
  });
  return call.Yield(std::move(out), dtype);
}

}  // namespace

void AddMatmul(Registry& registry) { registry.Add(MakeOp("matmul", 2, InferMatmul, Matmul)); }

}  // namespace plait::kernels
