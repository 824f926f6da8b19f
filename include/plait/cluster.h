// One program that drives many workers, and waits for none until it asks for a value.
//
// An op gives handles at once, and they can be used at once. An op that fails, is cancelled or
// runs out of time *poisons* its handles and all that are computed from them: reading one gives the
// first error. Everything here is thread-safe. A callback on one of these futures must not block.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/function.h"

namespace plait {

namespace eager {
struct Driver;
struct Op;
struct Ref;
struct Internals;
}  // namespace eager

// A tensor or a variable on a worker. Copies name the same one, and dropping the last frees it.
class Handle {
 public:
  // What was known when the op was issued. Built-in ops mostly know their shapes too.
  const Spec& spec() const;
  DType dtype() const { return spec().dtype; }
  std::string device() const;  // Its full name.

  // Whether the op has ended, well or not.
  bool ready() const;
  // Ends when it has. Cancelling it cancels the op.
  Future<> Ready() const;
  // Waits for that.
  Result<Dims> shape() const;
  // A copy of the tensor, or of what the variable holds after the ops issued so far.
  Future<Tensor> Fetch() const;
  // Gives the op up, unless it has ended. It may have had its effect all the same.
  void Cancel() const;

 private:
  friend class Cluster;
  friend struct eager::Internals;
  Handle(std::shared_ptr<eager::Driver> driver, std::shared_ptr<eager::Ref> ref)
      : driver_(std::move(driver)), ref_(std::move(ref)) {}

  std::shared_ptr<eager::Driver> driver_;
  std::shared_ptr<eager::Ref> ref_;
};

using Handles = std::vector<Handle>;
using Operand = OperandOf<Handle>;
using Operands = std::vector<Operand>;

// Where one op runs, and how long it may take.
struct OpOptions {
  // A full or partial name, which the device of the first input completes. An op that uses a
  // variable runs on that one's device whatever this says.
  std::string device;
  // From now until the op has ended. The default is the cluster's.
  std::optional<Duration> timeout;
};

// One run of one op in a function.
struct NodeStats {
  std::string node;
  std::string device;
  Duration start;  // Since the epoch of its worker's wall clock.
  Duration duration;
  std::uint64_t bytes;  // Of its outputs.
};

// What one call of a function did.
struct CallStats {
  std::vector<NodeStats> nodes;  // At most 1,048,576 from each worker.
  std::uint64_t messages = 0;    // Transfers between workers.
};

// How one call of a function is placed and run.
struct FunctionOptions {
  // Completes what the function's nodes ask for.
  std::string device;
  std::optional<Duration> timeout;
  bool fuse = true;            // Whether values that go the same way may share a transfer.
  bool collect_stats = false;  // For Called::Done.
};

// A call of a function that has been issued.
class Called {
 public:
  const Handles& results() const { return results_; }
  // Ends with the call, effects and all. The statistics are empty unless they were asked for.
  // Cancelling it cancels the call.
  Future<CallStats> Done() const;

 private:
  friend class Cluster;
  Handles results_;
  std::shared_ptr<eager::Driver> driver_;
  std::shared_ptr<eager::Op> op_;
};

// A named variable, or one shard of a table.
struct SharedStats {
  std::string name;
  std::string kind;  // "table" or "variable".
  std::string device;
  std::uint64_t rows = 0;
  std::uint64_t bytes = 0;
  std::string note;  // What is wrong with it, or who waits at it.
};

// Over all of a worker's clients.
struct WorkerStats {
  Status status;  // If this is an error the worker is lost, and only the next four are set.
  std::string task;
  std::string address;
  std::string host;
  int pid = 0;
  std::uint64_t live_tensors = 0;  // Handles, poisoned ones too.
  std::uint64_t live_bytes = 0;    // On all its devices.
  std::uint64_t live_steps = 0;  // Calls and copies that have begun, or that a value has come for.
  std::uint64_t live_functions = 0;
  std::uint64_t queue_depth = 0;  // Items that have arrived and not ended.
  std::uint64_t contexts = 0;     // One for each client.
  std::uint64_t messages_sent = 0;
  std::uint64_t memory_limit = 0;
  std::vector<SharedStats> shared;
};

// The terms of a client with its workers.
struct ClusterOptions {
  Duration op_timeout = std::chrono::minutes(30);  // The default deadline of an op.
  // How long to wait for workers that do not listen yet. This and the next default to
  // PLAIT_PEER_TIMEOUT.
  std::optional<Duration> connect_timeout;
  // A worker frees all that it holds for this client after so long without a word from it. Zero is
  // never, and the default where the workers end with this process anyway.
  std::optional<Duration> lease;
  std::optional<std::string> token;  // Overrides PLAIT_TOKEN.
  // As in InitOptions, for the calls here that block.
  std::function<bool()> interrupted;
};

// What a worker has: its devices, its memory and the ops beyond the built-in ones.
struct WorkerOptions {
  int devices = 1;  // CPUs, each a thread.
  // For tensors in host memory, in bytes. 0 is the memory of the host or container.
  std::size_t memory_limit = 0;
  std::vector<OpDefinition> ops;
  std::vector<std::string> plugins;  // Paths of shared libraries with a PLAIT_PLUGIN.
  // Its devices GPU:0 and on are the first so many that CUDA shows it; by default all, if any.
  std::optional<int> gpus;
  // Takes the place of those, for a worker in this process.
  std::vector<Accelerator*> accelerators;
  std::string data_dir;  // Where it keeps checkpoints. Without one it touches no files.
};

// How a checkpoint is saved or restored.
struct CheckpointOptions {
  // For saving: write only the rows that have changed since each table was last saved or restored.
  bool incremental = false;
  // Called on the caller's thread while the workers write or read, with bytes.
  std::function<void(std::uint64_t done, std::uint64_t total)> progress;
};

// Copies name the same cluster, and the last one closes it.
class Cluster {
 public:
  // Workers that are threads of this process: so many for each job. plait/rpc.h has the others.
  static Result<Cluster> InProcess(const std::map<std::string, int>& jobs = {{"localhost", 1}},
                                   const WorkerOptions& workers = {},
                                   const ClusterOptions& options = {});

  // Their full names.
  std::vector<std::string> devices() const;

  // The calls that give handles report nothing themselves: a mistake poisons the handles. They
  // block only while a worker has too much outstanding, or to look for one that had exited.

  // Puts a copy of the tensor on a device.
  Handle Upload(const Tensor& tensor, const OpOptions& options = {},
                Site site = Site::Here()) const;
  // The same without a copy in this process. The tensor must be row-major and have an owner, and it
  // must not change until the handle is ready. Both wait for a tensor on an accelerator, and copy
  // it.
  Handle UploadInPlace(const Tensor& tensor, const OpOptions& options = {},
                       Site site = Site::Here()) const;
  // The first output, and all of them. Inputs on other workers are copied from worker to worker.
  // The op "variable" makes a variable; one that is given where a tensor is wanted is read there.
  Handle Run(std::string_view op, const Operands& inputs, const Attributes& attributes = {},
             const OpOptions& options = {}, Site site = Site::Here()) const;
  Handles RunMany(std::string_view op, const Operands& inputs, const Attributes& attributes = {},
                  const OpOptions& options = {}, Site site = Site::Here()) const;
  // The same value on another device, sent from worker to worker.
  Handle Copy(const Handle& handle, const OpOptions& to, Site site = Site::Here()) const;
  // Each result is on the device of its member. `op` is for those that reduce.
  Handles Collect(CollectiveOp collective, const Handles& members, ReduceOp op = ReduceOp::kSum,
                  std::optional<Duration> timeout = {}, Site site = Site::Here()) const;
  Handles Collect(const CollectiveCall& call, const Handles& members,
                  std::optional<Duration> timeout = {}, Site site = Site::Here()) const;

  // The first call with arguments on these devices places and cuts the function, and ships its
  // parts. Arguments stay where they are, and results where they are made.
  Called Call(const Function& function, const Operands& arguments,
              const FunctionOptions& options = {}, Site site = Site::Here()) const;
  // The partitions, transfers and fused groups of that call, as text or for Graphviz.
  Result<std::string> Explain(const Function& function, const Operands& arguments,
                              const FunctionOptions& options = {}, bool graphviz = false) const;

  // Makes the random ops that follow repeatable.
  void Seed(std::uint64_t seed) const;
  // Ends once all ops issued so far have, well or not.
  Future<> Sync() const;
  // The failure of an op with effects, like an update of a variable, is easy to miss. This gives
  // the first since it was last called.
  Status TakeLostEffect() const;
  // By task, after all that has been issued has arrived there.
  Result<std::map<std::string, WorkerStats>> Stats() const;

  // These are about the tables and named variables of plait/table.h. All block, and need every
  // worker. One save or restore runs at a time, and others wait for their turn.

  // Has the workers write all of them into the folder `name` of their data folders, while training
  // goes on. It replaces a checkpoint of that name, but only once it is whole.
  Status Save(const std::string& name, const CheckpointOptions& options = {}) const;
  // Replaces or makes those that the checkpoint has. Nothing changes unless all can be read.
  Status Restore(const std::string& name, const CheckpointOptions& options = {}) const;
  // Frees one, for all clients.
  Status Drop(const std::string& name) const;

  // Blocks until every worker that was lost answers again.
  Status AwaitWorkers(Duration timeout) const;
  // Joins a running worker. Without an address, a cluster that started its workers starts another.
  Status AddWorker(const std::string& job, int task, const std::string& address = {}) const;

  // Fails what is outstanding, frees all on the workers, and ends those that it started.
  void Close() const;

  // For Plait's own use.
  explicit Cluster(const std::shared_ptr<eager::Driver>& driver);

 private:
  friend class GraphBuilder;
  friend struct eager::Internals;
  Handles Wrap(std::vector<std::shared_ptr<eager::Ref>> refs) const;
  Handle Put(const Tensor& tensor, bool in_place, const OpOptions& options, Site site) const;
  template <typename Owned>
  Status Own(const Operands& operands, std::vector<Owned>& owned) const;

  std::shared_ptr<eager::Driver> driver_;
  std::shared_ptr<void> closer_;
};

}  // namespace plait
