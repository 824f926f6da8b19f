#include "remote/worker/pacer.h"

#include "remote/worker/worker.h"

namespace plait::eager {

bool Pacer::MayRun(std::uint64_t ticket) const { return ticket == oldest_ || !worker_.Crowded(); }

void Pacer::Launch(std::shared_ptr<kernels::Job> job, std::function<void(const Status&)> done,
                   kernels::Task freed) {
  Lane& lane = lanes_[job->device.index];
  const std::uint64_t ticket = job->ticket;
  Waiting next = {std::move(job), std::move(done), std::move(freed)};
  if (!lane.busy && lane.waiting.empty() && MayRun(ticket)) return Start(lane, std::move(next));
  const std::uint64_t place = lane.places[ticket] =
      kernels::PlaceInLine(worker_.compute(), *next.job);
  lane.waiting.emplace(place, std::move(next));
  if (!lane.busy) wake_();
}

void Pacer::Advance() {
  for (auto& [device, lane] : lanes_) {
    if (lane.busy || lane.waiting.empty()) continue;
    const std::uint64_t first = lane.waiting.begin()->second.job->ticket;
    if (auto next = Take(lane, MayRun(first) ? first : oldest_)) Start(lane, *std::move(next));
  }
}

void Pacer::Dismiss(std::uint64_t ticket) {
  for (auto& [device, lane] : lanes_) {
    if (auto next = Take(lane, ticket)) {
      kernels::Launch(worker_.compute(), next->job, std::move(next->done), std::move(next->freed));
    }
  }
}

std::optional<Pacer::Waiting> Pacer::Take(Lane& lane, std::uint64_t ticket) {
  const auto place = lane.places.extract(ticket);
  if (!place) return std::nullopt;
  return std::move(lane.waiting.extract(place.mapped()).mapped());
}

void Pacer::Start(Lane& lane, Waiting next) {
  lane.busy = true;
  kernels::Launch(worker_.compute(), next.job, std::move(next.done),
                  [this, &lane, freed = std::move(next.freed)] {
                    lane.busy = false;
                    // Its call's next job then comes first, and can take its place in line.
                    freed();
                    wake_();
                  });
}

}  // namespace plait::eager
