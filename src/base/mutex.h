// The library's mutex, under its short name.
#pragma once

#include "plait/mutex.h"

namespace plait {

using internal::Condition;
using internal::Mutex;
using internal::MutexLock;

}  // namespace plait
