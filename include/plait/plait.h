// The API of plait::core. A good order to read it in: init.h, group.h, tensor.h, status.h and
// future.h; then, for workers, cluster.h, function.h, table.h and kernel.h; for GPUs,
// accelerator.h. plait::rpc adds rpc.h.
#pragma once

#include "plait/accelerator.h"
#include "plait/call_options.h"
#include "plait/cancellation.h"
#include "plait/cluster.h"
#include "plait/cluster_spec.h"
#include "plait/dtype.h"
#include "plait/future.h"
#include "plait/group.h"
#include "plait/init.h"
#include "plait/parts.h"
#include "plait/status.h"
#include "plait/store.h"
#include "plait/table.h"
#include "plait/tensor.h"

namespace plait {

// The library's release, such as "0.1.0".
std::string_view Version();

}  // namespace plait
