// Reductions along axes. The reduced axes are first moved to the end, so each result is of one row.

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/dispatch.h"
#include "kernels/invocation.h"
#include "kernels/layout.h"
#include "kernels/rules.h"

namespace plait::kernels {
namespace {

enum class Fold : std::uint8_t { kSum, kMean, kProd, kMax, kMin, kArgMax, kArgMin };

constexpr bool Picks(Fold fold) { return fold >= Fold::kMax; }
constexpr bool GivesIndex(Fold fold) { return fold >= Fold::kArgMax; }

struct Split {
  static Result<Split> Of(const Dims& shape, const Attributes& attributes) {
    Ints all(shape.size());
    std::iota(all.begin(), all.end(), 0);
    PLAIT_TRY(const Ints axes, attributes.Get<Ints>("axis", all));
    PLAIT_TRY(const bool keep, attributes.Get<bool>("keepdims", false));
    std::vector<bool> reduced(shape.size());
    for (const std::int64_t given : axes) {
      PLAIT_TRY(const std::size_t axis, Axis(given, shape));
      if (reduced[axis]) return Invalid("axis {} is given twice", axis);
      reduced[axis] = true;
    }
    Split split = {.order = std::move(all)};
    std::ranges::stable_partition(split.order, [&](std::int64_t axis) { return !reduced[axis]; });
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (reduced[axis]) split.row *= shape[axis];
      if (!reduced[axis] || keep) split.out.push_back(reduced[axis] ? 1 : shape[axis]);
    }
    return split;
  }

  Ints order;
  Dims out;
  std::size_t row = 1;
};

DType OutputOf(Fold fold, DType dtype) {
  if (GivesIndex(fold)) return DType::kInt64;
  if (Picks(fold) || !IsExact(dtype)) return dtype;
  if (fold == Fold::kMean) return DType::kFloat64;
  return IsUnsigned(dtype) ? DType::kUInt64 : DType::kInt64;
}

template <Fold kFold>
Result<Spec> InferFold(Specs inputs, const Attributes& attributes) {
  if (Picks(kFold) && IsComplex(inputs[0].dtype)) return Unsupported(inputs[0].dtype);
  Spec spec = {OutputOf(kFold, inputs[0].dtype)};
  if (inputs[0].shape) {
    PLAIT_TRY(const Split split, Split::Of(*inputs[0].shape, attributes));
    if (Picks(kFold) && split.row == 0) return Invalid("there are no elements to choose from");
    spec.shape = split.out;
  } else if (attributes.entries().empty()) {
    spec.shape = Dims();
  }
  return spec;
}

// By halves, so that the rounding error grows with the logarithm of the count.
template <typename T>
T Sum(const T* row, std::size_t count) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(std::accumulate(row, row + count, Wrapping<T>{}, std::plus<>()));
  } else {
    if (count > 256) return Sum(row, count / 2) + Sum(row + count / 2, count - count / 2);
    using Row = Eigen::Map<const Eigen::Array<T, Eigen::Dynamic, 1>>;
    return Row(row, static_cast<Eigen::Index>(count)).sum();
  }
}

// The first NaN, or else the first that none beats.
template <typename T>
std::size_t Pick(const T* row, std::size_t count, bool largest) {
  std::size_t best = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isnan(row[i])) return i;
    }
    if (largest ? row[best] < row[i] : row[i] < row[best]) best = i;
  }
  return best;
}

template <typename T>
void FoldRows(Fold fold, const T* row, std::size_t count, const Tensor& out) {
  for (std::size_t i = 0; i < out.count(); ++i, row += count) {
    if (fold == Fold::kProd) {
      Data<T>(out)[i] =
          static_cast<T>(std::accumulate(row, row + count, Wrapping<T>{1}, std::multiplies<>()));
    } else if (!Picks(fold)) {
      const T sum = Sum(row, count);
      Data<T>(out)[i] = fold == Fold::kMean ? static_cast<T>(sum / static_cast<T>(count)) : sum;
    } else if constexpr (!kIsComplex<T>) {
      const std::size_t best = Pick(row, count, fold == Fold::kMax || fold == Fold::kArgMax);
      if (GivesIndex(fold)) {
        Data<std::int64_t>(out)[i] = static_cast<std::int64_t>(best);
      } else {
        Data<T>(out)[i] = row[best];
      }
    }
  }
}

Status RunFold(Fold fold, Invocation& call) {
  PLAIT_RETURN_IF_ERROR(call.Expect(call.input(0).count()));
  PLAIT_TRY(const Spec spec, call.Infer());
  PLAIT_TRY(const Split split, Split::Of(call.input(0).shape(), call.attributes()));
  const DType working = Working(Picks(fold) ? call.input(0).dtype() : spec.dtype);
  PLAIT_TRY(const Value moved, Transposed(call, call.value(0), split.order));
  PLAIT_TRY(const Value rows, call.Convert(moved, working));
  PLAIT_TRY(Value out, call.Scratch(Working(spec.dtype), split.out));
  WithType(working,
           [&]<typename T>(T /*zero*/) { FoldRows(fold, Data<T>(*rows), split.row, *out); });
  return call.Yield(std::move(out), spec.dtype);
}

template <Fold kFold>
Op FoldOp(const char* name) {
  return MakeOp(name, 1, InferFold<kFold>, [](Invocation& call) { return RunFold(kFold, call); },
                {"axis", "keepdims"});
}

}  // namespace

void AddReductions(Registry& registry) {
  registry.Add(FoldOp<Fold::kSum>("sum"));
  registry.Add(FoldOp<Fold::kMean>("mean"));
  registry.Add(FoldOp<Fold::kProd>("prod"));
  registry.Add(FoldOp<Fold::kMax>("max"));
  registry.Add(FoldOp<Fold::kMin>("min"));
  registry.Add(FoldOp<Fold::kArgMax>("argmax"));
  registry.Add(FoldOp<Fold::kArgMin>("argmin"));
}

}  // namespace plait::kernels
