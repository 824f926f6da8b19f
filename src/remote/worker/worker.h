// One task that serves clients: its devices, its ops, its links, and a context for each client.
#pragma once

#include "remote/worker/context.h"
#include "table/service.h"

namespace plait::eager {

// Lives on its scheduler.
class Worker {
 public:
  struct Identity {
    std::string task;
    std::string host;
    std::string host_id;
    int pid = 0;
    int devices = 1;
    std::size_t memory_limit = 0;
    std::vector<Accelerator*> gpus;
    std::string no_gpus;  // Why it has none, if it has none.
    Tracer* tracer = nullptr;
    std::string data_dir;
  };

  // `wake` asks for a Poll of the peer pool.
  Worker(Scheduler& scheduler, Platform node, kernels::Compute& compute, const Settings& settings,
         Identity identity, std::shared_ptr<const kernels::Registry> registry,
         const std::function<void()>& wake);
  ~Worker() { Stop(); }

  // For a new stream, whose first request opens the context. End it before `replies` goes.
  std::shared_ptr<Context> Accept(ReplyWriter& replies);
  // Renews a lease, and gives the context's view.
  Result<std::uint64_t> KeepAlive(std::uint64_t context);
  WorkerStats Stats() const;
  // Ends all contexts, and takes no more.
  void Stop();

  rendezvous::PeerPool& peer_pool() { return peer_pool_; }

  // The rest is for its contexts.
  Status Enrol(const Opening& opening, const std::shared_ptr<Context>& context);
  void Strike(std::uint64_t id, const Context& context);
  Welcome Greeting() const;
  // The memory that may go to values which no handle names, for the sake of running ahead. See
  // Pacer.
  std::size_t Leeway() const;
  bool Crowded() const;
  // How many bytes each client may have on their way here, or waiting for their first use.
  std::size_t Window() const;
  Tracer* tracer() const { return identity_.tracer; }
  Scheduler& scheduler() const { return scheduler_; }
  kernels::Compute& compute() const { return compute_; }
  const kernels::Registry& registry() const { return *registry_; }
  std::span<const kernels::Device> devices() const { return devices_; }
  std::uint64_t incarnation() const { return peer_pool_.endpoint().incarnation; }

 private:
  Scheduler& scheduler_;
  kernels::Compute& compute_;
  const Identity identity_;
  const std::shared_ptr<const kernels::Registry> registry_;
  const std::shared_ptr<Ledger> ledger_;
  const std::shared_ptr<Ledger> gpu_ledger_;  // Each GPU sets its own limit.
  const std::unique_ptr<table::Service> state_;
  std::vector<kernels::Device> devices_;  // The CPUs come first.
  std::map<std::uint64_t, std::shared_ptr<Context>> contexts_;
  rendezvous::PeerPool peer_pool_;
  bool stopped_ = false;
};

}  // namespace plait::eager
