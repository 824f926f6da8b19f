// The device suite. Its tests run on the test device, and on GPU 0 where there is one.
//
//   device_test [GoogleTest's flags]
//   device_test --bench

#include <gtest/gtest.h>

#include <iostream>

#include "device/bench.h"
#include "device/suite.h"

namespace plait {
namespace {

using Benchmark = OnAnyDevice;
PLAIT_ON_EVERY_DEVICE(Benchmark);

TEST_P(Benchmark, GetsTheRightResults) {
  EXPECT_OK(BenchDevice(*device, std::array<std::size_t, 1>{64 << 10}));
}

}  // namespace
}  // namespace plait

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (argc == 1) return RUN_ALL_TESTS();
  if (argc > 2 || std::string_view(argv[1]) != "--bench") {
    std::cerr << "usage: device_test [--bench | GoogleTest's flags]\n";
    return 2;
  }
  constexpr std::array<std::size_t, 5> kSizes = {1 << 20, 16 << 20, 64 << 20, 256 << 20, 1 << 30};
  const plait::Result<plait::Accelerator*> gpu = plait::OpenGpu(0);
  const plait::Status status = gpu.ok() ? plait::BenchDevice(**gpu, kSizes) : gpu.status();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
