#include "tensor/reduce.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "kernels/gemm.h"
#include "tensor/copy.h"

namespace plait {
namespace {

// Runs each test on every instruction set that this machine has.
class OnEveryTarget : public testing::TestWithParam<std::int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(, OnEveryTarget, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

template <typename T>
std::byte* Bytes(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

template <typename T>
std::vector<T> Reduced(Reduction reduction, std::vector<std::vector<T>> inputs) {
  std::vector<const std::byte*> operands;
  operands.reserve(inputs.size());
  for (std::vector<T>& input : inputs) operands.push_back(Bytes(input));
  Reduce(reduction, operands, Bytes(inputs.back()), inputs[0].size());
  return inputs.back();
}

// A half type by its definition, in double arithmetic.
struct HalfFormat {
  double Value(std::uint16_t bits) const {
    const int magnitude = bits & 0x7fff;
    const int exponent = magnitude >> fraction_bits;
    const int fraction = magnitude - (exponent << fraction_bits);
    if (magnitude > infinity()) return NAN;
    const double value = std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                                    std::max(exponent, 1) - bias() - fraction_bits);
    return std::copysign(magnitude == infinity() ? INFINITY : value, bits > 0x7fff ? -1 : 1);
  }

  std::uint16_t Round(double value) const {
    if (std::isnan(value)) return static_cast<std::uint16_t>(infinity() | 1 << (fraction_bits - 1));
    int magnitude = infinity();
    if (std::isfinite(value)) {
      const int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + bias(), 1);
      const double units =
          std::nearbyint(std::ldexp(std::abs(value), bias() + fraction_bits - exponent));
      magnitude = std::min(((exponent - 1) << fraction_bits) + static_cast<int>(units), infinity());
    }
    return static_cast<std::uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
  }

  int infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }
  int bias() const { return (1 << (14 - fraction_bits)) - 1; }

  DType dtype;
  int fraction_bits;
};

constexpr HalfFormat kHalves[] = {{DType::kFloat16, 10}, {DType::kBFloat16, 7}};

std::vector<std::uint16_t> AllHalves() {
  std::vector<std::uint16_t> all(65536);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

template <typename T>
T Apply(ReduceOp op, T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    const auto x = static_cast<std::uint64_t>(a);  // NOLINT(*-signed-char-misuse)
    const auto y = static_cast<std::uint64_t>(b);  // NOLINT(*-signed-char-misuse)
    if (op <= ReduceOp::kProd) return static_cast<T>(op == ReduceOp::kProd ? x * y : x + y);
    if (op == ReduceOp::kBitAnd) return static_cast<T>(x & y);
    if (op == ReduceOp::kBitOr) return static_cast<T>(x | y);
    if (op == ReduceOp::kBitXor) return static_cast<T>(x ^ y);
  } else {
    if (op <= ReduceOp::kProd) return op == ReduceOp::kProd ? a * b : a + b;
    if (std::isnan(a) || std::isnan(b)) return NAN;
  }
  return op == ReduceOp::kMin ? std::min(a, b) : std::max(a, b);
}

TEST_P(OnEveryTarget, EveryHalfValueWidensExactly) {
  for (const HalfFormat& format : kHalves) {
    std::vector<std::uint16_t> all = AllHalves();
    std::vector<float> wide(all.size());
    Widen(format.dtype, Bytes(all), Bytes(wide), all.size());
    for (const std::uint16_t bits : all) {
      const auto expected = static_cast<float>(format.Value(bits));
      ASSERT_EQ(std::bit_cast<std::uint32_t>(wide[bits]), std::bit_cast<std::uint32_t>(expected))
          << Name(format.dtype) << " " << bits;
    }
  }
}

TEST_P(OnEveryTarget, NarrowingRoundsToNearestEvenAroundEveryHalfValue) {
  for (const HalfFormat& format : kHalves) {
    std::vector<float> wide = {1e38F, -3.4e38F, 65519.9F, 65520, 1e-45F, std::bit_cast<float>(~0U)};
    for (const std::uint16_t bits : AllHalves()) {
      const auto tie = static_cast<float>((format.Value(bits) + format.Value(bits + 1)) / 2);
      wide.insert(wide.end(), {static_cast<float>(format.Value(bits)), tie,
                               std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    std::vector<std::uint16_t> narrow(wide.size());
    Narrow(format.dtype, Bytes(wide), Bytes(narrow), wide.size());
    for (std::size_t i = 0; i < wide.size(); ++i) {
      ASSERT_EQ(narrow[i], format.Round(wide[i])) << Name(format.dtype) << " " << wide[i];
    }
  }
}

TEST_P(OnEveryTarget, EveryHalfValueReducesInFloat32AndRoundsOnce) {
  std::mt19937 random(1);
  for (const HalfFormat& format : kHalves) {
    std::vector<std::vector<std::uint16_t>> inputs(3, AllHalves());
    for (auto& input : inputs) {
      std::ranges::shuffle(input, random);
      input.insert(input.end(), {input[1], input[2], input[3]});  // For the loop over the tail.
    }
    for (const ReduceOp op :
         {ReduceOp::kSum, ReduceOp::kMean, ReduceOp::kProd, ReduceOp::kMin, ReduceOp::kMax}) {
      const int divisor = op == ReduceOp::kMean ? 2049 : 1;  // Neither half type holds it.
      const std::vector<std::uint16_t> result = Reduced({format.dtype, op, divisor}, inputs);
      for (std::size_t i = 0; i < result.size(); ++i) {
        // A sum has float32's digits, and room for any value.
        const double scale = format.dtype == DType::kBFloat16 && Adds(op) ? 0x1p16 : 1;
        const auto at = [&](int operand) {
          return static_cast<float>(format.Value(inputs[operand][i]) / scale);
        };
        const double expected =
            scale * (Apply(op, Apply(op, at(0), at(1)), at(2)) / static_cast<float>(divisor));
        ASSERT_EQ(result[i], format.Round(expected)) << Name(format.dtype) << " " << Name(op) << i;
      }
    }
  }
}

template <typename T>
void CompareWithScalarLoop(ReduceOp op, std::size_t operands, std::size_t count) {
  std::mt19937_64 random(count);
  std::vector<std::vector<T>> inputs(operands, std::vector<T>(count));
  for (std::vector<T>& input : inputs) {
    for (T& value : input) {
      const std::uint64_t bits = random() % 16 == 0 ? ~std::uint64_t{0} : random();  // Or a NaN.
      std::memcpy(&value, &bits, sizeof value);
    }
  }
  const int divisor = op == ReduceOp::kMean ? 300 : 1;  // No byte holds it.
  const std::vector<T> result = Reduced({DTypeOf<T>(), op, divisor}, inputs);
  for (std::size_t i = 0; i < count; ++i) {
    T expected = inputs[0][i];
    for (std::size_t k = 1; k < operands; ++k) expected = Apply(op, expected, inputs[k][i]);
    using Wide = std::common_type_t<T, int>;
    expected = static_cast<T>(static_cast<Wide>(expected) / static_cast<Wide>(divisor));
    if (std::isnan(expected)) expected = std::numeric_limits<T>::quiet_NaN();
    using Bits = std::array<std::uint8_t, sizeof(T)>;
    ASSERT_EQ(std::bit_cast<Bits>(result[i]), std::bit_cast<Bits>(expected))
        << Name(DTypeOf<T>()) << " " << Name(op) << " at " << i << " of " << count;
  }
}

template <typename... Types>
void CompareAll() {
  for (int number = 0; number < kReduceOpCount; ++number) {
    const auto op = static_cast<ReduceOp>(number);
    for (const std::size_t operands : {2, 5}) {
      for (const std::size_t count : {0, 1, 7, 64, 331}) {
        ((Supports(DTypeOf<Types>(), op) ? CompareWithScalarLoop<Types>(op, operands, count)
                                         : void()),
         ...);
      }
    }
  }
}

TEST_P(OnEveryTarget, IntegersAndFloatsMatchAScalarLoopBitForBit) {
  CompareAll<std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t, std::uint16_t,
             std::uint32_t, std::uint64_t, float, double>();
}

TEST_P(OnEveryTarget, AnyByteButZeroIsTrue) {
  using Row = std::vector<std::uint8_t>;
  const std::vector<Row> inputs = {{0, 0, 2, 128}, {0, 1, 0, 128}};
  EXPECT_EQ(Reduced({DType::kBool, ReduceOp::kSum}, inputs), (Row{0, 1, 1, 1}));
  EXPECT_EQ(Reduced({DType::kBool, ReduceOp::kMin}, inputs), (Row{0, 0, 0, 1}));
  EXPECT_EQ(Reduced({DType::kBool, ReduceOp::kBitXor}, inputs), (Row{0, 1, 1, 0}));
}

TEST_P(OnEveryTarget, ComplexNumbers) {
  using Row = std::vector<std::complex<float>>;
  const std::vector<Row> inputs = {{{1, 2}, {0, 1}}, {{3, 4}, {0, 1}}};
  EXPECT_EQ(Reduced({DType::kComplex64, ReduceOp::kProd}, inputs), (Row{{-5, 10}, {-1, 0}}));
  EXPECT_EQ(Reduced({DType::kComplex64, ReduceOp::kMean, 2}, inputs), (Row{{2, 3}, {0, 1}}));
}

TEST_P(OnEveryTarget, TheCallersRoundingModeChangesNothingAndIsKept) {
  std::fesetround(FE_UPWARD);
  const std::vector<float> sum = Reduced<float>({DType::kFloat32, ReduceOp::kSum}, {{1}, {1e-20F}});
  const volatile float tiny = 1e-20F;
  const volatile float rounded_up = 1 + tiny;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(sum[0], 1);
  EXPECT_GT(rounded_up, 1);
}

// Small whole numbers, whose sums are exact. The sizes end inside tiles, panels and blocks.
template <typename T>
void CheckProduct(const kernels::GemmShape& shape) {
  std::mt19937 random(1);
  std::vector<T> a(shape.rows * shape.depth);
  std::vector<T> b(shape.depth * shape.columns);
  for (std::vector<T>* matrix : {&a, &b}) {
    for (T& x : *matrix) x = static_cast<T>(random() % 15) - 7;
  }
  std::vector<T> expected(shape.rows * shape.columns);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    for (std::size_t k = 0; k < shape.depth; ++k)
      expected[i] +=
          a[i / shape.columns * shape.depth + k] * b[k * shape.columns + i % shape.columns];
  }
  std::vector<T> product(expected.size(), -1);
  kernels::Gemm(shape, a.data(), b.data(), product.data());
  EXPECT_EQ(product, expected);
}

TEST_P(OnEveryTarget, MatrixProducts) {
  for (const kernels::GemmShape shape :
       {kernels::GemmShape{1, 1, 1}, {12, 256, 64}, {13, 517, 291}}) {
    CheckProduct<float>(shape);
    CheckProduct<double>(shape);
  }
}

TEST_P(OnEveryTarget, EachCopyTouchesOnlyItsRange) {
  std::vector<std::uint8_t> from(9100);
  std::iota(from.begin(), from.end(), 1);
  for (const std::ptrdiff_t offset : {0, 1, 16, 63}) {
    for (const std::ptrdiff_t bytes : {0, 5, 64, 129, 300, 9000}) {
      std::vector<std::uint8_t> expected(from.size());
      std::copy_n(from.begin() + 3, bytes, expected.begin() + offset);
      for (const auto copy : {CachedCopy, FetchingCopy, StreamingCopy}) {
        std::vector<std::uint8_t> to(from.size());
        copy(Bytes(to) + offset, Bytes(from) + 3, bytes);
        EXPECT_EQ(to, expected);
      }
    }
  }
}

}  // namespace
}  // namespace plait
