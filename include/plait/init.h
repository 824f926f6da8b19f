// Joining a job.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/group.h"
#include "plait/store.h"

namespace plait {

// How a process finds its job.
struct InitOptions {
  // The deadline of start-up, and the default one of each call.
  Duration timeout = std::chrono::minutes(30);

  // With a store, this process is number `rank` of `size`. Without one, its launcher says so:
  // torchrun, mpirun, srun or an indexed Job of Kubernetes. A process that has none is alone.
  std::shared_ptr<Store> store;
  int rank = 0;
  int size = 1;
  // Where `store` is served, by default MASTER_ADDR. This process gives the others the address by
  // which it reaches that.
  std::string store_host;

  std::string name = "world";  // For messages.
  // For a group that is part of a larger job: this process's rank there, which messages then give
  // too.
  int global_rank = -1;
  std::string transport;  // Overrides PLAIT_TRANSPORT.

  // Asked about 20 times a second by a thread that waits in start-up or in a blocking call, under
  // no lock. If it returns true, what the thread waits for is cancelled.
  std::function<bool()> interrupted;

  // Whether a group with a `store` is that of the whole job, of which PLAIT_JOIN speaks.
  bool whole_job = false;
};

// Blocks until every process of the job has called it, and returns the group of them all.
Result<Group> Init(const InitOptions& options = {});

// Waits until the Grow of a running job admits this process. `address` is the Group::address of a
// member, or several with commas between. If it is empty, it is PLAIT_JOIN. Of the options it takes
// the timeout, the transport and `interrupted`.
Result<Group> Join(std::string_view address, const InitOptions& options = {});

// What Init does first if it has no store: it joins the job of PLAIT_JOIN, if that is under way and
// this process has never been in it. Otherwise it gives nothing.
Result<std::optional<Group>> Rejoin(const InitOptions& options = {});

// Init for a process that has several devices, each a member of the group. Their ranks are
// adjacent, and follow the order of the processes, which may differ in their counts. Give each
// handle a thread of its own, or use the calls that return futures.
Result<std::vector<Group>> InitDevices(int devices, const InitOptions& options = {});

}  // namespace plait
