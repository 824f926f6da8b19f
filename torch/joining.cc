#include "joining.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "errors.h"
#include "interpreter.h"
#include "work.h"

namespace plait::c10d_adapter {
namespace {

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  Status Set(const std::string& key, const std::string& value) override {
    try {
      store_->set(key, value);
      return {};
    } catch (const std::exception& error) {
      return Failure(error);
    }
  }

  Result<std::optional<std::string>> Get(const std::string& key) override {
    try {
      return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
    } catch (const std::exception& error) {
      return Failure(error);
    }
  }

 private:
  static Status Failure(const std::exception& error) {
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    return {Code::kUnavailable,
            c10::str("PyTorch's store, which rank 0 or the launcher keeps, failed: ",
                     own != nullptr ? own->what_without_backtrace() : error.what())};
  }

  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace

Group JoinThrough(const c10::intrusive_ptr<c10d::Store>& store, const std::string& label,
                  InitOptions options) {
  const python::WithoutGil released;
  // A store outlives its groups, and a name comes back after destroy_process_group.
  const auto visit = store->add(c10::str("plait/", label, "/visits/", options.rank), 1);
  options.store = std::make_shared<TorchStore>(
      c10::make_intrusive<c10d::PrefixStore>(c10::str(label, "/", visit), store));
  c10::intrusive_ptr<c10d::Store> base = store;
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(base.get())) {
    base = prefixed->getUnderlyingNonPrefixStore();
  }
  if (const auto* tcp = dynamic_cast<c10d::TCPStore*>(base.get()))
    options.store_host = tcp->getHost();
  options.interrupted = python::Joining::GroupInterrupted;
  const python::Joining joining;
  const Result<Group> group = Init(options);
  ThrowIfFailed(group.status());
  return *group;
}

}  // namespace plait::c10d_adapter
