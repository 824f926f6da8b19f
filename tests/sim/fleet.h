// The real client and workers of a cluster, in a simulated world.
#pragma once

#include <deque>
#include <set>

#include "remote/client/client.h"
#include "remote/worker/worker.h"
#include "sim/world.h"

namespace plait::sim {

inline constexpr Duration kSilence = std::chrono::seconds(10);  // The peer timeout, and the lease.

// A host that polls its peer pool, as a reactor would. It is its own, unless it is `shared` with a
// rank.
class PollingHost {
  std::optional<Host> own_;

 public:
  explicit PollingHost(World& world, Host* shared = nullptr)
      : host(shared != nullptr ? *shared : own_.emplace(world)), timer_(host) {}

  void Wake();
  Platform platform() { return {host, host, host}; }

  Host& host;
  rendezvous::PeerPool* peer_pool = nullptr;

 private:
  Timer timer_;
  const Host::Hearer hearer_ = host.OnTraffic([this] { Wake(); });
  bool awake_ = false;
};

class SimWorker final : public PollingHost, kernels::Compute {
 public:
  SimWorker(World& world, std::string task, const std::string& name, int devices,
            std::size_t memory_limit = 1 << 30, Host* shared = nullptr);

  const std::string task;
  eager::Worker worker;
  bool killed = false;

 private:
  void Run(int device, std::uint64_t ticket, kernels::Task work, kernels::Task done) override;
  std::function<void(kernels::Task)> Poster() override;

  std::map<int, TimePoint> busy_until_;  // By device.
};

class Fleet final : eager::Dialer {
 public:
  enum class Fault : std::uint8_t {
    kNone,
    kKill,
    kFreeze,
    kCutOff,         // From everybody.
    kCutFromOthers,  // From the other workers, but not from the client.
  };
  static constexpr int kFaultCount = 5;

  // Joins /job:worker/task:0 and so on. With `nodes`, they run on those, and the client on the
  // next.
  Fleet(World& world, int workers, int devices, std::span<Host* const> nodes = {},
        Duration lease = kSilence);
  ~Fleet() override;

  eager::Client& client() { return *client_; }
  Host& client_host() { return client_host_.host; }
  SimWorker& worker(int task) { return *current_[task]; }

  void Inflict(Fault fault, int task);
  // Ends the fault, with a new process if it was a death, and waits until the client has it back.
  bool Mend(int task);

  // Runs the world until the value is there, or the client hangs.
  Result<Value> Fetch(const eager::RefPtr& ref);
  bool Sync();
  // What the client and the workers that run still hold, once all has come to rest.
  std::string Leftovers(bool client_too = true);

 private:
  class Line;

  std::unique_ptr<eager::Stream> Dial(const std::string& address,
                                      eager::Stream::Events& events) override;
  void Start(int task, Host* node = nullptr);

  World& world_;
  const int devices_;
  std::deque<SimWorker> workers_;  // With those that have been killed.
  std::vector<SimWorker*> current_;
  std::set<Line*> lines_;
  Fault fault_ = Fault::kNone;
  int victim_ = -1;
  PollingHost client_host_;
  std::optional<eager::Client> client_;
};

}  // namespace plait::sim
