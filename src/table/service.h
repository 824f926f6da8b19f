// A worker's shared state, as its kernels reach it.
#pragma once

#include "plait/cluster.h"
#include "table/request.h"
#include "tensor/value.h"

namespace plait::table {

class Service {
 public:
  // `devices` are the worker's CPUs. `has_ended` is asked on the thread that calls Cut, and says
  // whether that item of that context has ended here, or the context has.
  Service(std::shared_ptr<Ledger> ledger, std::vector<std::string> devices, std::string data_dir,
          std::function<bool(Origin)> has_ended);
  ~Service();

  // These are thread-safe.
  Status Lookup(std::string_view device, const Request& request, bool read_only, float* values);
  Future<> Submit(std::string_view device, Update update, const CancellationScope& scope);
  struct Facts {
    std::uint64_t rows;
    double lr;
  };
  // Sets the learning rate first, if there is one.
  Result<Facts> Inspect(std::string_view device, const ShardName& shard, std::optional<double> lr);
  Result<Value> OpenVariable(const std::string& name, std::int64_t identity);
  std::vector<SharedStats> Stats();
  // Takes and gives JSON, as Serve does.
  Result<std::string> Cut(std::string_view request);

  // These two are for the thread of the first device. `value` is that of a new variable.
  Result<std::string> Serve(std::string_view request, std::uint64_t context, const Value& value);
  void ForgetClient(std::uint64_t context);

 private:
  struct Impl;
  const std::unique_ptr<Impl> impl_;
};

}  // namespace plait::table
