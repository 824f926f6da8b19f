#include "base/number.h"

#include <gtest/gtest.h>

namespace plait {
namespace {

TEST(Number, SizesAreReadAsPeopleTypeThem) {
  for (const char* text :
       {"1610612736", "1.5G", " 1.5 g\n", "1.5GiB", "1536mb", "1572864K", "1610612736B"}) {
    EXPECT_EQ(ParseBytes(text), 3U << 29) << text;
  }
  EXPECT_EQ(ParseBytes("4e9"), 4'000'000'000);
  EXPECT_EQ(ParseBytes("010"), 10U);
  for (const char* text :
       {"", "G", "-1G", "1.5", "1,5G", "4 GG", "4i", "nan", "inf", "8E", "4G 4"}) {
    EXPECT_EQ(ParseBytes(text), std::nullopt) << text;
  }
}

TEST(Number, TimesAreReadAsPeopleTypeThem) {
  for (const char* text :
       {"90", "90s", " 90 S ", "90000ms", "1.5m", "1.5 Min", "90 seconds", "0.025h"}) {
    EXPECT_DOUBLE_EQ(ParseSeconds(text).value_or(0), 90) << text;
  }
  for (const char* text : {"", "s", "-1s", "1m30s", "90ss", "nan", "1,5s", "soon"}) {
    EXPECT_EQ(ParseSeconds(text), std::nullopt) << text;
  }
}

}  // namespace
}  // namespace plait
