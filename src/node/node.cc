#include "node/node.h"

#include "base/per_process.h"
#include "base/try.h"

namespace plait {
namespace {

struct CurrentNode {
  Mutex mutex;
  std::weak_ptr<Node> node PLAIT_GUARDED_BY(mutex);
};

}  // namespace

Result<std::shared_ptr<Node>> Node::OfThisProcess() {
  auto& current = PerProcess<CurrentNode>();
  const MutexLock lock(current.mutex);
  if (std::shared_ptr<Node> node = current.node.lock()) return node;
  PLAIT_TRY(std::unique_ptr<EventLoop> loop, EventLoop::Create());
  PLAIT_RETURN_IF_ERROR(loop->Start("plait-node"));
  std::shared_ptr<Node> node(new Node(std::move(loop)));
  current.node = node;
  return node;
}

}  // namespace plait
