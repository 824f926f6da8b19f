// A real job inside the test process, with a thread for each rank.
#pragma once

#include <functional>
#include <numeric>
#include <thread>

#include "plait/plait.h"
#include "status_matchers.h"

namespace plait {

struct Layout {
  // The devices of each process that the job stands for. Those of one are linked in-process.
  std::vector<int> tasks;
  std::string transport = "auto";

  std::string Name() const {
    std::string name = transport;
    for (const int devices : tasks) name += "_" + std::to_string(devices);
    return name;
  }
  friend void PrintTo(const Layout& layout, std::ostream* out) { *out << layout.Name(); }
};

inline void RunJob(const Layout& layout, const std::function<void(const Group&)>& body) {
  const std::shared_ptr<Store> store = MakeMemoryStore();
  const auto tasks = static_cast<int>(layout.tasks.size());
  std::vector<std::jthread> processes;
  processes.reserve(layout.tasks.size());
  for (int task = 0; task < tasks; ++task) {
    processes.emplace_back([&, task] {
      Result<std::vector<Group>> groups =
          InitDevices(layout.tasks[task], {.timeout = std::chrono::minutes(5),
                                           .store = store,
                                           .rank = task,
                                           .size = tasks,
                                           .transport = layout.transport});
      ASSERT_OK(groups.status());
      // Each rank leaves as soon as it is through, whatever the others are doing.
      std::vector<std::jthread> ranks;
      for (Group& group : *groups)
        ranks.emplace_back([&body, own = std::move(group)] { body(own); });
    });
  }
}

class Jobs : public testing::TestWithParam<Layout> {
 protected:
  static void Run(const std::function<void(const Group&)>& body) { RunJob(GetParam(), body); }
  static int Size() { return std::reduce(GetParam().tasks.begin(), GetParam().tasks.end()); }
};

inline std::string LayoutName(const testing::TestParamInfo<Layout>& test) {
  return test.param.Name();
}

inline int Pattern(int rank, std::size_t i) {
  return static_cast<int>(i % 9973) * (rank + 1) - 7 * rank;
}

inline std::vector<int> PatternOf(int rank, std::size_t count) {
  std::vector<int> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = Pattern(rank, i);
  return values;
}

inline std::vector<int> SumOfPatterns(int size, std::size_t count) {
  std::vector<int> sums(count);
  for (std::size_t i = 0; i < count; ++i) {
    for (int rank = 0; rank < size; ++rank) sums[i] += Pattern(rank, i);
  }
  return sums;
}

}  // namespace plait
