#include "node/settings.h"

#include "node/variables.h"
#include "status_matchers.h"

namespace plait {
namespace {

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
      {"PLAIT_PEER_TIMEOUT", "5 moons", "30s"},
      {"PLAIT_PORTS", "9-3", "range"},
      {"PLAIT_PORTS", "70000", "range"},
      {"PLAIT_THREADS", "99", "1 to 8"},
      {"PLAIT_IFNAME", "nosuch0", "lo"}};
  for (const auto& [name, value, good] : cases) {
    EXPECT_TRUE(FailedWith(With<Settings>({{name, value}}).status(), Code::kInvalidArgument,
                           {name, value, good}));
  }
}

}  // namespace
}  // namespace plait
