#include "remote/worker/pacer.h"

namespace plait::eager {

bool Pacer::MayRun(std::uint64_t ticket) const { return ticket == oldest_ || !crowded_(); }

void Pacer::Launch(std::shared_ptr<kernels::Job> job, std::function<void(const Status&)> done,
                   kernels::Task freed) {
  Lane& lane = lanes_[job->device.index];
  const std::uint64_t ticket = job->ticket;
  Waiting next = {std::move(job), std::move(done), std::move(freed)};
  if (lane.running.empty() && lane.waiting.empty() && MayRun(ticket))
    return Start(lane, std::move(next));
  const bool room = HasRoom(lane, *next.job);
  const std::uint64_t place = lane.places[ticket] = kernels::PlaceInLine(compute_, *next.job);
  lane.waiting.emplace(place, std::move(next));
  if (room) wake_();
}

void Pacer::Advance() {
  for (auto& [device, lane] : lanes_) {
    if (lane.waiting.empty()) continue;
    const std::uint64_t first = lane.waiting.begin()->second.job->ticket;
    const std::uint64_t chosen = MayRun(first) ? first : oldest_;
    const auto place = lane.places.find(chosen);
    if (place == lane.places.end() || !HasRoom(lane, *lane.waiting.at(place->second).job)) continue;
    if (auto next = Take(lane, chosen)) Start(lane, *std::move(next));
  }
}

void Pacer::Dismiss(std::uint64_t ticket) {
  for (auto& [device, lane] : lanes_) {
    if (auto next = Take(lane, ticket)) {
      kernels::Launch(compute_, next->job, std::move(next->done), std::move(next->freed));
    }
  }
}

// A later call's job may be standing in the device's line, behind single ops. It must not keep out
// a job that belongs before it, such as the backward pass for which another stage is waiting.
bool Pacer::HasRoom(const Lane& lane, const kernels::Job& job) {
  if (lane.running.size() != 1) return lane.running.empty();
  return job.op->on_storages && job.ticket < *lane.running.begin();
}

std::optional<Pacer::Waiting> Pacer::Take(Lane& lane, std::uint64_t ticket) {
  const auto place = lane.places.extract(ticket);
  if (!place) return std::nullopt;
  return std::move(lane.waiting.extract(place.mapped()).mapped());
}

void Pacer::Start(Lane& lane, Waiting next) {
  const std::uint64_t ticket = next.job->ticket;
  lane.running.insert(ticket);
  kernels::Launch(compute_, next.job, std::move(next.done),
                  [this, &lane, ticket, freed = std::move(next.freed)] {
                    lane.running.erase(ticket);
                    // Its call's next job then comes first, and can take its place in line.
                    freed();
                    wake_();
                  });
}

}  // namespace plait::eager
