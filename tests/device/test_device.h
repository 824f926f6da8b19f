// An accelerator that is as awkward as its interface allows.
//
// Its memory faults when the host touches it. Work runs late, on a thread that picks among the
// streams at random, and can be held up or made to fail. A test fails if a command uses memory that
// has been freed, or host memory that is not pinned.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

#include "plait/accelerator.h"

namespace plait {

class TestDevice final : public Accelerator {
 public:
  // Runs a command whose pointers the host can use.
  using Engine = void (*)(const Command&);
  static void ComputeOnHost(const Command& command);

  // A stream. This is what a command::Launch is given, and what After takes.
  struct Queue {
    struct Work {
      std::function<bool()> may_begin;
      std::function<void()> run;
    };
    std::deque<Work> works;
    bool held = false;
    Status failure;  // Of the batch that is running.
  };

  explicit TestDevice(Engine engine = ComputeOnHost);
  ~TestDevice() override;

  std::string name() const override { return "the test device"; }
  int cuda_index() const override { return -1; }
  Result<std::shared_ptr<void>> Allocate(std::size_t bytes) override;
  Result<std::shared_ptr<void>> AllocatePinned(std::size_t bytes) override;
  Future<> Run(Stream stream, Batch batch) override;
  Future<> After(void* stream) override;

  Queue* NewQueue();
  Queue* queue(Stream stream) { return own_.at(static_cast<int>(stream)); }
  // Null is the default stream. `may_begin` is called under the device's lock.
  void Enqueue(Queue* queue, std::function<void()> run, std::function<bool()> may_begin = nullptr);
  void Enqueue(Queue* queue, const Command& command);
  // For work that is running: where the host can reach that memory.
  std::byte* Reach(const std::byte* data, std::size_t bytes);
  // Memory that may not be used until `queue` has come this far.
  Result<std::shared_ptr<void>> AllocateOn(Queue* queue, std::size_t bytes);

  void Hold(Queue* queue, bool held);
  void HoldOwn(bool held);
  // Waits until that stream has work.
  void AwaitWork(Queue* queue);
  // The copy or kernel after so many others fails, and with it the rest of its batch.
  void FailAfter(std::optional<int> commands);
  bool has_failed();
  void set_capacity(std::size_t bytes);
  // Of both kinds of memory.
  std::size_t live_allocations();
  std::size_t most_pinned_bytes();

 private:
  struct Region {
    std::size_t bytes;
    std::byte* reachable;
    std::uint64_t serial;
    bool pinned;
    bool usable = true;
  };
  using Regions = std::map<const std::byte*, Region>;

  Result<std::shared_ptr<void>> Map(std::size_t bytes, bool pinned);
  const Regions::value_type* Find(const std::byte* data, std::size_t bytes) const;
  void Serve();

  const Engine engine_;
  std::array<Queue*, kStreams> own_ = {};
  std::mutex batching_;  // Keeps a batch together.
  std::mutex mutex_;     // Guards all below, and the queues but for their failures.
  std::condition_variable changed_;
  std::list<Queue> queues_ = std::list<Queue>(1);
  Regions regions_;
  std::uint64_t last_serial_ = 0;
  std::size_t capacity_ = std::size_t{4} << 30;
  std::size_t device_bytes_ = 0;
  std::size_t pinned_bytes_ = 0;
  std::size_t most_pinned_bytes_ = 0;
  std::optional<int> fails_after_;
  std::mt19937 random_{1};
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace plait
