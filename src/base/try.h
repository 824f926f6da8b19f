// Unwrapping a Result.
#pragma once

#include <utility>

#include "plait/status.h"

#define PLAIT_JOIN_AGAIN(a, b) a##b
#define PLAIT_JOIN(a, b) PLAIT_JOIN_AGAIN(a, b)

// PLAIT_TRY(const int count, Count()); returns from the enclosing function if there is an error.
// NOLINTBEGIN(bugprone-macro-parentheses): `target` is a declaration.
#define PLAIT_TRY_AS(result, target, ...)   \
  auto result = (__VA_ARGS__);              \
  if (!result.ok()) return result.status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define PLAIT_TRY(target, ...) PLAIT_TRY_AS(PLAIT_JOIN(tried_, __COUNTER__), target, __VA_ARGS__)
