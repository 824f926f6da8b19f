// Where the values of one step wait for their receivers, and the receivers for their values.
//
// Like all of the rendezvous it lives on a scheduler, and so needs no lock. A callback may run
// inside the call that causes it, and may use or destroy the table.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "rendezvous/circuit.h"
#include "tensor/value.h"

namespace plait::rendezvous {

// The values of one transfer: several if it is fused. Each may be dead.
using Bundle = std::vector<Value>;
using OnBundle = std::function<void(Result<Bundle>)>;

inline constexpr std::size_t kLargestBundle = 1000;

// A bundle that is here or can be had. Destroying it uncollected declines it.
class Delivery {
 public:
  virtual ~Delivery() = default;
  // Called at most once. `done` runs exactly once, and the delivery need not last until then.
  // Values that it has yet to allocate may go `into` that memory, if there is one.
  virtual void Collect(const Memory* into, OnBundle done) = 0;
};

// For a sender in this task. `taken` runs if it is collected, and never otherwise.
std::unique_ptr<Delivery> AtHand(Bundle bundle, std::function<void()> taken);

class Table {
 public:
  Table() = default;
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table();

  // Hands the delivery to the key's oldest receiver, or queues it. After an abort it is dropped.
  void Send(const Key& key, std::unique_ptr<Delivery> delivery);
  // `done` runs exactly once.
  void Receive(const Key& key, OnBundle done, const Memory* into = nullptr);
  // Made on first use, and null after an abort.
  std::shared_ptr<Circuit> CircuitOf(const Key& key);
  void ForgetIfOver(const Key& key);
  // Fails all receivers, now and later, and drops what is queued. The first cause stays.
  void Abort(const Status& cause);

  bool empty() const { return queued_.empty() && waiting_.empty() && circuits_.empty(); }

 private:
  using Collecting = std::map<std::uint64_t, OnBundle>;

  void Collect(std::unique_ptr<Delivery> delivery, const Memory* into, OnBundle done);

  // No key is in both.
  std::multimap<Key, std::unique_ptr<Delivery>> queued_;
  std::multimap<Key, std::pair<const Memory*, OnBundle>> waiting_;
  // Receivers whose bytes are on their way, and whom an abort must reach too.
  const std::shared_ptr<Collecting> collecting_ = std::make_shared<Collecting>();
  std::uint64_t collected_ = 0;
  std::map<Key, std::shared_ptr<Circuit>> circuits_;
  Status aborted_;
};

// The tables of one context. A step has the id of the item that runs it, and ids rise along a
// stream, so it is known without any history whether a step is yet to come or is over.
class Steps {
 public:
  // For a value from another task: null if the step is over, or will never run here.
  std::shared_ptr<Table> Find(std::uint64_t step);

  // The stream has reached `id`. Drops what came for the steps that it has passed over.
  void Pass(std::uint64_t id);
  // The same, but step `id` runs here.
  std::shared_ptr<Table> Open(std::uint64_t id);
  void Close(std::uint64_t step);
  void CloseAll();

  std::uint64_t last() const { return last_; }
  std::size_t size() const { return tables_.size(); }

 private:
  std::map<std::uint64_t, std::shared_ptr<Table>> tables_;
  std::uint64_t last_ = 0;
};

}  // namespace plait::rendezvous
