// One member of a real job: its node on the liveness thread, and its executor under a driver.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "bootstrap/bootstrap.h"
#include "collective/progress_engine.h"
#include "plait/init.h"
#include "transport/system_network.h"

namespace plait {

class Member {
 public:
  // In a forked child the member is never destroyed: its threads did not come along.
  static Result<std::shared_ptr<Member>> Create();
  ~Member() { Close(""); }

  // For RunBootstrap, before Start.
  Node& node() { return machinery_->node; }

  // The future is ready when the overlay stands.
  Future<> Start(const Bootstrap& bootstrap, int rank, const Settings& settings,
                 const InitOptions& options, std::shared_ptr<LocalHub> hub);

  // After Start. They outlast Close.
  ProgressEngine& engine() const { return *engine_; }
  const InitOptions& options() const { return options_; }
  const Settings& settings() const { return settings_; }
  const Bootstrap& bootstrap() const { return bootstrap_; }
  GroupState& world() const { return *world_; }

  bool inherited() const { return fork_depth_ != fork_depth.load(std::memory_order_relaxed); }

  // The barrier that is every group's call #0.
  Future<> Greet() const;

  // The rest is thread-safe.

  void Abort(std::string_view reason);
  // Ends the group, and gives the outcome of the survivors' agreement. It fails if called again.
  Future<Survivors> BeginShrinking(Addresses next);
  // Gives `use` the node, unless the member is closing.
  void WithNode(const std::function<void(Node&)>& use);
  // Not good once Abort has been called since shrinking began.
  Status shrink_abort();

  // Of these two only the first call does anything, and later ones wait for it.
  void Close(std::string_view reason, bool finish_sends = false) {
    End(reason, finish_sends || reason.empty(), nullptr, false);
  }
  // Closes in favour of a new member, which keeps the node alive if it must `retire`.
  void HandOver(Member& heir, bool retire) { End("it has shrunk the group", false, &heir, retire); }

 private:
  struct Machinery {
    explicit Machinery(std::unique_ptr<EventLoop> made)
        : loop(std::move(made)), network(*loop), node({*loop, network, SystemRandom()}) {}
    ~Machinery() { loop->Stop(); }

    std::unique_ptr<EventLoop> loop;
    SystemNetwork network;
    Node node;
  };

  explicit Member(std::unique_ptr<EventLoop> loop);
  void End(std::string_view reason, bool orderly, Member* heir, bool retire);
  void AwaitEnd(bool orderly);
  // Whether to stop waiting for other ranks in closing. Once it is true, it stays so.
  bool Hurried();

  const std::uint32_t fork_depth_;
  std::atomic<bool> hurried_{false};  // Publishes nothing.
  Promise<> ending_;
  const Future<> ended_ = ending_.future();
  std::mutex mutex_;  // Guards these three. The thread that sets closing_ then owns the machinery.
  bool closing_ = false;
  bool shrinking_ = false;
  Status shrink_abort_;
  std::unique_ptr<Machinery> machinery_;
  std::vector<std::unique_ptr<Machinery>> retired_;  // Of the groups that this one has shrunk from.
  bool node_running_ = false;
  InitOptions options_;
  Settings settings_;
  Bootstrap bootstrap_;
  std::shared_ptr<ProgressEngine> engine_;
  GroupState* world_ = nullptr;
};

struct Group::Impl {
  std::shared_ptr<Member> member;
  GroupState& state;
};

}  // namespace plait
