#include "kvdepot/client.h"

#include "client/cpp/connection.h"
#include "client/cpp/fork_guard.h"
#include "client/cpp/operation_state.h"
#include "common/hash.h"
#include "common/limits.h"
#include "common/sockets.h"
#include "common/status.h"

namespace kvdepot {
namespace {

using client::Link;
using client::OperationState;
using Stub = v1::Cache::Stub;

// A live daemon ends a transfer at its timeout, and says why. This is how long we wait for that.
constexpr auto kAnswerGrace = std::chrono::milliseconds(250);
constexpr auto kProbeTimeout = std::chrono::hours(24);

absl::Status CheckTimeout(const char* field, std::chrono::milliseconds timeout) {
  if (timeout.count() >= 1 && timeout.count() <= limits::kTimeoutMs) return absl::OkStatus();
  return InvalidArgument("{} must be from 1 to {} ms", field, limits::kTimeoutMs);
}

absl::Status CheckKeysOf(const StoreRequest& request) {
  if (request.keys_from > 0 && request.keys_from >= request.first_chunk) {
    return InvalidArgument("keys_from is {}, and first_chunk {}; give the key before the first too",
                           request.keys_from, request.first_chunk);
  }
  if (request.first_chunk <= request.keys_from + request.keys.size()) return absl::OkStatus();
  return InvalidArgument("first_chunk is {}, past the {} keys; give them from the prompt's start",
                         request.first_chunk, request.keys_from + request.keys.size());
}

Hit HitOf(const absl::StatusOr<v1::LookupResponse>& response) {
  if (!response.ok()) return {.status = response.status()};
  if (!response->absent_ranks().empty()) {
    return {.status = absl::UnavailableError(
                fmt::format("rank {} of the instance is not attached", response->absent_ranks(0)))};
  }
  return {.chunks = response->hit_chunks(),
          .lease = response->lease(),
          .shared_chunks = response->shared_chunks()};
}

Outcome OutcomeOf(const v1::LoadResponse& response) {
  const v1::LoadResponse::Failure& failure = response.failure();
  return {.status = {static_cast<absl::StatusCode>(failure.code()), failure.message()},
          .bytes = response.bytes(),
          .unfilled_chunks = {failure.unfilled_chunks().begin(), failure.unfilled_chunks().end()}};
}

Outcome OutcomeOf(const v1::StoreResponse& response) {
  return {.bytes = response.bytes(),
          .stored_objects = response.stored_objects(),
          .present_objects = response.present_objects(),
          .skipped_objects = response.skipped_objects(),
          .shed_objects = response.shed_objects()};
}

void Fill(v1::Addresses::List& list, std::span<const int64_t> values) {
  list.mutable_values()->Add(values.begin(), values.end());
}

// Puts the ordering point that `after` is about to mark behind the end of a load.
absl::Status OrderAfter(OperationState& load, std::optional<CUstream_st*> after) {
  if (after) return load.EnqueueWait(ControlEntry::kAllLayers, *after);
  if (load.Poll()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "depends_on names a load that has not ended; wait for its last layer, or set `after`");
}

}  // namespace

class Client::Impl {
 public:
  Impl(const ClientOptions& options, client::Registration registration)
      : lookup_timeout_(options.lookup_timeout),
        registration_(std::move(registration)),
        connection_(options.socket.empty() ? DefaultSocketPath() : options.socket, registration_,
                    calls_) {}

  const client::Connection& connection() const { return connection_; }
  uint32_t chunk_tokens() const { return registration_.chunk_tokens(); }

  absl::Status Lookup(std::span<const Key> keys, bool second_try,
                      const std::shared_ptr<std::promise<Hit>>& hit) {
    KVD_ASSIGN_OR_RETURN(const std::shared_ptr<Link> link, ResponsiveLink());
    v1::LookupRequest request;
    request.set_attachment(link->attachment);
    request.set_keys(std::string(BytesOf(keys)));
    request.set_second_try(second_try);
    calls_.Start(*link->stub, &Stub::AsyncLookup, request, lookup_timeout_,
                 [&calls = calls_, link, hit](const absl::StatusOr<v1::LookupResponse>& response) {
                   if (absl::IsDeadlineExceeded(response.status())) MarkStalled(calls, link);
                   hit->set_value(HitOf(response));
                 });
    return absl::OkStatus();
  }

  absl::Status Release(uint64_t lease, bool this_rank_only) {
    KVD_ASSIGN_OR_RETURN(const std::shared_ptr<Link> link, ResponsiveLink());
    v1::ReleaseRequest request;
    request.set_attachment(link->attachment);
    request.set_lease(lease);
    request.set_this_rank_only(this_rank_only);
    calls_.Start(*link->stub, &Stub::AsyncRelease, request,
                 std::chrono::milliseconds(limits::kDefaultTimeoutMs),
                 [](const auto& /*response*/) {});
    return absl::OkStatus();
  }

  // Fills in `message.transfer` from a LoadRequest or StoreRequest, and sends it. It depends on
  // `loads`.
  template <typename Request, typename Message, typename Response>
  absl::Status Send(const Request& request, std::span<const Key> keys, Message message,
                    client::Calls::Method<Message, Response> method,
                    const std::shared_ptr<OperationState>& state,
                    std::span<const Operation> loads = {}) {
    KVD_RETURN_IF_ERROR(CheckTimeout("timeout", request.timeout));
    KVD_ASSIGN_OR_RETURN(const std::shared_ptr<Link> link, ResponsiveLink());
    v1::Transfer& transfer = *message.mutable_transfer();
    transfer.set_attachment(link->attachment);
    transfer.set_keys(std::string(BytesOf(keys)));
    transfer.set_timeout_ms(static_cast<uint32_t>(request.timeout.count()));
    for (const Addresses& addresses : request.addresses) {
      KVD_RETURN_IF_ERROR(Describe(addresses, keys.size(), *transfer.add_addresses()));
    }

    for (const Operation& load : loads)
      KVD_RETURN_IF_ERROR(OrderAfter(*load.state_, request.after));
    const std::shared_ptr<client::ControlBlock>& block = registration_.control_block();
    KVD_ASSIGN_OR_RETURN(const auto turn, block->Open(link->daemon, request.after));
    transfer.mutable_control()->set_entry(turn.entry);
    transfer.mutable_control()->set_serial(turn.serial);
    transfer.mutable_control()->set_wait_for_ready(request.after.has_value());
    state->Bind(block, turn, link->daemon);
    for (const Operation& load : loads) KVD_RETURN_IF_ERROR(load.state_->AddDependent(state));
    state->SetCall(calls_.Start(*link->stub, method, message, request.timeout + kAnswerGrace,
                                [state](const absl::StatusOr<Response>& response) {
                                  if (!response.ok()) return state->Fail(response.status());
                                  state->Complete(OutcomeOf(*response));
                                }));
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::shared_ptr<Link>> ResponsiveLink() const {
    KVD_ASSIGN_OR_RETURN(std::shared_ptr<Link> link, connection_.link());
    if (link->stalled) return absl::UnavailableError("the daemon has stopped answering");
    return link;
  }

  // A frozen daemon should cost one timeout, not one for each call. It is left alone until it has
  // answered an empty lookup.
  static void MarkStalled(client::Calls& calls, const std::shared_ptr<Link>& link) {
    if (link->stalled.exchange(true)) return;
    v1::LookupRequest probe;
    probe.set_attachment(link->attachment);
    calls.Start(*link->stub, &Stub::AsyncLookup, probe, kProbeTimeout,
                [link](const auto& /*response*/) { link->stalled = false; });
  }

  absl::Status Describe(const Addresses& addresses, size_t chunks, v1::Addresses& message) const {
    if (const auto* blocks = std::get_if<Blocks>(&addresses)) {
      Fill(*message.mutable_blocks(), blocks->ids);
    } else if (const auto* slots = std::get_if<Slots>(&addresses)) {
      Fill(*message.mutable_slots(), slots->slots);
    } else {
      const auto place = registration_.Locate(std::get<SlotBuffer>(addresses).slots,
                                              chunks * chunk_tokens() * sizeof(int64_t));
      if (!place.ok()) return Within("the slot buffer", place.status());
      message.mutable_slot_buffer()->set_region(place->region);
      message.mutable_slot_buffer()->set_offset(place->offset);
    }
    return absl::OkStatus();
  }

  const std::chrono::milliseconds lookup_timeout_;
  const client::Registration registration_;
  client::Calls calls_;
  client::Connection connection_;
};

absl::StatusOr<std::unique_ptr<Client>> Client::Create(const ClientOptions& options) {
  KVD_RETURN_IF_ERROR(client::CheckNotForked());
  KVD_RETURN_IF_ERROR(CheckTimeout("lookup_timeout", options.lookup_timeout));
  KVD_ASSIGN_OR_RETURN(client::Registration registration, client::Registration::Create(options));
  return std::unique_ptr<Client>(
      new Client(std::make_unique<Impl>(options, std::move(registration))));
}

Client::Client(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Client::~Client() {
  // It would wait for threads that only the parent has, and end the parent's attachment.
  if (!client::CheckNotForked().ok()) std::ignore = impl_.release();
}

absl::Status Client::WaitUntilAttached(std::chrono::milliseconds timeout) const {
  AttachWaitEndsWithin(timeout);
  return impl_->connection().link().status();
}

bool Client::AttachWaitEndsWithin(std::chrono::milliseconds time) const {
  return impl_->connection().WaitUntilSettled(absl::FromChrono(time));
}

uint32_t Client::chunk_tokens() const { return impl_->chunk_tokens(); }

std::optional<DaemonInfo> Client::daemon_info() const {
  const absl::StatusOr<std::shared_ptr<Link>> link = impl_->connection().link();
  return link.ok() ? (*link)->info : std::nullopt;
}

std::future<Hit> Client::Lookup(std::span<const Key> keys) {
  return Lookup(keys, /*second_try=*/false);
}

std::future<Hit> Client::Lookup(std::span<const Key> keys, bool second_try) {
  const auto hit = std::make_shared<std::promise<Hit>>();
  std::future<Hit> future = hit->get_future();
  if (const absl::Status status = impl_->Lookup(keys, second_try, hit); !status.ok()) {
    hit->set_value({.status = status});
  }
  return future;
}

void Client::Release(uint64_t lease) {
  // It expires in any case.
  if (lease != 0) impl_->Release(lease, /*this_rank_only=*/false).IgnoreError();
}

Operation Client::Load(const LoadRequest& request) {
  const auto state = std::make_shared<OperationState>(request.keys.size());
  v1::LoadRequest message;
  message.set_lease(request.lease);
  message.set_keep_lease(request.keep_lease);
  message.set_by_layer(request.by_layer);
  if (request.keys.empty()) {
    if (!request.keep_lease && request.lease != 0) {
      impl_->Release(request.lease, /*this_rank_only=*/true).IgnoreError();
    }
    state->Complete({});
  } else if (const absl::Status status =
                 impl_->Send(request, request.keys, std::move(message), &Stub::AsyncLoad, state);
             !status.ok()) {
    state->Fail(status);
  }
  return Operation(state);
}

Operation Client::Store(const StoreRequest& request) {
  const auto state = std::make_shared<OperationState>(0);
  if (const absl::Status status = CheckKeysOf(request); !status.ok()) {
    state->Fail(status);
    return Operation(state);
  }
  const size_t first = request.first_chunk - request.keys_from;
  if (first == request.keys.size()) {
    state->Complete({});
    return Operation(state);
  }
  v1::StoreRequest message;
  message.set_first_chunk(request.first_chunk);
  if (first > 0) message.set_parent_key(std::string(BytesOf(request.keys[first - 1])));
  message.set_ends_request(request.ends_request);
  const absl::Status status = impl_->Send(request, request.keys.subspan(first), std::move(message),
                                          &Stub::AsyncStore, state, request.depends_on);
  if (!status.ok()) state->Fail(status);
  return Operation(state);
}

}  // namespace kvdepot
