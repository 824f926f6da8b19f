// A backend's life: joining, ending, and the groups that come from it.

#include <pybind11/pybind11.h>

#include <algorithm>
#include <random>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "backend.h"
#include "joining.h"

namespace plait::c10d_adapter {
namespace {

std::string DrawHandle() {
  std::random_device random;
  return c10::str("plait-", random(), "-", random(), "-", random());
}

}  // namespace

Backend::Backend(Origin origin, int rank, int size, std::chrono::milliseconds timeout)
    : c10d::Backend(rank, size),
      origin_(std::move(origin)),
      handle_(DrawHandle()),
      options_(c10::make_intrusive<Options>("plait", timeout)) {}

std::shared_ptr<Session> Backend::current() const {
  const internal::MutexLock lock(mutex_);
  return session_;
}

std::shared_ptr<Session> Backend::session() const {
  if (auto live = current()) return live;
  throw StatusError(
      {Code::kFailedPrecondition, "the group has no members until it is reconfigured"});
}

void Backend::Join() {
  Adopt(JoinThrough(origin_.store, "join",
                    {.timeout = ToDuration(options_->timeout),
                     .rank = rank_,
                     .size = size_,
                     .name = origin_.name,
                     .global_rank = origin_.global_rank,
                     .whole_job = origin_.name == "world"}));
}

c10::intrusive_ptr<Backend> Backend::JoinJob(const std::optional<std::string>& address,
                                             std::string alias, std::chrono::milliseconds timeout) {
  const python::WithoutGil released;
  const python::Joining joining;
  const InitOptions options = {.timeout = ToDuration(timeout),
                               .interrupted = python::Joining::GroupInterrupted};
  const auto open = [&](const Group& group) {
    auto backend = c10::make_intrusive<Backend>(
        Origin{nullptr, "world", std::move(alias), group.global_ranks()[group.rank()]},
        group.rank(), group.size(), timeout);
    backend->Adopt(group);
    return backend;
  };
  if (address) {
    const Result<Group> group = plait::Join(*address, options);
    ThrowIfFailed(group.status());
    return open(*group);
  }
  const Result<std::optional<Group>> group = Rejoin(options);
  ThrowIfFailed(group.status());
  const std::optional<Group>& joined = *group;
  return joined ? open(*joined) : nullptr;
}

void Backend::JoinWithin(const Backend& parent, const std::vector<int>& ranks) {
  const python::WithoutGil released;
  const python::Joining joining;
  const Result<Group> subgroup =
      parent.group().Subgroup(ranks, {origin_.name, ToDuration(options_->timeout)});
  ThrowIfFailed(subgroup.status());
  Adopt(*subgroup);
}

void Backend::Adopt(const Group& group) {
  auto opened = Session::Open(group, origin_.alias, [hooks = abort_hooks_] {
    internal::MutexLock lock(hooks->mutex);
    const auto all = hooks->by_id;
    lock.unlock();
    for (const auto& [id, hook] : all) {
      try {
        hook();
      } catch (const std::exception& error) {
        LOG(WARNING) << "an abort hook failed: " << error.what();
      }
    }
  });
  const internal::MutexLock lock(mutex_);
  session_.swap(opened);
}

c10::intrusive_ptr<Backend> Backend::CarryOn(std::optional<std::chrono::milliseconds> timeout,
                                             bool world) {
  const python::WithoutGil released;
  if (world) {
    const Status cause = group().failure();
    Session::CloseAll(
        c10::str("it is shrinking the world", cause.ok() ? "" : ", since ", cause.message()),
        session().get());
  }
  const Result<Group> shrunk =
      group().Shrink({.timeout = ToDuration(timeout.value_or(options_->timeout))});
  ThrowIfFailed(shrunk.status());
  return Heir(*shrunk);
}

c10::intrusive_ptr<Backend> Backend::Grow(std::optional<std::chrono::milliseconds> timeout) {
  const python::WithoutGil released;
  const Result<Group> grown =
      group().Grow({.timeout = ToDuration(timeout.value_or(options_->timeout))});
  if (!grown.ok()) session()->NoteFailure();
  ThrowIfFailed(grown.status());
  if (*grown == group()) return nullptr;
  Session::CloseAll("it has grown the world", session().get());
  return Heir(*grown);
}

c10::intrusive_ptr<Backend> Backend::Heir(const Group& group) const {
  auto heir = c10::make_intrusive<Backend>(origin_, group.rank(), group.size(), options_->timeout);
  heir->Adopt(group);
  return heir;
}

std::string Backend::address() const {
  const python::WithoutGil released;
  const Result<std::string> address = group().address();
  ThrowIfFailed(address.status());
  return *address;
}

void Backend::abort() {
  const python::WithoutGil released;
  if (const auto live = current()) {
    live->group().Abort("");
    live->NoteFailure();
  }
}

void Backend::shutdown() {
  std::string reason;
  if (Py_IsInitialized() != 0) {
    const pybind11::gil_scoped_acquire gil;
    reason =
        pybind11::module_::import("plait._exit").attr("reason_in_flight")().cast<std::string>();
  }
  if (const auto live = current()) live->Close(reason, true);
  ThrowIfFailed({});
}

c10d::ErrorType Backend::getError() {
  const python::WithoutGil released;
  const Code code = current() ? group().failure().code() : Code::kOk;
  if (code == Code::kOk) return c10d::ErrorType::SUCCESS;
  return code == Code::kDeadlineExceeded ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

c10::intrusive_ptr<Backend> Backend::Offspring(const StorePtr& store, const std::string& label,
                                               int rank, int size,
                                               const c10::intrusive_ptr<Options>& options) const {
  Origin origin = origin_;
  origin.store = c10::make_intrusive<c10d::PrefixStore>(label, store);
  if (options && !options->group_name.empty()) origin.name = options->group_name;
  return c10::make_intrusive<Backend>(origin, rank, size, (options ? options : options_)->timeout);
}

Backend::Ptr Backend::split(const StorePtr& store, const std::vector<int>& ranks,
                            const c10::intrusive_ptr<Options>& options) {
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  auto backend =
      Offspring(store, c10::str("split/", ranks[0], "/", ranks.size()),
                static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()), options);
  backend->JoinWithin(*this, ranks);
  return backend;
}

Backend::Ptr Backend::merge(const StorePtr& store, const c10::intrusive_ptr<Options>& options,
                            const int& rank, const int& size) {
  auto backend = Offspring(store, "merge", rank, size, options);
  backend->Join();
  return backend;
}

#if PLAIT_TORCH_SINCE(2, 10)
// Unlike in CarryOn, the caller says who stays, and they meet through the store, for new links.
Backend::Ptr Backend::shrink(const std::vector<std::int64_t>& excluded, int /*flags*/,
                             const c10::intrusive_ptr<Options>& options) {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (std::ranges::count(excluded, rank) == 0) ranks.push_back(rank);
  }
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) ThrowInvalid("a rank that is excluded must not shrink the group");
  auto backend =
      Offspring(origin_.store, c10::str("shrink/", c10::Join(",", excluded)),
                static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()), options);
  backend->Join();
  return backend;
}
#endif

#ifdef C10D_BACKEND_HAS_RECONFIGURE
Backend::WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& options) {
  auto handles = std::visit([](const auto& all) { return std::vector(all.begin(), all.end()); },
                            options.handles);
  if (!std::holds_alternative<decltype(handles)>(options.handles)) std::ranges::sort(handles);
  if (std::ranges::count(handles, handle_) != 1) {
    ThrowInvalid("the handles must have this rank's own, and only once");
  }
  if (const auto live = current()) live->Close("it has reconfigured the group");
  reconfigured_ = true;
  rank_ = static_cast<int>(std::ranges::find(handles, handle_) - handles.begin());
  size_ = static_cast<int>(handles.size());
  Adopt(JoinThrough(origin_.store, c10::str("reconfigure/", options.uuid),
                    {.timeout = ToDuration(options.timeout.value_or(options_->timeout)),
                     .rank = rank_,
                     .size = size_,
                     .name = origin_.name,
                     .global_rank = origin_.global_rank}));
  auto work = c10::make_intrusive<Work>(*session(), c10d::OpType::UNKNOWN, "reconfigure", Tensors(),
                                        Tensors());
  work->Settle({});
  return work;
}
#endif

#ifdef C10D_BACKEND_HAS_HOOKS
void Backend::registerAbortHook(std::int64_t id, c10d::AbortHook hook) {
  const internal::MutexLock lock(abort_hooks_->mutex);
  abort_hooks_->by_id[id] = std::move(hook);
}

void Backend::unregisterAbortHook(std::int64_t id) {
  const internal::MutexLock lock(abort_hooks_->mutex);
  abort_hooks_->by_id.erase(id);
}
#endif

}  // namespace plait::c10d_adapter
