#pragma once

#include <absl/container/flat_hash_set.h>
#include <absl/synchronization/notification.h>

#include "common/limits.h"
#include "common/thread_pool.h"
#include "common/unique_fd.h"
#include "kvdepot/v1/tier_helper.grpc.pb.h"
#include "server/tiers/backoff.h"
#include "server/tiers/meter.h"
#include "server/tiers/pool.h"

namespace kvdepot::tiers::helper {

// The daemon's connection to a helper, and the buffer that they share. It connects when it is used,
// and again after the helper has gone. Thread-safe.
//
// Each call has a slot of the buffer, and a thread. A caller may stop waiting at any time, but the
// slot stays taken until the helper has answered, so a slow helper cannot disturb a later call.
class Link {
 public:
  // Small calls have slots of their own, so that they never wait for large ones.
  static constexpr size_t kSlotsOfEachSize = 8;
  static constexpr uint64_t kSmallSlotBytes = 256 * kKiB;
  static constexpr uint64_t kLargeSlotBytes = 16 * kMiB + 64 * kKiB;
  static constexpr uint64_t kBufferBytes = kSlotsOfEachSize * (kSmallSlotBytes + kLargeSlotBytes);

  struct Slot {
    uint64_t offset = 0;  // In the buffer.
    std::span<std::byte> bytes;
  };
  template <typename Response>
  struct Call {
    Pool<Slot>::Loan slot;
    absl::Notification ended;
    absl::Status status;
    Response response;
  };
  template <typename Request, typename Response>
  using Method = grpc::Status (v1::TierHelper::Stub::*)(grpc::ClientContext*, const Request&,
                                                        Response*);

  // The meter must outlive it.
  Link(std::string socket, std::string record_prefix, Meter& meter);
  ~Link();

  // Null if none is free in time. Requires that a large slot has room for `bytes`.
  Pool<Slot>::Loan Borrow(uint64_t bytes, absl::Time deadline) {
    return (bytes <= kSmallSlotBytes ? small_slots_ : large_slots_).Borrow(deadline);
  }

  template <typename Request, typename Response>
  std::shared_ptr<const Call<Response>> Start(Method<Request, Response> method, Request request,
                                              Pool<Slot>::Loan slot) {
    const auto call = std::make_shared<Call<Response>>();
    call->slot = std::move(slot);
    threads_.Post([this, call, method, request = std::move(request)]() mutable {
      call->status = Run([&](const Session& session, grpc::ClientContext& context) {
        if constexpr (requires { request.buffer(); }) request.set_buffer(session.buffer_id);
        return std::invoke(method, session.stub, &context, request, &call->response);
      });
      call->ended.Notify();
    });
    return call;
  }

  // Counts a fault, and makes all calls fail at once for a while. Returns the error to pass on.
  absl::Status Fail(const absl::Status& cause);

  bool reachable() const { return description().has_value() && !backoff_.failing(); }
  bool wants_packs() const {
    const absl::MutexLock lock(&mutex_);
    return description_ && description_->wants_packs();
  }
  // What the helper said when it was last connected to.
  std::optional<v1::DescribeStoreResponse> description() const;

 private:
  struct Session {
    UniqueFd buffer_socket;
    std::string buffer_id;
    std::unique_ptr<v1::TierHelper::Stub> stub;
  };
  using Rpc = absl::FunctionRef<grpc::Status(const Session&, grpc::ClientContext&)>;

  absl::Status Run(Rpc rpc);
  absl::StatusOr<std::shared_ptr<Session>> Connect();
  absl::Status ShareBuffer(Session& session) const;
  // So that the destructor can cancel it.
  absl::Status RunCancellably(const Session& session, Rpc rpc);

  const std::string socket_;
  const std::string record_prefix_;
  Meter& meter_;
  UniqueFd buffer_file_;
  std::shared_ptr<std::byte> buffer_;
  Pool<Slot> small_slots_;
  Pool<Slot> large_slots_;
  Backoff backoff_;

  absl::Mutex connecting_;  // Before `mutex_`.
  mutable absl::Mutex mutex_;
  std::shared_ptr<Session> session_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::DescribeStoreResponse> description_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_fault_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<grpc::ClientContext*> running_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  ThreadPool threads_{"tier-helper", 2 * kSlotsOfEachSize};  // Last, so that they are joined first.
};

// A helper's own words, made fit for a log or a terminal.
std::string WordsOfHelper(const std::string& text);

}  // namespace kvdepot::tiers::helper
