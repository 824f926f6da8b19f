// What one rank can check of a call by itself.
#pragma once

#include "collective/call.h"

namespace plait {

Status Validate(const Call& call, int rank, int size);
// The part of that which needs only the kind and the options.
Status ValidateOptions(const Call& call);

}  // namespace plait
