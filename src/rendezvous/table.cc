#include "rendezvous/table.h"

namespace plait::rendezvous {
namespace {

class Local final : public Delivery {
 public:
  Local(Bundle bundle, std::function<void()> taken)
      : bundle_(std::move(bundle)), taken_(std::move(taken)) {}

  void Collect(const Memory* /*into*/, OnBundle done) override {
    done(std::move(bundle_));
    taken_();
  }

 private:
  Bundle bundle_;
  std::function<void()> taken_;
};

Status Ended() { return {Code::kCancelled, "the step has ended", {}, true}; }

template <typename Map>
auto TakeOldest(Map& map, const Key& key) {
  const auto oldest = map.lower_bound(key);
  return oldest != map.end() && oldest->first == key ? map.extract(oldest)
                                                     : typename Map::node_type();
}

}  // namespace

std::unique_ptr<Delivery> AtHand(Bundle bundle, std::function<void()> taken) {
  return std::make_unique<Local>(std::move(bundle), std::move(taken));
}

Table::~Table() {
  if (!waiting_.empty() || !collecting_->empty() || !circuits_.empty()) Abort(Ended());
}

void Table::Send(const Key& key, std::unique_ptr<Delivery> delivery) {
  if (!aborted_.ok()) return;
  if (auto receiver = TakeOldest(waiting_, key)) {
    return Collect(std::move(delivery), receiver.mapped().first,
                   std::move(receiver.mapped().second));
  }
  queued_.emplace(key, std::move(delivery));
}

void Table::Receive(const Key& key, OnBundle done, const Memory* into) {
  if (!aborted_.ok()) return done(aborted_);
  if (auto delivery = TakeOldest(queued_, key)) {
    return Collect(std::move(delivery.mapped()), into, std::move(done));
  }
  waiting_.emplace(key, std::pair(into, std::move(done)));
}

void Table::Collect(std::unique_ptr<Delivery> delivery, const Memory* into, OnBundle done) {
  collecting_->emplace(++collected_, std::move(done));
  delivery->Collect(into, [collecting = collecting_, id = collected_](Result<Bundle> bundle) {
    if (const auto receiver = collecting->extract(id)) receiver.mapped()(std::move(bundle));
  });
}

std::shared_ptr<Circuit> Table::CircuitOf(const Key& key) {
  if (!aborted_.ok()) return nullptr;
  std::shared_ptr<Circuit>& circuit = circuits_[key];
  if (!circuit) circuit = std::make_shared<Circuit>();
  return circuit;
}

void Table::ForgetIfOver(const Key& key) {
  const auto circuit = circuits_.find(key);
  if (circuit != circuits_.end() && circuit->second->over()) circuits_.erase(circuit);
}

void Table::Abort(const Status& cause) {
  if (!aborted_.ok()) return;
  const Status status = aborted_ = cause.ok() ? Ended() : cause;
  const auto queued = std::exchange(queued_, {});
  const auto waiting = std::exchange(waiting_, {});
  const auto collecting = std::exchange(*collecting_, {});
  const auto circuits = std::exchange(circuits_, {});
  for (const auto& [key, circuit] : circuits) circuit->Abort(status);
  for (const auto& [key, receiver] : waiting) receiver.second(status);
  for (const auto& [id, done] : collecting) done(status);
}

std::shared_ptr<Table> Steps::Find(std::uint64_t step) {
  if (const auto entry = tables_.find(step); entry != tables_.end()) return entry->second;
  if (step <= last_) return nullptr;
  return tables_[step] = std::make_shared<Table>();
}

void Steps::Pass(std::uint64_t id) {
  if (id <= last_) return;
  tables_.erase(tables_.upper_bound(last_), tables_.upper_bound(id));
  last_ = id;
}

std::shared_ptr<Table> Steps::Open(std::uint64_t id) {
  Pass(id - 1);
  std::shared_ptr<Table> table = Find(id);
  last_ = id;
  return table;
}

void Steps::Close(std::uint64_t step) {
  const auto entry = tables_.extract(step);
  if (entry) entry.mapped()->Abort({});
}

void Steps::CloseAll() {
  last_ = ~std::uint64_t{0};
  for (const auto& [step, table] : std::exchange(tables_, {})) table->Abort({});
}

}  // namespace plait::rendezvous
