// What every accelerator refuses, before it runs any of a batch.
#pragma once

#include "plait/accelerator.h"

namespace plait {

Status CheckBatch(const Batch& batch);

}  // namespace plait
