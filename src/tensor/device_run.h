// The work on an accelerator of one call, or of one piece of a worker's value, in tracks: queues of
// batches that are counted as they end.
//
// Nothing is ordered on the device between tracks. Whoever needs one batch after another begins the
// second only when the first has ended, so no stream ever waits, and calls cannot hold each other
// up.
#pragma once

#include <deque>
#include <functional>

#include "plait/accelerator.h"

namespace plait {

class DeviceRun {
 public:
  // For what comes before a call's pieces, and after them.
  static constexpr std::size_t kWholeCall = 0;

  // `bell` is rung from any thread, whenever something has ended.
  DeviceRun(Accelerator& accelerator, std::function<void()> bell)
      : accelerator_(accelerator), bell_(std::move(bell)) {}

  // Notes how far the caller has filled the streams of these tensors.
  void Follow(std::span<const Tensor> tensors);
  // Whether the caller's streams have come that far.
  bool CallerReady();

  // These add to the next batch. One that cannot get memory sets error(), and gives null.
  template <typename Kind>
  void Add(Kind command) {
    next_.batch.commands.emplace_back(std::move(command));
  }
  // Takes a copy of the host's bytes at once. Without `to`, they go to memory of the batch's own.
  const std::byte* Upload(const std::byte* from, std::size_t bytes, std::byte* to = nullptr);
  // The batch's payload is a download, or the host's copy of its last upload.
  void Download(const std::byte* from, std::size_t bytes);
  void PassOnUpload() { next_.payload = last_upload_; }
  void Keep(std::shared_ptr<void> memory) { next_.batch.kept.push_back(std::move(memory)); }
  // Memory that lasts as long as the batch, and as long as this run.
  std::byte* Temporary(std::size_t bytes);
  std::byte* Allocate(std::size_t bytes);
  void Submit(std::size_t track);

  std::size_t Submitted(std::size_t track);
  // How many of the track's batches have ended well.
  std::size_t Ended(std::size_t track);
  // In pinned memory, for a batch that has ended and has not been retired.
  std::byte* Payload(std::size_t track, std::size_t number);
  void Retire(std::size_t track, std::size_t count);

  // Whether the device has nothing of this run's left to do.
  bool Idle() const;
  const Status& error() const { return error_; }

 private:
  struct Flight {
    Future<> done;
    std::shared_ptr<void> payload;
  };
  struct Track {
    std::deque<Flight> flights;  // Those from `retired` on.
    std::size_t retired = 0;
    std::size_t ended = 0;
  };
  struct Next {
    Batch batch;
    std::shared_ptr<void> payload;
    Accelerator::Stream stream = Accelerator::Stream::kCompute;
  };

  Track& TrackAt(std::size_t track);
  std::shared_ptr<void> Take(Result<std::shared_ptr<void>> memory);
  void Listen(const Future<>& future) const;

  Accelerator& accelerator_;
  const std::function<void()> bell_;
  std::vector<void*> streams_;
  std::vector<Future<>> caller_;
  std::deque<Track> tracks_;
  Next next_;
  std::shared_ptr<void> last_upload_;
  std::vector<std::shared_ptr<void>> memory_;
  Status error_;
};

}  // namespace plait
