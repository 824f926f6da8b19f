#include "collective/subgroup.h"

#include <algorithm>

#include "base/try.h"
#include "base/wording.h"

namespace plait {
namespace {

Status CheckRanks(const GroupState& parent, const std::vector<int>& ranks) {
  std::vector<bool> listed(parent.size());
  for (const int rank : ranks) {
    if (rank < 0 || rank >= parent.size())
      return Invalid("rank {} is out of range in a group of {}", rank, parent.size());
    if (listed[rank]) return Invalid("rank {} is listed twice", rank);
    listed[rank] = true;
  }
  if (!listed[parent.rank]) return Invalid("rank {} made the call, but is not listed", parent.rank);
  return {};
}

Status InMaking(const Status& cause, std::string_view name) {
  return cause.WithContext(fmt::format("making group \"{}\" failed", name));
}

// The other ranks must not wait for one that has given up.
Result<Group> GreetUnlessFailed(std::shared_ptr<Group::Impl> member, Status status) {
  const CallOptions defaults;
  GroupState& group = member->group();
  if (status.ok())
    status = member->engine().Run(group, {.kind = Collective::kBarrier, .options = &defaults});
  if (status.ok()) return Group(std::move(member));
  member->Close(status.message());
  return InMaking(status, group.name);
}

}  // namespace

Result<Group> MakeSubgroup(Member& parent, const std::vector<int>& ranks,
                           const SubgroupOptions& options) {
  const GroupState& group = parent.group();
  const std::string name = options.name.empty() ? group.name + "/subgroup" : options.name;
  const Duration timeout = options.timeout.value_or(group.timeout);
  const Status valid = timeout > Duration::zero() ? CheckRanks(group, ranks)
                                                  : Invalid("the timeout must be above zero");
  if (!valid.ok()) return InMaking(valid, name);
  Result<std::shared_ptr<Group::Impl>> member = parent.AddSubgroup(name, ranks, timeout);
  if (!member.ok()) return InMaking(member.status(), name);
  return GreetUnlessFailed(*std::move(member), {});
}

Result<std::optional<Group>> SplitGroup(const Group& handle, Member& parent, int color, int order) {
  struct SplitKey {
    int color;
    int order;
  };
  const std::array own = {SplitKey{color, order}};
  std::vector<SplitKey> keys(handle.size());
  Tensor key = Tensor::Of(own);
  Tensor all = Tensor::Of(keys);
  for (Tensor* tensor : {&key, &all}) tensor->set_type_name("the colours of a split");
  PLAIT_RETURN_IF_ERROR(handle.AllGather(key, all));
  // That call may have failed on other ranks alone. The barrier says so, before any waits for them
  // in a group that they will not make.
  if (color < 0) {
    PLAIT_RETURN_IF_ERROR(handle.Barrier());
    return std::optional<Group>();
  }

  std::vector<int> ranks;
  for (int rank = 0; rank < handle.size(); ++rank) {
    if (keys[rank].color == color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return keys[rank].order; });
  PLAIT_TRY(std::shared_ptr<Group::Impl> member,
            parent.AddSubgroup(fmt::format("{}/{}", handle.name(), color), ranks,
                               parent.group().timeout));
  PLAIT_TRY(Group group, GreetUnlessFailed(std::move(member), handle.Barrier()));
  return std::optional(std::move(group));
}

}  // namespace plait
