// Virtual time and a virtual network on one thread. Everything follows from the seed.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <queue>
#include <random>
#include <unordered_map>

#include "base/clock.h"
#include "base/hash.h"
#include "base/random.h"
#include "transport/network.h"

namespace plait::sim {

class Host;
struct Pipe;

// A network that does nothing by chance. Each machine sends to the others through one interface,
// and each host to those on its own machine through one of its own. Computing takes no time.
struct Model {
  struct Path {
    Duration latency;
    double bytes_a_second;
  };
  Path between;
  Path inside;
};

class World {
 public:
  explicit World(std::uint64_t seed) : random_(seed) {}

  TimePoint now() const { return now_; }
  // From 0 to `most`. The standard distributions differ between libraries, so none is used.
  std::uint64_t Draw(std::uint64_t most) { return random_() % (most + 1); }
  // Mostly microseconds, and now and then a stall of milliseconds.
  Duration Delay() {
    return model ? Duration() : Duration(Draw(Draw(200) == 0 ? 5'000'000 : 50'000));
  }

  std::uint64_t At(TimePoint time, std::function<void()> task);
  void Cancel(std::uint64_t id) { tasks_.extract(id); }
  // Drops all tasks, and so breaks the promises that they hold.
  void Clear() { std::exchange(tasks_, {}); }
  // Returns false if `done` is still not true after `limit` of virtual time.
  bool RunUntil(const std::function<bool()>& done, Duration limit);

  // Sums up when every task ran.
  std::uint64_t trace() const { return trace_.value(); }

  // The task that is running.
  std::uint64_t current() const { return current_; }

  // While the network is cut, nothing passes between hosts of different sides. Afterwards it all
  // arrives, except what a socket that has closed meanwhile had yet to send.
  void Cut() { cut_ = true; }
  void Heal();
  bool Severed(const Host& a, const Host& b) const;
  void Hold(std::function<void()> delivery) { held_.push_back(std::move(delivery)); }

  std::optional<Model> model;
  // When what has been sent so far will have left: by machine, and for inside one by host.
  std::map<std::pair<int, const Host*>, TimePoint> busy_until;

  // An address stays its host's after the listener has gone.
  std::map<std::string, std::pair<Host*, OnAccept>, std::less<>> listeners;

 private:
  std::mt19937_64 random_;
  TimePoint now_;
  std::uint64_t last_id_ = 0;
  std::unordered_map<std::uint64_t, std::function<void()>> tasks_;
  // With the ids of those that have been cancelled since.
  using Due = std::pair<TimePoint, std::uint64_t>;
  std::priority_queue<Due, std::vector<Due>, std::greater<>> due_;
  Hash trace_;
  std::uint64_t current_ = 0;
  bool cut_ = false;
  std::vector<std::function<void()>> held_;
};

// One event loop's view of the world. Its sockets take partial writes, give partial reads, and
// deliver late but in order.
class Host final : public Scheduler, public Network, public Random {
 public:
  explicit Host(World& world) : world_(world) {}

  // While it is kept, it runs whenever one of the host's sockets may have become ready.
  using Hearer = std::shared_ptr<std::function<void()>>;
  [[nodiscard]] Hearer OnTraffic(std::function<void()> hear);

  TimePoint Now() const override { return world_.now(); }
  void Post(std::function<void()> task) override { After({}, std::move(task)); }
  void Run(const std::function<void()>& task) override { task(); }
  TimerId After(Duration delay, std::function<void()> task) override;
  void Cancel(TimerId timer) override;
  Result<std::unique_ptr<Listener>> Listen(std::string_view address) override;
  Result<std::unique_ptr<Socket>> Connect(std::string_view address) override;
  std::string Bytes(std::size_t count) override;

  // Puts off all its tasks. Its sockets stay open, and take what they have room for.
  void Freeze() { frozen_ = true; }
  void Thaw();
  // Runs no task any more, and its sockets close.
  void Kill();
  // As the system does with connections on which it has long had no answer.
  void CloseSockets();

  int side = 0;
  int machine = 0;
  struct {
    std::size_t writes = 0;
    std::size_t bytes = 0;
    std::size_t bytes_away = 0;  // To other machines.
  } sent;
  std::size_t connections() const;

  World& world() const { return world_; }
  void NoteTraffic() const;
  void Own(const std::shared_ptr<Pipe>& outgoing) { pipes_.push_back(outgoing); }

 private:
  World& world_;
  std::vector<Hearer::weak_type> hearers_;
  std::map<TimerId, std::function<void()>> put_off_;
  bool frozen_ = false;
  bool killed_ = false;
  std::vector<std::weak_ptr<Pipe>> pipes_;
};

}  // namespace plait::sim
