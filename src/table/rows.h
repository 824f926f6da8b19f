// Rows of floats by id, which age, and of which a snapshot can be read while they change.
//
// Rows lie in pages that never move. The index holds only their numbers, and is in many parts that
// grow one at a time. So a row costs 14 to 20 bytes beyond its floats, also while the table grows.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <cstring>
#include <deque>
#include <vector>

#include "table/sharding.h"
#include "tensor/value.h"

namespace plait::table {

// Bytes of a ledger, held for a long time.
class Reservation {
 public:
  explicit Reservation(std::shared_ptr<Ledger> ledger) : ledger_(std::move(ledger)) {}
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() { Shrink(bytes_); }

  // It leaves a part of the limit free, without which no row could be read or updated.
  Status Grow(std::size_t bytes);
  void Shrink(std::size_t bytes);
  std::size_t bytes() const { return bytes_; }

 private:
  const std::shared_ptr<Ledger> ledger_;
  std::size_t bytes_ = 0;
};

// For one thread at a time.
class Rows {
 public:
  using Number = std::uint32_t;
  static constexpr Number kNone = ~Number{0};

  // A row is gone once `lifetime` ticks have passed since it was last changed. 0 is never.
  Rows(std::size_t floats, std::uint32_t lifetime, const std::shared_ptr<Ledger>& ledger);
  Rows(const Rows&) = delete;
  Rows& operator=(const Rows&) = delete;

  std::size_t size() const { return size_; }
  std::size_t bytes() const { return memory_.bytes(); }
  bool ages() const { return lifetime_ > 0; }

  void PrefetchIndex(std::int64_t id) const { PartOf(id).prefetch(Id{id}); }
  // For when the index has arrived: what Find will compare the id with.
  void PrefetchMatches(std::int64_t id) const {
    static_cast<void>(PartOf(id).contains(Hint{{id}}));
  }
  void Prefetch(Number row) const;
  Number Find(std::int64_t id) const;
  // The id must have no row, and the new one's floats are for the caller to set.
  Result<Number> Add(std::int64_t id);
  void Erase(Number row);
  void Reserve(std::size_t rows);

  const float* Read(Number row) const { return Record(row) + header_; }
  float* Change(Number row, std::uint32_t age = 0);

  // Rows keep their numbers through Tick, even those that it ends. Sweep frees some of those.
  void Tick();
  void Sweep();

  // Starts a snapshot, of all rows or of those that have changed since the last one that was kept,
  // and gives their count.
  std::size_t Freeze(bool only_changed);
  // A record is the id, the age if rows age, and the floats, in words of four bytes.
  std::size_t record_words() const { return stride_; }
  // Gives the next of the snapshot's records, in any order, and their count. 0 is the end.
  Result<std::size_t> Drain(std::span<float> records);
  void Thaw(bool kept);
  void ForgetChanges() { std::ranges::fill(changed_, 0); }

 private:
  using Bits = std::vector<std::uint64_t>;
  struct Id {
    std::int64_t value;
  };
  // It equals no row, but prefetches those that it is compared with.
  struct Hint : Id {};
  // Both the hash and the equality of the index.
  struct ById {
    using is_transparent = void;
    std::int64_t Of(Id id) const { return id.value; }
    std::int64_t Of(Number row) const { return rows->IdOf(row); }
    std::size_t operator()(auto key) const { return HashOfId(Of(key)) / kParts; }
    bool operator()(auto a, auto b) const { return Of(a) == Of(b); }
    bool operator()(Number row, Hint /*hint*/) const {
      __builtin_prefetch(rows->Record(row));
      return false;
    }
    const Rows* rows;
  };
  using Index = absl::flat_hash_set<Number, ById, ById>;
  struct Snapshot {
    explicit Snapshot(std::shared_ptr<Ledger> ledger) : memory(std::move(ledger)) {}

    std::uint32_t clock = 0;
    Bits changed;                // What `changed_` was.
    Bits pending;                // Rows that are still as they were, and have not been drained.
    std::size_t next_word = 0;   // In `pending`.
    std::deque<float> replaced;  // The records of those that had to change first.
    Reservation memory;
    Status failure;
  };
  static constexpr std::size_t kParts = 256;

  float* Record(Number row) const {
    return pages_[row >> page_shift_] + (row & ((1U << page_shift_) - 1)) * stride_;
  }
  std::int64_t IdOf(Number row) const {
    std::int64_t id = 0;
    std::memcpy(&id, Record(row), sizeof id);
    return id;
  }
  const Index& PartOf(std::int64_t id) const { return index_[HashOfId(id) % kParts]; }
  Index& PartOf(std::int64_t id) { return index_[HashOfId(id) % kParts]; }
  std::uint32_t AgeOf(Number row) const;
  bool Alive(Number row) const { return !ages() || AgeOf(row) < lifetime_; }
  void Count(std::uint32_t age, int change);
  Status AddPages(std::size_t count);
  void Preserve(Number row);

  const std::shared_ptr<Ledger> ledger_;
  const std::uint32_t lifetime_;
  const std::size_t header_;  // In words, as is the next.
  const std::size_t stride_;
  const int page_shift_;
  Reservation memory_;
  std::vector<Value> slabs_;
  std::vector<float*> pages_;
  std::vector<Index> index_;
  Number end_ = 0;  // No row from here on has been used.
  std::vector<Number> free_;
  Bits used_;
  Bits changed_;
  std::size_t size_ = 0;
  std::uint32_t clock_ = 0;
  std::deque<std::uint32_t> count_by_age_;
  Number swept_ = 0;
  std::optional<Snapshot> snapshot_;
};

}  // namespace plait::table
