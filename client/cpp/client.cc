#include "kvdepot/client.h"

#include "client/cpp/connection.h"
#include "client/cpp/fork_guard.h"
#include "client/cpp/liveness.h"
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
// Longer than the daemon lets any fetch take.
constexpr auto kLongestFetch = std::chrono::milliseconds(limits::kTimeoutMs);

absl::Status Stalled() { return absl::UnavailableError("the daemon has stopped answering"); }

std::chrono::milliseconds FetchTimeoutOf(const ClientOptions& options) {
  const bool is_default = options.lookup_timeout == ClientOptions().lookup_timeout;
  return options.fetch_timeout.value_or(is_default ? kLongestFetch : options.lookup_timeout);
}

std::future<Hit> Miss(absl::Status status) {
  std::promise<Hit> miss;
  miss.set_value({.status = std::move(status)});
  return miss.get_future();
}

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

Hit HitOf(const v1::LookupResponse& response) {
  if (!response.absent_ranks().empty()) {
    return {.status = absl::UnavailableError(
                fmt::format("rank {} of the instance is not attached", response.absent_ranks(0)))};
  }
  return {.chunks = response.hit_chunks(),
          .lease = response.lease(),
          .shared_chunks = response.shared_chunks(),
          .disk_chunks = response.disk_chunks(),
          .cluster_chunks = response.cluster_chunks(),
          .lengths = {response.resumable_chunks().begin(), response.resumable_chunks().end()},
          .remote_ranks = {response.remote_ranks().begin(), response.remote_ranks().end()}};
}

Hit HitOf(const v1::HintResponse& response) { return {.chunks = response.cached_chunks()}; }

Hit HitOf(const v1::LocateResponse& response) {
  return {.places = {response.places().begin(), response.places().end()}};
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
        fetch_timeout_(FetchTimeoutOf(options)),
        registration_(std::move(registration)),
        connection_(options.socket, registration_, calls_) {}

  const client::Connection& connection() const { return connection_; }
  uint32_t chunk_tokens() const { return registration_.chunk_tokens(); }

  std::future<Hit> Lookup(v1::LookupRequest request) {
    const absl::StatusOr<std::shared_ptr<Link>> link = ResponsiveLink();
    if (!link.ok()) return Miss(link.status());
    const bool may_fetch = (*link)->info && (*link)->info->has_lower_tiers;
    return Ask(*link, &Stub::AsyncLookup, std::move(request),
               may_fetch ? fetch_timeout_ : lookup_timeout_);
  }

  std::future<Hit> Hint(v1::HintRequest request) {
    const absl::StatusOr<std::shared_ptr<Link>> link = ResponsiveLink();
    if (!link.ok()) return Miss(link.status());
    return Ask(*link, &Stub::AsyncHint, std::move(request), kLongestFetch);
  }

  std::future<Hit> Locate(v1::LocateRequest request) {
    const absl::StatusOr<std::shared_ptr<Link>> link = ResponsiveLink();
    if (!link.ok()) return Miss(link.status());
    return Ask(*link, &Stub::AsyncLocate, std::move(request), kLongestFetch);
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
    if (link->stalled) return Stalled();
    return link;
  }

  // However long the timeout is, a frozen daemon costs no more than `lookup_timeout_`.
  template <typename Request, typename Response>
  std::future<Hit> Ask(const std::shared_ptr<Link>& link,
                       client::Calls::Method<Request, Response> method, Request request,
                       std::chrono::milliseconds timeout) {
    request.set_attachment(link->attachment);
    const auto hit = std::make_shared<std::promise<Hit>>();
    std::future<Hit> future = hit->get_future();
    auto call =
        calls_.Start(*link->stub, method, request, timeout,
                     [&calls = calls_, link, hit](const absl::StatusOr<Response>& response) {
                       absl::Status status = response.status();
                       if (absl::IsDeadlineExceeded(status)) client::MarkStalled(calls, link);
                       if (absl::IsCancelled(status) && link->stalled) {
                         status = absl::DeadlineExceededError(Stalled().message());
                       }
                       hit->set_value(response.ok() ? HitOf(*response) : Hit{.status = status});
                     });
    if (timeout > lookup_timeout_) client::Watch(calls_, link, std::move(call), lookup_timeout_);
    return future;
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
  const std::chrono::milliseconds fetch_timeout_;
  const client::Registration registration_;
  client::Calls calls_;
  client::Connection connection_;
};

absl::StatusOr<std::unique_ptr<Client>> Client::Create(const ClientOptions& options) {
  KVD_RETURN_IF_ERROR(client::CheckNotForked());
  KVD_RETURN_IF_ERROR(CheckTimeout("lookup_timeout", options.lookup_timeout));
  KVD_RETURN_IF_ERROR(CheckTimeout("fetch_timeout", FetchTimeoutOf(options)));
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

std::future<Hit> Client::Lookup(std::span<const Key> keys) { return Lookup(keys, {}); }

std::future<Hit> Client::Lookup(std::span<const Key> keys, const LookupOptions& options) {
  v1::LookupRequest request;
  request.set_keys(std::string(BytesOf(keys)));
  request.set_second_try(options.second_try);
  request.set_prefill_tokens_per_second(options.prefill_tokens_per_second);
  request.set_session(options.session);
  request.set_prefills(options.prefills);
  request.set_salt(options.salt);
  request.set_request_id(options.request_id);
  request.set_first_chunk(options.first_chunk);
  if (options.parent) request.set_parent_key(std::string(BytesOf(*options.parent)));
  request.set_prompt_id(options.prompt_id);
  request.set_ranks(static_cast<v1::LookupRequest::Ranks>(options.ranks));
  return impl_->Lookup(std::move(request));
}

std::future<Hit> Client::Retain(const std::string& name, std::span<const Key> keys,
                                std::chrono::milliseconds time) {
  v1::HintRequest request;
  v1::HintRequest::Retain& retain = *request.mutable_retain();
  retain.set_name(name);
  retain.set_keys(std::string(BytesOf(keys)));
  retain.set_ttl_ms(std::clamp<int64_t>(time.count(), 0, UINT32_MAX));  // The daemon checks it.
  return impl_->Hint(std::move(request));
}

std::future<Hit> Client::ReleaseRetained(const std::string& name) {
  v1::HintRequest request;
  request.mutable_release()->set_name(name);
  return impl_->Hint(std::move(request));
}

std::future<Hit> Client::Prefetch(std::span<const Key> keys, const std::string& salt) {
  v1::HintRequest request;
  request.mutable_prefetch()->set_keys(std::string(BytesOf(keys)));
  request.mutable_prefetch()->set_salt(salt);
  return impl_->Hint(std::move(request));
}

std::future<Hit> Client::Locate(std::span<const Key> keys, std::span<const std::string> salts) {
  v1::LocateRequest request;
  request.set_keys(std::string(BytesOf(keys)));
  for (const std::string& salt : salts) request.add_salts(salt);
  return impl_->Locate(std::move(request));
}

void Client::Release(uint64_t lease) {
  // If this fails, the lease expires.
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
  message.set_salt(request.salt);
  const absl::Status status = impl_->Send(request, request.keys.subspan(first), std::move(message),
                                          &Stub::AsyncStore, state, request.depends_on);
  if (!status.ok()) state->Fail(status);
  return Operation(state);
}

}  // namespace kvdepot
