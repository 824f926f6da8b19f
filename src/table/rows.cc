#include "table/rows.h"

#include <algorithm>
#include <bit>

#include "base/try.h"
#include "base/wording.h"
#include "tensor/huge_pages.h"

namespace plait::table {
namespace {

constexpr std::size_t kPageBytes = 64 << 10;
constexpr std::size_t kLargestSlab = 32 << 20;
constexpr std::size_t kMostIndexBytesOfRow = 12;
constexpr std::size_t kStampWord = 2;

bool TestBit(const std::vector<std::uint64_t>& bits, std::size_t at) {
  return at / 64 < bits.size() && (bits[at / 64] >> at % 64 & 1) != 0;
}
void SetBit(std::vector<std::uint64_t>& bits, std::size_t at) { bits[at / 64] |= 1ULL << at % 64; }
void ClearBit(std::vector<std::uint64_t>& bits, std::size_t at) {
  bits[at / 64] &= ~(1ULL << at % 64);
}

std::uint32_t StampOf(const float* record) {
  std::uint32_t stamp = 0;
  std::memcpy(&stamp, record + kStampWord, sizeof stamp);
  return stamp;
}
void SetStamp(float* record, std::uint32_t stamp) {
  std::memcpy(record + kStampWord, &stamp, sizeof stamp);
}

}  // namespace

Status Reservation::Grow(std::size_t bytes) {
  const std::size_t spare = std::min<std::size_t>(ledger_->limit() / 8, 1 << 30);
  if (ledger_->pinned() + bytes + spare > ledger_->limit()) {
    return {Code::kResourceExhausted,
            fmt::format("the worker's memory limit is {} bytes, of which {} are held and {} must "
                        "stay free for work",
                        ledger_->limit(), ledger_->pinned(), spare)};
  }
  PLAIT_RETURN_IF_ERROR(ledger_->Charge(bytes));
  ledger_->Pin(bytes);
  bytes_ += bytes;
  return {};
}

void Reservation::Shrink(std::size_t bytes) {
  ledger_->Unpin(bytes);
  ledger_->Refund(bytes);
  bytes_ -= bytes;
}

Rows::Rows(std::size_t floats, std::uint32_t lifetime, const std::shared_ptr<Ledger>& ledger)
    : ledger_(ledger),
      lifetime_(lifetime),
      header_(lifetime > 0 ? 3 : 2),
      stride_(header_ + floats),
      page_shift_(static_cast<int>(std::bit_width(kPageBytes / (2 * sizeof(float) * stride_)))),
      memory_(ledger),
      index_(kParts, Index(0, ById{this}, ById{this})) {}

void Rows::Prefetch(Number row) const {
  if (row == kNone) return;
  const float* record = Record(row);
  for (std::size_t word = 0; word < std::min<std::size_t>(stride_, 128); word += 16)
    __builtin_prefetch(record + word);
}

std::uint32_t Rows::AgeOf(Number row) const { return clock_ - StampOf(Record(row)); }

Rows::Number Rows::Find(std::int64_t id) const {
  const Index& part = PartOf(id);
  const auto found = part.find(Id{id});
  return found != part.end() && Alive(*found) ? *found : kNone;
}

void Rows::Count(std::uint32_t age, int change) {
  size_ += change;
  if (!ages()) return;
  if (age >= count_by_age_.size()) count_by_age_.resize(age + 1);
  count_by_age_[age] += change;
}

Status Rows::AddPages(std::size_t count) {
  const std::size_t rows = count << page_shift_;
  const std::size_t capacity = (pages_.size() << page_shift_) + rows;
  if (capacity >= kNone)
    return {Code::kResourceExhausted, fmt::format("a shard has at most {} rows", kNone)};
  const std::size_t bytes = rows * (sizeof(float) * stride_ + kMostIndexBytesOfRow);
  used_.resize((capacity + 63) / 64);
  changed_.resize(used_.size());
  PLAIT_RETURN_IF_ERROR(memory_.Grow(bytes));
  const Result<Value> slab =
      Value::Allocate(nullptr, DType::kFloat32, {static_cast<std::int64_t>(rows * stride_)});
  if (!slab.ok()) {
    memory_.Shrink(bytes);
    return slab.status();
  }
  float* const first = slabs_.emplace_back(*slab)->elements<float>().data();
  for (std::size_t page = 0; page < count; ++page)
    pages_.push_back(first + (page << page_shift_) * stride_);
  return {};
}

Result<Rows::Number> Rows::Add(std::int64_t id) {
  Index& part = PartOf(id);
  if (ages()) {
    if (const auto ended = part.find(Id{id}); ended != part.end()) Erase(*ended);
  }
  if (free_.empty() && end_ == pages_.size() << page_shift_) {
    // Huge pages spare a lookup a second miss. They come once they add at most half.
    const std::size_t page_bytes = sizeof(float) * stride_ << page_shift_;
    const std::size_t huge = (2 * kHugePage + page_bytes - 1) / page_bytes;
    const std::size_t wanted = std::clamp(pages_.size() / 16, pages_.size() < 2 * huge ? 1 : huge,
                                          std::max<std::size_t>(kLargestSlab / page_bytes, huge));
    if (wanted <= 1 || !AddPages(wanted).ok()) PLAIT_RETURN_IF_ERROR(AddPages(1));
  }
  const Number row = free_.empty() ? end_ : free_.back();
  std::memcpy(Record(row), &id, sizeof id);
  part.insert(row);
  free_.empty() ? void(++end_) : free_.pop_back();
  if (ages()) SetStamp(Record(row), clock_);
  SetBit(used_, row);
  Count(0, 1);
  return row;
}

void Rows::Erase(Number row) {
  Preserve(row);
  free_.push_back(row);
  if (Alive(row)) Count(ages() ? AgeOf(row) : 0, -1);
  PartOf(IdOf(row)).erase(row);
  ClearBit(used_, row);
}

void Rows::Reserve(std::size_t rows) {
  const std::size_t fitting = ledger_->limit() / (sizeof(float) * stride_);
  for (Index& part : index_) part.reserve(std::min(rows, fitting) / kParts);
}

float* Rows::Change(Number row, std::uint32_t age) {
  Preserve(row);
  SetBit(changed_, row);
  float* record = Record(row);
  if (ages()) {
    if (Alive(row)) Count(AgeOf(row), -1);
    Count(age, 1);
    SetStamp(record, clock_ - age);
  }
  return record + header_;
}

void Rows::Tick() {
  if (!ages()) return;
  ++clock_;
  count_by_age_.push_front(0);
  if (count_by_age_.size() <= lifetime_) return;
  size_ -= count_by_age_.back();
  count_by_age_.pop_back();
}

// It goes once round in a quarter of a lifetime, so few ended rows take memory.
void Rows::Sweep() {
  if (!ages()) return;
  const std::size_t visits = std::min<std::size_t>(4 * std::size_t{end_} / lifetime_ + 1, end_);
  for (std::size_t visit = 0; visit < visits; ++visit) {
    swept_ = swept_ + 1 < end_ ? swept_ + 1 : 0;
    if (TestBit(used_, swept_) && !Alive(swept_)) Erase(swept_);
  }
}

std::size_t Rows::Freeze(bool only_changed) {
  Bits pending = used_;
  std::size_t count = 0;
  for (std::size_t word = 0; word < pending.size(); ++word) {
    if (only_changed) pending[word] &= changed_[word];
    for (std::uint64_t left = ages() ? pending[word] : 0; left != 0; left &= left - 1) {
      const auto row = static_cast<Number>(64 * word + std::countr_zero(left));
      if (!Alive(row)) ClearBit(pending, row);
    }
    count += std::popcount(pending[word]);
  }
  Bits none(changed_.size());
  Snapshot& snapshot = snapshot_.emplace(ledger_);
  snapshot.clock = clock_;
  snapshot.pending = std::move(pending);
  snapshot.changed = std::exchange(changed_, std::move(none));
  return count;
}

// Without memory for the copy it is the snapshot that fails, and not the change.
void Rows::Preserve(Number row) {
  if (!snapshot_ || !TestBit(snapshot_->pending, row)) return;
  if (snapshot_->failure.ok()) snapshot_->failure = snapshot_->memory.Grow(sizeof(float) * stride_);
  if (snapshot_->failure.ok())
    snapshot_->replaced.insert(snapshot_->replaced.end(), Record(row), Record(row) + stride_);
  ClearBit(snapshot_->pending, row);
}

Result<std::size_t> Rows::Drain(std::span<float> records) {
  Snapshot& snapshot = *snapshot_;
  if (!snapshot.failure.ok())
    return snapshot.failure.WithContext("there is no room for the rows that changed meanwhile");
  const std::size_t most = records.size() / stride_;
  std::size_t count = std::min(most, snapshot.replaced.size() / stride_);
  const auto taken = snapshot.replaced.begin() + static_cast<std::ptrdiff_t>(count * stride_);
  std::copy(snapshot.replaced.begin(), taken, records.begin());
  snapshot.replaced.erase(snapshot.replaced.begin(), taken);
  snapshot.memory.Shrink(sizeof(float) * stride_ * count);
  while (count < most && snapshot.next_word < snapshot.pending.size()) {
    std::uint64_t& left = snapshot.pending[snapshot.next_word];
    if (left == 0) {
      ++snapshot.next_word;
      continue;
    }
    const auto row = static_cast<Number>(64 * snapshot.next_word + std::countr_zero(left));
    left &= left - 1;
    std::memcpy(&records[count++ * stride_], Record(row), sizeof(float) * stride_);
  }
  for (std::size_t i = 0; ages() && i < count; ++i)
    SetStamp(&records[i * stride_], snapshot.clock - StampOf(&records[i * stride_]));
  return count;
}

void Rows::Thaw(bool kept) {
  if (!snapshot_) return;
  for (std::size_t word = 0; !kept && word < snapshot_->changed.size(); ++word)
    changed_[word] |= snapshot_->changed[word];
  snapshot_.reset();
}

}  // namespace plait::table
