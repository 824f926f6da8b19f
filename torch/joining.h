// Starting a group through one of PyTorch's stores.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "plait/init.h"

namespace plait::c10d_adapter {

// A store and a label may be used again, if by all ranks. It throws StatusError.
Group JoinThrough(const c10::intrusive_ptr<c10d::Store>& store, const std::string& label,
                  InitOptions options);

}  // namespace plait::c10d_adapter
