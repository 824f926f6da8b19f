#include "calls/references.h"

#include <algorithm>

namespace plait::calls {

References::Value& References::ValueOf(const Reference& reference) {
  const auto [entry, is_new] = owned_.try_emplace(reference);
  if (is_new && lost_.contains(reference.creator))
    entry->second.created = entry->second.settled = true;
  return entry->second;
}

void References::Count(const Reference& reference, PeerId granter, PeerId holder,
                       std::int64_t change) {
  auto& counts = ValueOf(reference).counts;
  counts[{granter, holder}] += change;
  if (counts[{granter, holder}] == 0) counts.erase({granter, holder});
  if (unaudited_.contains(granter) || unaudited_.contains(holder)) doubtful_.insert(reference);
}

void References::FreeIfUnused(const Reference& reference) {
  const auto entry = owned_.find(reference);
  if (entry == owned_.end()) return;
  const Value& value = entry->second;
  if (!value.created || value.handles > 0 || !value.counts.empty()) return;
  owned_.erase(entry);
  hooks_.on_freed(reference);
}

void References::Create(const Reference& reference, bool ready) {
  OnReceived(reference, self_);
  if (reference.owner != self_) return;
  Value& value = ValueOf(reference);
  value.created = true;
  value.settled = ready;
}

void References::OnCreation(const Reference& reference) {
  Value& value = ValueOf(reference);
  value.created = true;
  ++value.handles;
  if (reference.creator != self_) Count(reference, reference.creator, reference.creator, 1);
}

void References::OnReceived(const Reference& reference, PeerId from) {
  if (reference.owner == self_) return void(++ValueOf(reference).handles);
  Holding& holding = held_[reference];
  // What a worker sends to itself it holds already.
  if (from != self_ || holding.handles == 0) ++holding.grants[from];
  ++holding.handles;
}

void References::Share(const Reference& reference, PeerId to) {
  if (to == self_ || to == reference.owner) return;
  if (reference.owner == self_) return Count(reference, self_, to, 1);
  WireWriter note;
  reference.Encode(note.Put(Note::kGrant));
  hooks_.tell(reference.owner, note.Put(to).bytes());
}

void References::Drop(const Reference& reference) {
  if (reference.owner == self_) {
    --owned_.at(reference).handles;
    return FreeIfUnused(reference);
  }
  Holding& holding = held_.at(reference);
  if (--holding.handles > 0) return;
  WireWriter note;
  reference.Encode(note.Put(Note::kRelease));
  note.Put(static_cast<std::uint32_t>(holding.grants.size()));
  for (const auto& [granter, count] : holding.grants) note.Put(granter).Put(count);
  held_.erase(reference);
  hooks_.tell(reference.owner, note.bytes());
}

bool References::OnNote(PeerId from, std::string_view note) {
  WireReader reader(note);
  const auto count = [&] {
    return std::min<std::size_t>(reader.Get<std::uint32_t>(), note.size());
  };
  const auto kind = reader.Get<Note>();
  if (kind == Note::kGrant || kind == Note::kRelease) {
    const Reference reference = Reference::Decode(reader);
    if (reference.owner != self_) return false;
    if (kind == Note::kGrant) Count(reference, from, reader.Get<PeerId>(), 1);
    for (std::size_t left = kind == Note::kRelease ? count() : 0; left > 0; --left) {
      const auto granter = reader.Get<PeerId>();
      Count(reference, granter, from, -reader.Get<std::int64_t>());
    }
    FreeIfUnused(reference);
  } else if (kind == Note::kQuestion) {
    Question& question = questions_[from] = {reader.Get<std::uint64_t>()};
    for (std::size_t left = count(); left > 0; --left) question.dead.insert(reader.Get<PeerId>());
    for (const PeerId peer : question.dead) {
      if (!lost_.contains(peer)) hooks_.on_rumour(peer, from);
    }
    AnswerIfAble(from);
  } else if (kind == Note::kAnswer) {
    OnAnswer(from, reader, note.size());
  } else {
    return false;
  }
  if (!auditing_) Audit();
  return reader.Finished();
}

void References::OnLost(PeerId peer) {
  peers_.erase(peer);
  lost_.insert(peer);
  unaudited_.insert(peer);
  questions_.erase(peer);
  std::vector<Reference> abandoned;
  for (auto& [reference, value] : owned_) {
    for (const auto& [pair, count] : value.counts) {
      if (pair.first == peer || pair.second == peer) doubtful_.insert(reference);
    }
    if (reference.creator != peer || value.created) continue;
    value.created = value.settled = true;
    abandoned.push_back(reference);
  }
  for (const Reference& reference : abandoned) {
    hooks_.on_abandoned(reference);
    FreeIfUnused(reference);
  }
  for (auto next = questions_.begin(); next != questions_.end();) AnswerIfAble((next++)->first);
  Audit();
}

// It begins anew whenever another worker is lost, since that one may have passed a reference on.
void References::Audit() {
  if (doubtful_.empty()) return;
  auditing_ = true;
  WireWriter note;
  note.Put(Note::kQuestion).Put(++round_).Put(static_cast<std::uint32_t>(unaudited_.size()));
  for (const PeerId peer : unaudited_) note.Put(peer);
  unanswered_ = peers_;
  for (const PeerId peer : peers_) hooks_.tell(peer, note.bytes());
  EndAuditIfAnswered();
}

void References::AnswerIfAble(PeerId owner) {
  const Question& question = questions_.at(owner);
  if (!std::ranges::all_of(question.dead, [&](PeerId peer) { return lost_.contains(peer); }))
    return;
  WireWriter grants;
  std::uint32_t total = 0;
  for (auto it = held_.lower_bound({owner}); it != held_.end() && it->first.owner == owner; ++it) {
    for (const auto& [granter, count] : it->second.grants) {
      if (!question.dead.contains(granter)) continue;
      it->first.Encode(grants);
      grants.Put(granter).Put(count);
      ++total;
    }
  }
  WireWriter note;
  note.Put(Note::kAnswer).Put(question.round).Put(total).PutRaw(grants.bytes());
  questions_.erase(owner);
  hooks_.tell(owner, note.bytes());
}

void References::OnAnswer(PeerId from, WireReader& reader, std::size_t most) {
  const bool current = reader.Get<std::uint64_t>() == round_ && unanswered_.erase(from) > 0;
  for (auto it = doubtful_.begin(); current && it != doubtful_.end(); ++it) {
    const auto value = owned_.find(*it);
    if (value == owned_.end()) continue;
    for (const PeerId dead : unaudited_) value->second.counts.erase({dead, from});
  }
  for (auto left = std::min<std::size_t>(reader.Get<std::uint32_t>(), most); left > 0; --left) {
    const Reference reference = Reference::Decode(reader);
    const auto granter = reader.Get<PeerId>();
    const auto count = reader.Get<std::int64_t>();
    if (current) Count(reference, granter, from, count);
  }
  if (current) EndAuditIfAnswered();
}

void References::EndAuditIfAnswered() {
  if (!unanswered_.empty()) return;
  auditing_ = false;
  unaudited_.clear();
  for (const Reference& reference : std::exchange(doubtful_, {})) {
    const auto value = owned_.find(reference);
    if (value == owned_.end()) continue;
    std::erase_if(value->second.counts,
                  [&](const auto& count) { return lost_.contains(count.first.second); });
    FreeIfUnused(reference);
  }
}

}  // namespace plait::calls
