#include "table/service.h"

#include "base/try.h"
#include "table/checkpointer.h"

namespace plait::table {

struct Service::Impl {
  Impl(std::shared_ptr<Ledger> ledger, std::vector<std::string> devices, std::string data_dir,
       std::function<bool(Origin)> ended)
      : catalog(std::move(ledger), std::move(devices)),
        checkpointer(catalog, std::move(data_dir)),
        has_ended(std::move(ended)) {}

  Result<Json> Answer(const Json& request, std::uint64_t context, const Value& value) {
    const std::string action = request.at("do");
    if (request.contains("id")) return checkpointer.Serve(action, request, context);
    const std::string name = request.at("name");
    if (action == "claim") return catalog.Claim(name, request.at("spec"));
    if (action == "unclaim") {
      catalog.Unclaim(name);
    } else if (action == "create") {
      for (const std::size_t shard : request.at("shards"))
        PLAIT_RETURN_IF_ERROR(catalog.Create(name, request.at("spec"), shard, value));
    } else if (action == "seal") {
      catalog.Seal(name, request.at("identity"));
    } else if (action == "drop") {
      const Json was = catalog.List(name);
      catalog.Drop(name);
      return was;
    } else if (action != "list") {
      return Invalid("there is no request \"{}\"", action);
    }
    return catalog.List(name);
  }

  template <typename Answerer>
  static Result<std::string> InJson(std::string_view request, Answerer answer) {
    return ReadingJson("the request is malformed", [&]() -> Result<std::string> {
      PLAIT_TRY(const Json reply, answer(ParseJson(request)));
      return reply.dump();
    });
  }

  Catalog catalog;
  Checkpointer checkpointer;
  const std::function<bool(Origin)> has_ended;
};

Service::Service(std::shared_ptr<Ledger> ledger, std::vector<std::string> devices,
                 std::string data_dir, std::function<bool(Origin)> has_ended)
    : impl_(std::make_unique<Impl>(std::move(ledger), std::move(devices), std::move(data_dir),
                                   std::move(has_ended))) {}

Service::~Service() = default;

Status Service::Lookup(std::string_view device, const Request& request, bool read_only,
                       float* values) {
  PLAIT_TRY(Partition * partition, impl_->catalog.PartitionOn(device));
  return partition->Lookup(request, read_only, values);
}

Future<> Service::Submit(std::string_view device, Update update, const CancellationScope& scope) {
  const Result<Partition*> partition = impl_->catalog.PartitionOn(device);
  return partition.ok() ? (*partition)->Submit(std::move(update), scope)
                        : Future<>::Ready(partition.status());
}

Result<Service::Facts> Service::Inspect(std::string_view device, const ShardName& shard,
                                        std::optional<double> lr) {
  if (lr) PLAIT_RETURN_IF_ERROR(CheckRate(*lr));
  PLAIT_TRY(Partition * partition, impl_->catalog.PartitionOn(device));
  Facts facts = {};
  PLAIT_RETURN_IF_ERROR(partition->With(shard, [&](Shard& found) {
    if (lr) found.config.lr = *lr;
    facts = {found.rows.size(), found.config.lr};
  }));
  return facts;
}

Result<Value> Service::OpenVariable(const std::string& name, std::int64_t identity) {
  return impl_->catalog.OpenVariable(name, identity);
}

std::vector<SharedStats> Service::Stats() { return impl_->catalog.Stats(); }

Result<std::string> Service::Cut(std::string_view request) {
  return Impl::InJson(request, [&](const Json& parsed) {
    return impl_->checkpointer.Cut(parsed, [&](std::uint64_t context, std::uint64_t item) {
      return impl_->has_ended({context, item});
    });
  });
}

Result<std::string> Service::Serve(std::string_view request, std::uint64_t context,
                                   const Value& value) {
  return Impl::InJson(request,
                      [&](const Json& parsed) { return impl_->Answer(parsed, context, value); });
}

void Service::ForgetClient(std::uint64_t context) {
  impl_->checkpointer.ForgetClient(context);
  for (Partition& partition : impl_->catalog.partitions()) partition.ForgetClient(context);
}

}  // namespace plait::table
