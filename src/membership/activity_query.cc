#include "membership/activity_query.h"

#include "base/wire.h"

namespace plait {

ActivityQuery::ActivityQuery(Scheduler& scheduler, Overlay& overlay, int rank, int size,
                             std::function<Activity()> own)
    : scheduler_(scheduler), overlay_(overlay), rank_(rank), size_(size), own_(std::move(own)) {}

void ActivityQuery::Take(Duration max_age, Done done) {
  if (wave_ == 0 || scheduler_.Now() - wave_began_ >= max_age) Join(wave_ + 1);
  const auto asker = askers_.emplace(askers_.end(), scheduler_);
  asker->wave = wave_;
  asker->done = std::move(done);
  Wait(asker);
  Review();
}

void ActivityQuery::Join(std::uint64_t wave) {
  wave_ = wave;
  wave_began_ = scheduler_.Now();
  answers_.resize(size_);
  answers_[rank_] = {wave, own_().Encode()};
  overlay_.Announce(Notice::Topic::kActivity,
                    WireWriter().Put(wave).PutString(answers_[rank_].activity).bytes());
}

void ActivityQuery::OnNotice(const Notice& notice) {
  WireReader reader(notice.body);
  const auto wave = reader.Get<std::uint64_t>();
  const std::string_view activity = reader.GetString();
  if (!reader.Finished() || wave == 0) return;
  if (wave > wave_) Join(wave);
  Answer& answer = answers_[notice.origin];
  for (auto asker = askers_.begin(); asker != askers_.end(); ++asker) {
    if (answer.wave < asker->wave && wave >= asker->wave) Wait(asker);
  }
  answer = {wave, std::string(activity)};
  Review();
}

void ActivityQuery::Wait(Askers::iterator asker) {
  asker->patience.Start(std::chrono::milliseconds(500), [this, asker] { Conclude(asker); });
}

void ActivityQuery::Review() {
  for (auto next = askers_.begin(); next != askers_.end();) {
    const auto asker = next++;
    int& rank = asker->answered;
    while (rank < size_ && (answers_[rank].wave >= asker->wave || overlay_.DepartureOf(rank)))
      ++rank;
    if (rank == size_) Conclude(asker);
  }
}

void ActivityQuery::Conclude(Askers::iterator asker) {
  std::vector<Activity> activities(size_);
  for (int rank = 0; rank < size_; ++rank) {
    if (overlay_.DepartureOf(rank) != nullptr) {
      activities[rank].state = Activity::State::kDeparted;
    } else if (answers_[rank].wave >= asker->wave) {
      activities[rank] = Activity::Decode(answers_[rank].activity);
    }
  }
  const Done done = std::move(asker->done);
  askers_.erase(asker);
  done(std::move(activities));
}

}  // namespace plait
