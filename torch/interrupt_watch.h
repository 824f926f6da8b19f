// Ctrl-C for a thread that waits inside PyTorch.
//
// DistributedDataParallel waits for its buckets on a condition variable, where no signal handler of
// Python's can run. So if a collective outlasts a SIGINT, a thread of the adapter's aborts its
// group.
#pragma once

namespace plait::c10d_adapter {

// Call it with the GIL, and only while SIGINT raises KeyboardInterrupt. It goes in front of that
// handler, and so is gone as soon as the program sets another.
void WatchForInterrupts();

}  // namespace plait::c10d_adapter
