#include "calls/references.h"

#include <algorithm>
#include <deque>
#include <random>

#include "sim/seeds.h"

namespace plait::calls {
namespace {

// Workers that create, pass and drop references, on links that are in order and have any delay. One
// that dies takes any tail of what it has sent with it, and each survivor learns of it in its time.
class Workers {
 public:
  explicit Workers(std::uint64_t seed) : random_(seed), size_(2 + Below(4)), workers_(size_) {
    for (PeerId self = 0; self < size_; ++self) {
      References::Hooks hooks = {
          .tell = [this, self](PeerId to, const std::string& note) { Send(self, to, {note}); },
          .on_freed = [this](const Reference& reference) { OnFreed(reference); },
          .on_abandoned = [](const Reference& /*reference*/) {},
          .on_rumour = [this](PeerId peer, PeerId) { EXPECT_TRUE(workers_[peer].dead); }};
      workers_[self].references.emplace(self, std::move(hooks));
      for (PeerId peer = 0; peer < size_; ++peer) {
        if (peer != self) workers_[self].references->OnJoined(peer);
      }
    }
  }

  void Run() {
    for (int step = 0; step < 300; ++step) Below(2) == 0 ? Act() : void(Carry(false));
    for (bool moved = true; moved;) {
      moved = Carry(true);
      for (PeerId self = 0; self < size_; ++self) {
        for (; !workers_[self].dead && !workers_[self].handles.empty(); moved = true) Drop(self);
      }
    }
    for (const Worker& worker : workers_) {
      if (worker.dead) continue;
      EXPECT_EQ(worker.references->owned(), 0);
      EXPECT_EQ(worker.references->held(), 0);
    }
  }

  int freed = 0;

 private:
  struct Letter {
    std::string note;
    Reference reference;
    bool creates = false;
  };
  struct Worker {
    std::optional<References> references;
    std::vector<Reference> handles;
    std::set<PeerId> lost;
    bool dead = false;
  };

  std::uint32_t Below(std::size_t limit) { return random_() % limit; }

  void Send(PeerId from, PeerId to, Letter letter) {
    if (!workers_[from].lost.contains(to)) links_[{from, to}].push_back(std::move(letter));
  }

  void OnFreed(const Reference& reference) {
    // Of one whose creation was lost with its creator, there is nothing to free.
    if (reference.owner != reference.creator && created_.erase(reference) == 0) return;
    ++freed;
    for (const Worker& worker : workers_) {
      if (!worker.dead) EXPECT_EQ(std::ranges::count(worker.handles, reference), 0);
    }
    for (const auto& [ends, letters] : links_) {
      const Worker& receiver = workers_[ends.second];
      if (receiver.dead || receiver.lost.contains(ends.first)) continue;
      for (const Letter& letter : letters) EXPECT_NE(letter.reference, reference);
    }
  }

  void Drop(PeerId self) {
    std::vector<Reference>& handles = workers_[self].handles;
    std::swap(handles[Below(handles.size())], handles.back());
    const Reference reference = handles.back();
    handles.pop_back();
    workers_[self].references->Drop(reference);
  }

  void Act() {
    const PeerId self = Below(size_);
    const PeerId other = Below(size_);
    Worker& worker = workers_[self];
    const std::uint32_t choice = Below(100);
    if (worker.dead || worker.lost.contains(other)) return;
    if (choice < 2) {
      worker.dead = true;
      for (auto& [ends, letters] : links_) {
        if (ends.first == self) letters.resize(Below(letters.size() + 1));
      }
    } else if (choice < 12 || worker.handles.empty()) {
      const Reference made = worker.handles.emplace_back(Reference{other, self, ++numbers_});
      worker.references->Create(made, other == self);
      if (other != self) Send(self, other, {.reference = made, .creates = true});
    } else if (choice < 55) {
      const Reference passed = worker.handles[Below(worker.handles.size())];
      worker.references->Share(passed, other);
      other == self ? Receive(self, self, {.reference = passed})
                    : Send(self, other, {.reference = passed});
    } else {
      Drop(self);
    }
  }

  void Receive(PeerId self, PeerId from, const Letter& letter) {
    References& references = *workers_[self].references;
    if (!letter.note.empty()) {
      EXPECT_TRUE(references.OnNote(from, letter.note));
      return;
    }
    if (letter.creates) created_.insert(letter.reference);
    letter.creates ? references.OnCreation(letter.reference)
                   : references.OnReceived(letter.reference, from);
    workers_[self].handles.push_back(letter.reference);
  }

  // On one link, or on all. Returns whether anything happened.
  bool Carry(bool everywhere) {
    bool moved = false;
    const std::uint32_t chosen = Below(size_ * size_);
    for (std::uint32_t link = 0; link < size_ * size_; ++link) {
      const PeerId from = link / size_;
      const PeerId to = link % size_;
      Worker& receiver = workers_[to];
      if ((!everywhere && link != chosen) || receiver.dead || receiver.lost.contains(from))
        continue;
      if (std::deque<Letter>& letters = links_[{from, to}]; !letters.empty()) {
        const Letter letter = std::move(letters.front());
        letters.pop_front();
        Receive(to, from, letter);
        moved = true;
      } else if (workers_[from].dead) {
        receiver.lost.insert(from);
        receiver.references->OnLost(from);
        moved = true;
      }
    }
    return moved;
  }

  std::mt19937_64 random_;
  const PeerId size_;
  std::vector<Worker> workers_;
  std::map<std::pair<PeerId, PeerId>, std::deque<Letter>> links_;
  std::set<Reference> created_;
  std::uint64_t numbers_ = 0;
};

TEST(References, NoValueIsFreedEarlyOrLeftBehindWhoeverDies) {
  int freed = 0;
  sim::ForEachSeed([&](std::uint64_t seed) {
    for (std::uint64_t part = 0; part < 10; ++part) {
      Workers workers(10 * seed + part);
      workers.Run();
      freed += workers.freed;
    }
  });
  EXPECT_GT(freed, 0);
}

TEST(References, AMalformedNoteIsRefused) {
  References references(0, {});
  for (const std::string_view note : {"\x07", "\x03 short"})
    EXPECT_FALSE(references.OnNote(1, note));
}

}  // namespace
}  // namespace plait::calls
