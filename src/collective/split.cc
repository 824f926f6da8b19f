#include "collective/split.h"

#include <algorithm>
#include <map>

#include "base/wire.h"
#include "bootstrap/bootstrap.h"

namespace plait {
namespace {

// The store of a start-up whose ranks all belong to a parent group. Each round of start-up is one
// all-gather there, in which ranks of every colour take part, be it with nothing to say.
class ParentStore final : public Store {
 public:
  ParentStore(const Group& parent, std::vector<int> members)
      : parent_(parent), members_(std::move(members)) {}

  Status Set(const std::string& key, const std::string& value) override {
    ++rounds_;
    const std::string own = WireWriter().PutString(key).PutString(value).bytes();
    std::vector<std::size_t> sizes(parent_.size());
    const std::array own_size = {own.size()};
    PLAIT_RETURN_IF_ERROR(parent_.AllGather(Tensor::Of(own_size), Tensor::Of(sizes)));
    std::vector<std::string> posts;
    std::vector<Tensor> parts;
    posts.reserve(sizes.size());
    parts.reserve(sizes.size());
    for (const std::size_t size : sizes)
      parts.push_back(Tensor::Of(posts.emplace_back(size, '\0')));
    PLAIT_RETURN_IF_ERROR(parent_.AllGather(Tensor::Of(own), std::move(parts)));
    for (const int member : members_) {
      WireReader reader(posts[member]);
      const std::string_view posted_key = reader.GetString();
      entries_.emplace(posted_key, reader.GetString());
    }
    return {};
  }

  Result<std::optional<std::string>> Get(const std::string& key) override {
    if (const auto entry = entries_.find(key); entry != entries_.end())
      return std::optional(entry->second);
    return Status(Code::kPeerFailed, "another rank of the new group could not start");
  }

  Status SitOutRemainingRounds() {
    while (rounds_ < kBootstrapRounds) PLAIT_RETURN_IF_ERROR(Set("", ""));
    return {};
  }

 private:
  const Group& parent_;
  const std::vector<int> members_;
  int rounds_ = 0;
  std::map<std::string, std::string> entries_;
};

}  // namespace

Result<std::optional<Group>> SplitGroup(const Group& parent, InitOptions options, int color,
                                        int order) {
  struct Wish {
    int color;
    int order;
  };
  const std::array own = {Wish{color, order}};
  std::vector<Wish> wishes(parent.size());
  Tensor wish = Tensor::Of(own);
  Tensor all = Tensor::Of(wishes);
  for (Tensor* tensor : {&wish, &all}) tensor->set_type_name("the colours of a split");
  PLAIT_RETURN_IF_ERROR(parent.AllGather(wish, all));

  std::vector<int> members;
  for (int rank = 0; color >= 0 && rank < parent.size(); ++rank) {
    if (wishes[rank].color == color) members.push_back(rank);
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return wishes[rank].order; });
  const auto store = std::make_shared<ParentStore>(parent, members);
  std::optional<Result<Group>> joined;
  if (color >= 0) {
    options.store = store;
    options.rank = static_cast<int>(std::ranges::find(members, parent.rank()) - members.begin());
    options.size = static_cast<int>(members.size());
    options.name = fmt::format("{}/{}", parent.name(), color);
    joined = Init(options);
  }
  PLAIT_RETURN_IF_ERROR(store->SitOutRemainingRounds());
  if (!joined) return std::optional<Group>();
  if (!joined->ok()) return joined->status();
  return std::optional(**joined);
}

}  // namespace plait
