// A child of `fork` has copies of its parent's clients, but none of their threads, and gRPC's state
// as those threads left it. It also shares the parent's control blocks. So it must touch no client
// or operation, and can make no new one.

#pragma once

#include <absl/status/status.h>

namespace kvdepot::client {

// Fails in a process that was forked while gRPC was in use, some time after the first call of this.
absl::Status CheckNotForked();

}  // namespace kvdepot::client
