// One member of a real job: its mesh on the liveness thread, and its executor under a driver.
#pragma once

#include <atomic>
#include <memory>

#include "collective/driver.h"
#include "mesh/meeting.h"
#include "plait/init.h"
#include "transport/system_network.h"

namespace plait {

class Member {
 public:
  // In a forked child the member is never destroyed: its threads did not come along.
  static Result<std::shared_ptr<Member>> Create();
  ~Member() { Close(""); }

  // For Meet, before Start.
  Mesh& mesh() { return machinery_->mesh; }

  // The future is ready when the overlay stands.
  Future<> Start(const Meeting& meeting, int rank, const Settings& settings,
                 const InitOptions& options, std::shared_ptr<LocalHub> hub);

  // After Start. They outlast Close.
  Driver& driver() const { return *driver_; }
  const InitOptions& options() const { return options_; }
  GroupState& world() const { return *world_; }

  bool inherited() const { return fork_depth_ != fork_depth.load(std::memory_order_relaxed); }

  // Thread-safe. Only the first call does anything.
  void Close(std::string_view reason);

 private:
  struct Machinery {
    explicit Machinery(std::unique_ptr<EventLoop> made)
        : loop(std::move(made)), network(*loop), mesh({*loop, network, SystemRandom()}) {}

    std::unique_ptr<EventLoop> loop;
    SystemNetwork network;
    Mesh mesh;
  };

  explicit Member(std::unique_ptr<EventLoop> loop);

  const std::uint32_t fork_depth_;
  std::atomic<bool> closing_{false};  // Publishes nothing: it elects the thread that closes.
  std::unique_ptr<Machinery> machinery_;
  bool mesh_running_ = false;
  InitOptions options_;
  Duration peer_timeout_{};
  std::shared_ptr<Driver> driver_;
  GroupState* world_ = nullptr;
};

struct Group::Impl {
  std::shared_ptr<Member> member;
  GroupState& state;
};

}  // namespace plait
