#include "tensor/device_run.h"

#include <algorithm>
#include <cstring>

namespace plait {

void DeviceRun::Follow(std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.accelerator() != &accelerator_ || !tensor.stream()) continue;
    if (std::ranges::count(streams_, *tensor.stream()) > 0) continue;
    Listen(caller_.emplace_back(accelerator_.After(streams_.emplace_back(*tensor.stream()))));
  }
}

void DeviceRun::Listen(const Future<>& future) const {
  future.OnReady([bell = bell_](const Status& /*outcome*/) { bell(); });
}

bool DeviceRun::CallerReady() {
  for (; error_.ok() && !caller_.empty() && caller_.back().ready(); caller_.pop_back()) {
    error_ = caller_.back().Wait();
  }
  return error_.ok() && caller_.empty();
}

std::shared_ptr<void> DeviceRun::Take(Result<std::shared_ptr<void>> memory) {
  if (error_.ok()) error_ = memory.status();
  return memory.ok() ? *std::move(memory) : nullptr;
}

std::byte* DeviceRun::Allocate(std::size_t bytes) {
  return static_cast<std::byte*>(memory_.emplace_back(Take(accelerator_.Allocate(bytes))).get());
}

std::byte* DeviceRun::Temporary(std::size_t bytes) {
  return static_cast<std::byte*>(
      next_.batch.kept.emplace_back(Take(accelerator_.Allocate(bytes))).get());
}

const std::byte* DeviceRun::Upload(const std::byte* from, std::size_t bytes, std::byte* to) {
  last_upload_ = next_.batch.kept.emplace_back(Take(accelerator_.AllocatePinned(bytes)));
  if (to == nullptr) to = Temporary(bytes);
  if (!error_.ok()) return nullptr;
  std::memcpy(last_upload_.get(), from, bytes);
  Add(command::Copy{to, static_cast<const std::byte*>(last_upload_.get()), bytes});
  next_.stream = Accelerator::Stream::kUpload;
  return to;
}

void DeviceRun::Download(const std::byte* from, std::size_t bytes) {
  if (next_.batch.commands.empty()) next_.stream = Accelerator::Stream::kDownload;
  next_.payload = next_.batch.kept.emplace_back(Take(accelerator_.AllocatePinned(bytes)));
  Add(command::Copy{static_cast<std::byte*>(next_.payload.get()), from, bytes});
}

DeviceRun::Track& DeviceRun::TrackAt(std::size_t track) {
  if (track >= tracks_.size()) tracks_.resize(track + 1);
  return tracks_[track];
}

void DeviceRun::Submit(std::size_t track) {
  Next next = std::exchange(next_, {});
  last_upload_.reset();
  if (!error_.ok()) return;
  const bool empty = next.batch.commands.empty();
  const Future<> done =
      empty ? Future<>::Ready({}) : accelerator_.Run(next.stream, std::move(next.batch));
  TrackAt(track).flights.push_back({done, std::move(next.payload)});
  if (!empty) Listen(done);
}

std::size_t DeviceRun::Submitted(std::size_t track) {
  const Track& own = TrackAt(track);
  return own.retired + own.flights.size();
}

std::size_t DeviceRun::Ended(std::size_t track) {
  Track& own = TrackAt(track);
  while (error_.ok() && own.ended < Submitted(track)) {
    const Future<>& done = own.flights[own.ended - own.retired].done;
    if (!done.ready()) break;
    error_ = done.Wait();
    if (!error_.ok()) break;
    ++own.ended;
  }
  return own.ended;
}

std::byte* DeviceRun::Payload(std::size_t track, std::size_t number) {
  const Track& own = TrackAt(track);
  return static_cast<std::byte*>(own.flights[number - own.retired].payload.get());
}

void DeviceRun::Retire(std::size_t track, std::size_t count) {
  for (Track& own = TrackAt(track); own.retired < count; ++own.retired) own.flights.pop_front();
}

bool DeviceRun::Idle() const {
  return std::ranges::all_of(tracks_, [](const Track& track) {
    return std::ranges::all_of(track.flights, [](const Flight& it) { return it.done.ready(); });
  });
}

}  // namespace plait
