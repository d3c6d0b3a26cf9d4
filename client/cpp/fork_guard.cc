#include "client/cpp/fork_guard.h"

#include <grpc/grpc.h>
#include <pthread.h>

namespace kvdepot::client {
namespace {

struct ForkWatcher {
  // Only the parent can ask gRPC: in the child, a thread that is gone may hold gRPC's lock.
  static void Before() { grpc_was_in_use = inherited_grpc || grpc_is_initialized() != 0; }
  static void InChild() { inherited_grpc = grpc_was_in_use; }

  ForkWatcher() { pthread_atfork(Before, nullptr, InChild); }

  static inline thread_local bool grpc_was_in_use = false;
  static inline bool inherited_grpc = false;
};

}  // namespace

absl::Status CheckNotForked() {
  static const ForkWatcher kWatcher;
  if (!ForkWatcher::inherited_grpc) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was forked while a kvdepot client was open, so it can use none; fork before "
      "making the first client, or start the process with `spawn`");
}

}  // namespace kvdepot::client
