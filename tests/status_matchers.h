// Assertions on a Status that print it when they fail.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>

#include "plait/status.h"

namespace plait {

inline testing::AssertionResult Succeeded(const Status& status) {
  return status.ok() ? testing::AssertionSuccess()
                     : testing::AssertionFailure() << status.ToString();
}

inline testing::AssertionResult FailedWith(const Status& status, Code code,
                                           std::initializer_list<std::string_view> words = {}) {
  if (status.code() != code) {
    return testing::AssertionFailure()
           << "expected " << Name(code) << ", got " << status.ToString();
  }
  for (const std::string_view word : words) {
    if (status.message().find(word) == std::string_view::npos) {
      return testing::AssertionFailure() << "no \"" << word << "\" in: " << status.message();
    }
  }
  return testing::AssertionSuccess();
}

inline std::vector<int> RanksOf(const Status& status) {
  return {status.ranks().begin(), status.ranks().end()};
}

}  // namespace plait

#define EXPECT_OK(status) EXPECT_TRUE(::plait::Succeeded(status))
#define ASSERT_OK(status) ASSERT_TRUE(::plait::Succeeded(status))
