#include "table/shard.h"

#include "base/try.h"

namespace plait::table {
namespace {

constexpr std::size_t kPrefetchAhead = 12;

std::vector<Rows::Number> FindAll(const Rows& rows, Ids ids) {
  std::vector<Rows::Number> numbers(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i + 2 * kPrefetchAhead < ids.size()) rows.PrefetchIndex(ids[i + 2 * kPrefetchAhead]);
    if (i + kPrefetchAhead < ids.size()) rows.PrefetchMatches(ids[i + kPrefetchAhead]);
    numbers[i] = rows.Find(ids[i]);
  }
  return numbers;
}

}  // namespace

Shard::Shard(Json own_spec, const Config& own_config, std::size_t own_index,
             const std::shared_ptr<Ledger>& ledger)
    : spec(std::move(own_spec)),
      index(own_index),
      shards(spec.at("devices").size()),
      config(own_config),
      rows(FloatsOfRow(config), config.forget_after, ledger),
      sightings(1, config.forget_after, ledger) {}

Result<Rows::Number> Shard::AddRow(std::int64_t id) {
  if (const Rows::Number repeated = rows.Find(id); repeated != Rows::kNone) return repeated;
  PLAIT_TRY(const Rows::Number row, rows.Add(id));
  InitRow(config, id, rows.Change(row));
  return row;
}

// Gives the id's new row, or kNone if it has not earned one.
Result<Rows::Number> Shard::See(std::int64_t id, std::int64_t count) {
  Rows::Number tally = sightings.size() > 0 ? sightings.Find(id) : Rows::kNone;
  std::uint32_t seen = 0;
  if (tally != Rows::kNone) std::memcpy(&seen, sightings.Read(tally), sizeof seen);
  seen += std::clamp<std::int64_t>(count, 1, config.admit_after);
  if (seen >= config.admit_after) {
    PLAIT_TRY(const Rows::Number row, AddRow(id));
    if (tally != Rows::kNone) sightings.Erase(tally);
    return row;
  }
  if (tally == Rows::kNone) {
    PLAIT_TRY(tally, sightings.Add(id));
  }
  std::memcpy(sightings.Change(tally), &seen, sizeof seen);
  return Rows::kNone;
}

Status Shard::Lookup(Ids ids, Ids counts, bool read_only, float* values) {
  std::vector<Rows::Number> numbers = FindAll(rows, ids);
  for (std::size_t i = 0; i < ids.size(); ++i, values += config.width) {
    if (i + kPrefetchAhead < ids.size()) rows.Prefetch(numbers[i + kPrefetchAhead]);
    Rows::Number row = numbers[i];
    if (row == Rows::kNone && !read_only) {
      PLAIT_TRY(row, See(ids[i], counts.empty() ? 1 : counts[i]));
    }
    if (row == Rows::kNone) {
      InitValues(config, ids[i], values);
    } else {
      const bool renews = rows.ages() && !read_only;
      std::copy_n(renews ? rows.Change(row) : rows.Read(row), config.width, values);
    }
  }
  return {};
}

Result<std::vector<Rows::Number>> Shard::Resolve(Ids ids) {
  std::vector<Rows::Number> numbers = FindAll(rows, ids);
  for (std::size_t i = 0; config.admit_after == 1 && i < ids.size(); ++i) {
    if (numbers[i] != Rows::kNone) continue;
    PLAIT_TRY(numbers[i], AddRow(ids[i]));
  }
  return numbers;
}

void Shard::Update(std::span<const Rows::Number> numbers, const float* gradients) {
  const OptimizerStep optimizer(config, ++step);
  rows.Tick();
  sightings.Tick();
  for (std::size_t i = 0; i < numbers.size(); ++i, gradients += config.width) {
    if (i + kPrefetchAhead < numbers.size()) rows.Prefetch(numbers[i + kPrefetchAhead]);
    if (numbers[i] != Rows::kNone) optimizer.Apply(rows.Change(numbers[i]), gradients);
  }
  rows.Sweep();
  sightings.Sweep();
}

}  // namespace plait::table
