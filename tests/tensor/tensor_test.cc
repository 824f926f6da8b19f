#include "plait/tensor.h"

#include <rapidcheck.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <numeric>
#include <random>
#include <set>

#include "status_matchers.h"
#include "tensor/mapped_heap.h"
#include "tensor/strided.h"

namespace plait {
namespace {

TEST(Tensor, ImpossibleArgumentsBecomeItsStatus) {
  float x = 0;
  const auto status = [&](const Dims& shape, const Dims& strides = {}) {
    return Tensor(&x, DType::kFloat32, shape, strides).status();
  };
  EXPECT_TRUE(FailedWith(status({2, -1}), Code::kInvalidArgument, {"(2, -1)", "negative"}));
  EXPECT_TRUE(FailedWith(status({1LL << 40, 1LL << 40}), Code::kInvalidArgument, {"limit"}));
  EXPECT_TRUE(FailedWith(status({2}, {4, 4}), Code::kInvalidArgument, {"strides"}));
  EXPECT_TRUE(FailedWith(Tensor(nullptr, DType::kInt8, {1}).status(), Code::kInvalidArgument));
  EXPECT_OK(status({1LL << 40, 1LL << 40, 0}));
  EXPECT_EQ(Tensor(&x, DType::kFloat32, {1, 1, 1, 1, 1, 1, 1, 1}).count(), 1U);
}

TEST(Tensor, ViewsRanges) {
  const std::vector<std::int16_t> constant(3);
  EXPECT_TRUE(Tensor::Of(constant).read_only());
  EXPECT_EQ(Tensor::Of(constant).dtype(), DType::kInt16);
  std::vector<std::array<int, 3>> records(2);
  EXPECT_EQ(Tensor::Of(records).bytes(), 24U);
}

TEST(Strided, AgreesWithIndexingForAnyStrides) {
  EXPECT_TRUE(rc::check([] {
    Dims shape;
    Dims strides;
    std::vector<std::int64_t> offsets = {500};
    for (int axes = *rc::gen::inRange(1, 4); axes > 0; --axes) {
      const auto size = *rc::gen::resize(100, rc::gen::inRange<std::int64_t>(1, 5));
      const auto stride = *rc::gen::resize(100, rc::gen::inRange<std::int64_t>(-12, 13));
      shape.push_back(size);
      strides.push_back(2 * stride);
      std::vector<std::int64_t> deeper;
      for (const std::int64_t offset : offsets) {
        for (std::int64_t i = 0; i < size; ++i) deeper.push_back(offset + i * stride);
      }
      offsets = deeper;
    }
    std::vector<std::int16_t> memory(1000);
    std::iota(memory.begin(), memory.end(), 0);
    const Tensor tensor(&memory[500], DType::kInt16, shape, strides);
    RC_ASSERT(OverlapsItself(tensor) ==
              (std::set(offsets.begin(), offsets.end()).size() < offsets.size()));

    std::vector<std::int16_t> packed(offsets.size());
    Pack(tensor, Tensor::Of(packed).data());
    RC_ASSERT(std::ranges::equal(packed, offsets));
    const auto* bytes = Tensor::Of(packed).data();
    const auto first = *rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, tensor.bytes()));
    const auto end = *rc::gen::resize(100, rc::gen::inRange(first, tensor.bytes() + 1));
    std::vector<std::byte> range(end - first);
    Pack(tensor, first, range.size(), range.data());
    RC_ASSERT(std::equal(range.begin(), range.end(), bytes + first));
    const auto [lowest, highest] = std::ranges::minmax(offsets);
    RC_ASSERT(std::ranges::equal(
        Extent(tensor), std::as_bytes(std::span(memory).subspan(lowest, highest + 1 - lowest))));

    std::vector<std::int16_t> expected = memory;
    for (std::int16_t& value : packed) value = expected[value] = static_cast<std::int16_t>(-value);
    Unpack(Tensor::Of(packed).data(), tensor);
    RC_ASSERT(memory == expected);
  }));
}

TEST(Strided, FindsExactlyTheViewsThatShareAnElement) {
  std::mt19937 random(1);
  std::vector<std::int16_t> memory(400);
  std::array<int, 2> verdicts = {};
  for (int round = 0; round < 5000; ++round) {
    const auto draw = [&](int below) { return static_cast<std::int64_t>(random() % below); };
    const std::int64_t row = 8 + draw(8);
    std::vector<Tensor> views;
    std::vector<std::set<std::int64_t>> elements;
    while (views.size() < 3) {
      const Dims shape = {draw(4), 1 + draw(3)};
      const Dims steps = {draw(4) > 0 ? row : draw(20) - 10, draw(5) - 2};
      const std::int64_t start = 200 + draw(30);
      const Tensor view(&memory[start], DType::kInt16, shape, {2 * steps[0], 2 * steps[1]});
      if (view.count() > 0 && OverlapsItself(view)) continue;
      views.push_back(view);
      elements.emplace_back();
      for (std::int64_t i = 0; i < shape[0] * shape[1]; ++i)
        elements.back().insert(start + i / shape[1] * steps[0] + i % shape[1] * steps[1]);
    }
    const auto share = [&](std::size_t a, std::size_t b) {
      return std::ranges::any_of(elements[a], [&](auto at) { return elements[b].contains(at); });
    };
    const auto found = FindOverlap(views);
    ASSERT_EQ(found.has_value(), share(0, 1) || share(0, 2) || share(1, 2));
    ASSERT_TRUE(!found || (found->first < found->second && share(found->first, found->second)));
    ++verdicts[found ? 1 : 0];
  }
  EXPECT_GT(std::ranges::min(verdicts), 1000);
}

struct stat HeapFile() {
  struct stat file = {};
  fstat(*MappedHeap::Get().fd(), &file);
  return file;
}

TEST(MappedHeap, APeerReadsABlockFromItsOffset) {
  const Tensor first = *Tensor::Empty(DType::kUInt8, {70 << 20});  // So that the next is far in.
  const Tensor block = *Tensor::Empty(DType::kInt32, {5000});
  block.elements<int>()[4999] = 42;
  const std::optional<std::uint64_t> offset = MappedHeap::Get().Find(block.data() + 19996, 4);
  SharedFileView view = *SharedFileView::Open(Fd::Adopt(dup(*MappedHeap::Get().fd())));
  EXPECT_EQ(*reinterpret_cast<const int*>(view.At(offset.value_or(0), 4)), 42);
  EXPECT_EQ(view.At(HeapFile().st_size - 2, 4), nullptr);
  EXPECT_EQ(view.At(~std::uint64_t{0}, 4), nullptr);
  EXPECT_FALSE(MappedHeap::Get().Find(&offset, 4));
  EXPECT_FALSE(MappedHeap::Get().Find(block.data(), 1 << 20));
}

TEST(MappedHeap, FreedBlocksGiveBackTheirPagesAndTheirRange) {
  const auto churn = [] {
    std::vector<Tensor> blocks;
    for (int i = 1; i <= 2000; ++i) {
      blocks.push_back(*Tensor::Empty(DType::kUInt8, {std::int64_t{i} * 7}));
      std::memset(blocks.back().data(), 1, blocks.back().bytes());
    }
    EXPECT_GT(HeapFile().st_blocks, 0);
  };
  churn();
  const off_t size = HeapFile().st_size;
  churn();
  EXPECT_EQ(HeapFile().st_size, size);
  EXPECT_EQ(HeapFile().st_blocks, 0);
}

TEST(MappedHeap, RefusesMoreThanTheHostHas) {
  EXPECT_TRUE(
      FailedWith(Tensor::Empty(DType::kUInt8, {1LL << 45}).status(), Code::kResourceExhausted));
}

}  // namespace
}  // namespace plait
