// The kernels, each as an object that holds its arguments and does one thread's share, and the
// choice of one for a command. Whoever runs them supplies the threads: a GPU, or a test's loop.
#pragma once

#include <algorithm>

#include "cuda/elements.h"
#include "plait/accelerator.h"

namespace plait::cuda {

// The widest load of one thread.
inline constexpr std::size_t kVectorBytes = 16;

template <typename Type, ReduceOp kOp>
struct ReduceKernel {
  using Stored = typename Type::Stored;
  static constexpr std::size_t kLanes = kVectorBytes / sizeof(Stored);

  struct alignas(kVectorBytes) Vector {
    Stored at[kLanes];
  };
  struct Single {
    Stored at[1];
  };

  template <typename Unit>
  PLAIT_ANYWHERE void Reduce(std::size_t index) const {
    constexpr std::size_t kCount = std::extent_v<decltype(Unit::at)>;
    const auto load = [&](int operand) {
      return static_cast<const Unit*>(operands[operand])[index];
    };
    typename Type::Lane lanes[kCount];
    const auto merge = [&](const Unit next) {
      for (std::size_t i = 0; i < kCount; ++i)
        lanes[i] = Merge<kOp>(lanes[i], Type::Load(next.at[i]));
    };
    // Both loads are under way before either is needed.
    Unit first = load(0);
    const Unit second = load(sources > 1 ? 1 : 0);
    for (std::size_t i = 0; i < kCount; ++i) lanes[i] = Type::Load(first.at[i]);
    if (sources > 1) merge(second);
    for (int operand = 2; operand < sources; ++operand) merge(load(operand));
    for (std::size_t i = 0; i < kCount; ++i) {
      if constexpr (kOp == ReduceOp::kMean) lanes[i] = Divide(lanes[i], divisor);
      first.at[i] = Type::Store(lanes[i]);
    }
    static_cast<Unit*>(out)[index] = first;
  }

  // The first threads take a vector each, and the rest an element.
  PLAIT_ANYWHERE void operator()(std::size_t thread) const {
    thread < vectors ? Reduce<Vector>(thread) : Reduce<Single>(thread + vectors * (kLanes - 1));
  }

  std::size_t vectors;
  void* out;
  int sources;
  int divisor;
  const void* operands[command::Reduce::kMostOperands];
};

template <typename From, typename To>
struct ConvertKernel {
  PLAIT_ANYWHERE void operator()(std::size_t thread) const {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): it is a number.
    to[thread] = To::Store(static_cast<typename To::Lane>(From::Load(from[thread])));
  }

  const typename From::Stored* from;
  typename To::Stored* to;
};

// It moves units of one size, by up to one axis more than a tensor has.
template <std::size_t kBytes>
struct RepackKernel {
  static constexpr int kMostAxes = 66;
  struct alignas(kBytes) Unit {
    std::byte bytes[kBytes];
  };

  PLAIT_ANYWHERE void operator()(std::size_t thread) const {
    std::byte* place = strided;
    auto rest = static_cast<std::int64_t>(thread);
    for (int axis = 0; axis < axes; rest /= sizes[axis++])
      place += rest % sizes[axis] * strides[axis];
    Unit& own = reinterpret_cast<Unit*>(packed)[thread];
    packs ? own = *reinterpret_cast<Unit*>(place) : *reinterpret_cast<Unit*>(place) = own;
  }

  std::byte* strided;
  std::byte* packed;
  bool packs;
  int axes;
  std::int64_t sizes[kMostAxes];  // The finest axis first.
  std::int64_t strides[kMostAxes];
};

inline std::uintptr_t Bits(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

// Each of these calls `run(kernel, threads)` once.

template <typename Type, ReduceOp kOp, typename Run>
void ChooseReduce(const command::Reduce& reduce, Run& run) {
  using Kernel = ReduceKernel<Type, kOp>;
  Kernel kernel = {0, reduce.out, static_cast<int>(reduce.operands.size()), reduce.divisor, {}};
  std::ranges::copy(reduce.operands, kernel.operands);
  std::uintptr_t bits = Bits(reduce.out);
  for (const std::byte* operand : reduce.operands) bits |= Bits(operand);
  const std::size_t count = reduce.count * SizeOf(reduce.dtype) / sizeof(typename Type::Stored);
  if (bits % kVectorBytes == 0) kernel.vectors = count / Kernel::kLanes;
  run(kernel, count - kernel.vectors * (Kernel::kLanes - 1));
}

template <typename Type, typename Run>
void ChooseOperator(const command::Reduce& reduce, Run& run) {
  using enum ReduceOp;
  using Bytes = Plain<std::uint8_t>;
  using Summed = std::conditional_t<std::is_same_v<Type, BFloat16>, ScaledBFloat16, Type>;
  if (reduce.divisor != 1) return ChooseReduce<Summed, kMean>(reduce, run);
  switch (reduce.op) {
    case kProd:
      return ChooseReduce<Type, kProd>(reduce, run);
    case kMin:
      return ChooseReduce<Type, kMin>(reduce, run);
    case kMax:
      return ChooseReduce<Type, kMax>(reduce, run);
    case kBitAnd:
      return ChooseReduce<Bytes, kBitAnd>(reduce, run);
    case kBitOr:
      return ChooseReduce<Bytes, kBitOr>(reduce, run);
    case kBitXor:
      return ChooseReduce<Bytes, kBitXor>(reduce, run);
    default:
      return ChooseReduce<Summed, kSum>(reduce, run);
  }
}

// Calls `visit` with the element type, which for a complex number is that of its parts.
template <typename Visit>
void WithElements(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(Plain<std::int8_t>());
    case DType::kInt16:
      return visit(Plain<std::int16_t>());
    case DType::kInt32:
      return visit(Plain<std::int32_t>());
    case DType::kInt64:
      return visit(Plain<std::int64_t>());
    case DType::kUInt16:
      return visit(Plain<std::uint16_t>());
    case DType::kUInt32:
      return visit(Plain<std::uint32_t>());
    case DType::kUInt64:
      return visit(Plain<std::uint64_t>());
    case DType::kFloat16:
      return visit(Float16());
    case DType::kBFloat16:
      return visit(BFloat16());
    case DType::kFloat32:
    case DType::kComplex64:
      return visit(Plain<float>());
    case DType::kFloat64:
    case DType::kComplex128:
      return visit(Plain<double>());
    default:
      return visit(Plain<std::uint8_t>());
  }
}

template <typename Run>
void Choose(const command::Reduce& reduce, Run run) {
  using enum ReduceOp;
  if (reduce.dtype == DType::kBool) {
    if (reduce.op == kBitXor) return ChooseReduce<Boolean, kBitXor>(reduce, run);
    const bool all = reduce.op == kProd || reduce.op == kMin || reduce.op == kBitAnd;
    return all ? ChooseReduce<Boolean, kBitAnd>(reduce, run)
               : ChooseReduce<Boolean, kBitOr>(reduce, run);
  }
  if (reduce.op == kProd && reduce.dtype == DType::kComplex64) {
    return ChooseReduce<Complex<float>, kProd>(reduce, run);
  }
  if (reduce.op == kProd && reduce.dtype == DType::kComplex128) {
    return ChooseReduce<Complex<double>, kProd>(reduce, run);
  }
  WithElements(reduce.dtype,
               [&]<typename Type>(Type /*tag*/) { ChooseOperator<Type>(reduce, run); });
}

template <typename From, typename To, typename Run>
void ChooseConvert(const command::Convert& convert, Run& run) {
  run(ConvertKernel<From, To>{reinterpret_cast<const typename From::Stored*>(convert.from),
                              reinterpret_cast<typename To::Stored*>(convert.to)},
      convert.count);
}

template <typename Run>
void Choose(const command::Convert& convert, Run run) {
  WithElements(convert.narrow, [&]<typename Type>(Type /*tag*/) {
    using Lane = typename Type::Lane;
    using Wide = Plain<std::conditional_t<std::is_integral_v<Lane>, std::int64_t, Lane>>;
    convert.widens ? ChooseConvert<Type, Wide>(convert, run)
                   : ChooseConvert<Wide, Type>(convert, run);
  });
}

// The unit is the largest that the runs of adjacent bytes, and all their addresses, allow.
template <std::size_t kBytes = kVectorBytes, typename Run>
void Choose(const command::Repack& repack, Run run) {
  const Tensor& tensor = repack.strided;
  const Dims& shape = tensor.shape();
  const Dims& strides = tensor.byte_strides();
  std::size_t axes = strides.size();
  auto adjacent = static_cast<std::int64_t>(axes == 0 ? tensor.bytes() : SizeOf(tensor.dtype()));
  while (axes > 0 && (shape[axes - 1] == 1 || strides[axes - 1] == adjacent))
    adjacent *= shape[--axes];
  std::uintptr_t bits = Bits(tensor.data()) | Bits(repack.packed) | adjacent;
  for (std::size_t axis = 0; axis < axes; ++axis) bits |= shape[axis] > 1 ? strides[axis] : 0;
  if constexpr (kBytes > 1) {
    if (bits % kBytes != 0) return Choose<kBytes / 2>(repack, run);
  }
  constexpr auto kUnit = static_cast<std::int64_t>(kBytes);
  RepackKernel<kBytes> kernel = {tensor.data(),      repack.packed, repack.packs, 1,
                                 {adjacent / kUnit}, {kUnit}};
  for (; axes-- > 0; ++kernel.axes) {
    kernel.sizes[kernel.axes] = shape[axes];
    kernel.strides[kernel.axes] = strides[axes];
  }
  run(kernel, tensor.bytes() / kBytes);
}

}  // namespace plait::cuda
