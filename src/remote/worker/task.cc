#include "remote/worker/task.h"

namespace plait::eager {

bool Turns::Claim(const TaskPtr& task, bool writes) {
  if (!waiting_.empty() || !Free(writes)) {
    waiting_.emplace(task->item.id, std::pair(task, writes));
    return false;
  }
  ++holders_;
  written_ = writes;
  return true;
}

void Task::Empty() {
  item.body = Wait();
  inputs.clear();
  outputs.clear();
  claims.clear();
  table.reset();
  abort = nullptr;
}

void Turns::Leave(std::uint64_t id, const std::function<void(const TaskPtr&)>& grant) {
  if (waiting_.erase(id) == 0) --holders_;
  while (!waiting_.empty() && Free(waiting_.begin()->second.second)) {
    const auto next = waiting_.extract(waiting_.begin());
    ++holders_;
    written_ = next.mapped().second;
    grant(next.mapped().first);
  }
}

}  // namespace plait::eager
