// Threads that help one other with its large copies and reductions, on cores that are to spare.
//
// Each helper has its own slice of every job, so from job to job the same lines stay in the same
// core's cache. The leader takes any slice that its helper has not begun, and so never waits for
// one to wake. Helpers spin for a moment after a job, and then sleep.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "base/mutex.h"

namespace plait {

// One thread at a time leads it. Its threads start with the first job that it shares.
class Team {
 public:
  static constexpr int kMostThreads = 8;
  static constexpr std::size_t kSmallestSlice = 64 << 10;

  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() { Disband(); }

  // How many work on the next jobs, the leader included.
  void set_threads(int threads) { threads_ = threads; }
  // Calls `work(at, bytes)`, which must not throw, for slices that together make up `bytes`. They
  // begin at multiples of 4 KiB.
  template <typename Work>
  void Share(std::size_t bytes, const Work& work) {
    if (threads_ == 1 || bytes < 2 * kSmallestSlice) return work(std::size_t{0}, bytes);
    ShareOut(bytes, std::cref(work));
  }
  // Ends the threads.
  void Disband();

 private:
  using Job = std::function<void(std::size_t, std::size_t)>;
  struct alignas(128) Slice {
    std::atomic<bool> open{false};  // Publishes the job to whoever closes it.
  };

  void ShareOut(std::size_t bytes, const Job& job);
  bool Take(int slice);
  void Help(int slice);

  int threads_ = 1;
  std::vector<std::thread> helpers_;
  bool started_ = false;

  const Job* job_ = nullptr;
  std::size_t bytes_ = 0;
  std::size_t slice_bytes_ = 0;
  std::array<Slice, kMostThreads> slices_;
  std::atomic<int> unfinished_{0};  // Publishes what the slices have written.

  std::atomic<int> sleepers_{0};
  Mutex mutex_;
  Condition woken_;
  std::uint64_t wakings_ PLAIT_GUARDED_BY(mutex_) = 0;
  bool disbanded_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait
