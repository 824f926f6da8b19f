#include "mesh/settings.h"

#include <cstdlib>
#include <map>

#include "status_matchers.h"

namespace plait {
namespace {

template <typename T>
Result<T> With(const std::map<const char*, const char*>& variables) {
  for (const auto& [name, value] : variables) setenv(name, value, 1);
  Result<T> result = T::FromEnvironment();
  for (const auto& [name, value] : variables) unsetenv(name);
  return result;
}

TEST(Settings, AreRead) {
  const Result<Settings> settings = With<Settings>({{"PLAIT_TRANSPORT", "tcp"},
                                                    {"PLAIT_PORTS", "5000-5010"},
                                                    {"PLAIT_PEER_TIMEOUT", "2.5"},
                                                    {"PLAIT_LOG", ""}});
  ASSERT_OK(settings.status());
  EXPECT_EQ(settings->transport, Transport::kTcp);
  EXPECT_EQ(settings->last_port, 5010);
  EXPECT_EQ(settings->peer_timeout, std::chrono::milliseconds(2500));
}

TEST(Settings, ABadValueIsNamedWithTheGoodOnes) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"PLAIT_TRANSPORT", "pigeon", "auto, shm, tcp"},
      {"PLAIT_LOG", "loud", "debug, info"},
      {"PLAIT_PEER_TIMEOUT", "nan", "seconds"},
      {"PLAIT_PEER_TIMEOUT", "-1", "seconds"},
      {"PLAIT_PEER_TIMEOUT", "5s", "seconds"},
      {"PLAIT_PORTS", "9-3", "range"},
      {"PLAIT_PORTS", "70000", "range"},
      {"PLAIT_IFNAME", "nosuch0", "lo"}};
  for (const auto& [name, value, good] : cases) {
    EXPECT_TRUE(FailedWith(With<Settings>({{name, value}}).status(), Code::kInvalidArgument,
                           {name, value, good}));
  }
}

TEST(Placement, NeedsAllFourVariablesOrNone) {
  EXPECT_EQ(With<Placement>({})->size, 1);
  const auto status = [](const std::map<const char*, const char*>& variables) {
    return With<Placement>(variables).status();
  };
  EXPECT_TRUE(
      FailedWith(status({{"RANK", "0"}}), Code::kInvalidArgument, {"WORLD_SIZE is not set"}));
  EXPECT_TRUE(FailedWith(status({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), Code::kInvalidArgument,
                         {"RANK is \"2\"", "0 to 1"}));
  EXPECT_TRUE(FailedWith(status({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "99"}}),
                         Code::kInvalidArgument, {"MASTER_ADDR"}));
}

}  // namespace
}  // namespace plait
