#include "transport/interfaces.h"

#include "status_matchers.h"

namespace plait {
namespace {

Result<std::vector<Interface>> Select(std::string_view list) {
  return SelectInterfaces("PLAIT_IFNAME", list,
                          {{"lo", "127.0.0.1"},
                           {"eth1", "192.0.2.1"},
                           {"eth10", "192.0.2.10"},
                           {"docker0", "198.51.100.1"},
                           {"ib0", "203.0.113.1"}});
}

TEST(Interfaces, AreChosenByNamePrefixAndExclusion) {
  const std::vector<std::pair<const char*, const char*>> cases = {{"eth1", "eth1 "},
                                                                  {"eth", "eth1 eth10 "},
                                                                  {"ib, eth1", "ib0 eth1 "},
                                                                  {"ib,nosuch", "ib0 "},
                                                                  {"^docker", "lo eth1 eth10 ib0 "},
                                                                  {"^docker,lo", "eth1 eth10 ib0 "},
                                                                  {"^eth,^ib", "lo docker0 "},
                                                                  {"eth,^eth1", "eth10 "}};
  for (const auto& [list, expected] : cases) {
    const Result<std::vector<Interface>> chosen = Select(list);
    std::string names;
    for (const Interface& it : *chosen) names += it.name + " ";
    EXPECT_EQ(names, expected) << list;
  }
}

TEST(Interfaces, AListThatLeavesNoneShowsWhatExists) {
  for (const char* list : {"wlan", ",", "eth,^e"}) {
    EXPECT_TRUE(FailedWith(Select(list).status(), Code::kInvalidArgument,
                           {"PLAIT_IFNAME", list, "ib0 (203.0.113.1)"}));
  }
}

TEST(Interfaces, LoopbackIsNoAddressForOtherHosts) {
  EXPECT_EQ(*OutwardHost(*Select("^eth,docker"), ""), "203.0.113.1");
  EXPECT_TRUE(
      FailedWith(OutwardHost(*Select("lo"), "").status(), Code::kUnavailable, {"only loopback"}));
}

}  // namespace
}  // namespace plait
