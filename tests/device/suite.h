// What the device suite's tests share.
#pragma once

#include <random>

#include "device/test_device.h"
#include "plait/plait.h"
#include "status_matchers.h"

namespace plait {

// Gives each test a new test device, which must end with no memory in use.
class OnTestDevice : public testing::Test {
 protected:
  void TearDown() override {
    // A copy that nobody waits for any more still keeps its memory.
    const auto give_up = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (test_device.live_allocations() > 0 && std::chrono::steady_clock::now() < give_up) {
      std::this_thread::yield();
    }
    EXPECT_EQ(test_device.live_allocations(), 0);
  }

  TestDevice test_device;
};

// Runs each test on that, and on GPU 0 if there is one.
class OnAnyDevice : public OnTestDevice, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "test") return;
    const Result<Accelerator*> gpu = OpenGpu(0);
    if (!gpu.ok()) GTEST_SKIP() << gpu.status().message();
    device = *gpu;
  }

  Accelerator* device = &test_device;
};

#define PLAIT_ON_EVERY_DEVICE(suite)                                 \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("test", "cuda"), \
                           [](const auto& test) { return test.param; })

using Bytes = std::vector<std::byte>;

inline Bytes RandomBytes(std::size_t count, unsigned seed) {
  Bytes bytes(count);
  std::mt19937 random(seed);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

// A copy of the tensor on the device, or in host memory if that is null.
inline Tensor CopyTo(Accelerator* device, const Tensor& tensor) {
  Result<Tensor> copy = device != nullptr ? device->Empty(tensor.dtype(), tensor.shape())
                                          : Tensor::Empty(tensor.dtype(), tensor.shape());
  EXPECT_OK(copy.status());
  EXPECT_OK(CopyAsync(tensor, *copy).Wait());
  return *copy;
}

inline Tensor RandomTensor(Accelerator* device, DType dtype, std::size_t count, unsigned seed) {
  Bytes bytes = RandomBytes(count * SizeOf(dtype), seed);
  return CopyTo(device, Tensor(bytes.data(), dtype, {static_cast<std::int64_t>(count)}));
}

template <typename T = std::byte>
std::vector<T> Read(const Tensor& tensor) {
  std::vector<T> elements(tensor.bytes() / sizeof(T));
  EXPECT_OK(CopyAsync(tensor, Tensor::Of(elements)).Wait());
  return elements;
}

// Another view of the same memory.
inline Tensor ViewOf(const Tensor& whole, std::size_t offset, DType dtype, Dims shape,
                     Dims strides = {}) {
  Tensor view(whole.data() + offset, dtype, std::move(shape), std::move(strides),
              std::make_shared<Tensor>(whole));
  view.set_accelerator(whole.accelerator());
  return view;
}

}  // namespace plait
