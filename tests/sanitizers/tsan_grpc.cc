// gRPC hands a tag from the thread that starts an operation to the one that takes it from a
// completion queue, through atomics that ThreadSanitizer cannot see. These definitions tell it.

#include <absl/status/status.h>
#include <grpc/grpc.h>

#include "tests/sanitizers/next.h"
#include "tests/sanitizers/tsan_interface.h"

using kvdepot::test::Next;

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  __tsan_release(tag);
  return Next<&grpc_call_start_batch>()(call, ops, nops, tag, reserved);
}

// Not in gRPC's headers. It is how an alarm or a new call gets into a queue.
struct grpc_cq_completion;
void grpc_cq_end_op(grpc_completion_queue* cq, void* tag, absl::Status error,
                    void (*done)(void*, grpc_cq_completion*), void* done_arg,
                    grpc_cq_completion* storage, bool internal) {
  __tsan_release(tag);
  Next<&grpc_cq_end_op>()(cq, tag, std::move(error), done, done_arg, storage, internal);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  const grpc_event event = Next<&grpc_completion_queue_next>()(cq, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE) __tsan_acquire(event.tag);
  return event;
}
