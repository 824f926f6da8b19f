// Reporting that memory has run out takes memory too, so some is set aside. Thread-safe.
#pragma once

#include <string_view>

#include "plait/status.h"

namespace plait {

// It is never touched. This does nothing if it is there already, or cannot be had.
void SetMemoryAside();

// Gives that memory back. "there is no memory for <purpose>".
[[gnu::cold]] Status OutOfMemory(std::string_view purpose);

}  // namespace plait
