// Runs the tests of one area, and fails any that leaves a thread or a descriptor behind.

#include <gtest/gtest.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tensor/mapped_heap.h"

namespace {

std::ptrdiff_t Descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

int LibraryThreads() {
  int count = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name.starts_with("plait-")) ++count;
  }
  return count;
}

class LeakCheck : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { descriptors_ = Descriptors(); }

  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    // The system lists a thread for a moment after it has been joined, and sends no event.
    const auto give_up = std::chrono::steady_clock::now() + std::chrono::seconds(10);
    while (LibraryThreads() > 0 && std::chrono::steady_clock::now() < give_up) {
      std::this_thread::yield();
    }
    EXPECT_EQ(LibraryThreads(), 0);
    EXPECT_EQ(Descriptors(), descriptors_);
  }

  std::ptrdiff_t descriptors_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // The one descriptor that a process keeps.
  if (!plait::MappedHeap::Get().fd().ok()) return 1;
  testing::UnitTest::GetInstance()->listeners().Append(new LeakCheck);
  return RUN_ALL_TESTS();
}
