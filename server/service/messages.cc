#include "server/service/messages.h"

#include <absl/hash/hash.h>

#include <cmath>
#include <cstring>

#include "common/limits.h"
#include "common/provenance.h"
#include "common/status.h"
#include "server/depot/insight/lookup_record.h"

namespace kvdepot::service {
namespace {

using Form = layout::Addresses::Form;

layout::Addresses ListOf(Form form, const v1::Addresses::List& list) {
  return {.form = form, .values = {list.values().begin(), list.values().end()}};
}

absl::StatusOr<depot::Transfer> Parse(const v1::Transfer& message, CancelFlag cancelled) {
  depot::Transfer transfer{.cancelled = std::move(cancelled)};
  KVD_ASSIGN_OR_RETURN(transfer.attachment, ParseKey(message.attachment(), "transfer.attachment"));
  KVD_ASSIGN_OR_RETURN(transfer.keys, ParseKeys(message.keys(), "transfer.keys"));
  if (transfer.keys.empty())
    return InvalidArgument("transfer.keys is empty; give at least one key");

  if (message.timeout_ms() > limits::kTimeoutMs) {
    return InvalidArgument("transfer.timeout_ms is {}; the limit is {}", message.timeout_ms(),
                           limits::kTimeoutMs);
  }
  transfer.deadline =
      cache::Clock::now() + std::chrono::milliseconds(message.timeout_ms() == 0
                                                          ? limits::kDefaultTimeoutMs
                                                          : message.timeout_ms());
  if (message.has_control()) {
    const v1::Control& control = message.control();
    transfer.control = {control.entry(), control.serial(), control.wait_for_ready()};
  }

  if (std::cmp_greater(message.addresses_size(), limits::kGroups)) {
    return InvalidArgument("transfer.addresses: {} given; give one for each engine group",
                           message.addresses_size());
  }
  for (const v1::Addresses& addresses : message.addresses()) {
    if (addresses.has_blocks()) {
      transfer.addresses.emplace_back(ListOf(Form::kBlocks, addresses.blocks()));
    } else if (addresses.has_slots()) {
      transfer.addresses.emplace_back(ListOf(Form::kSlots, addresses.slots()));
    } else if (addresses.has_slot_buffer()) {
      transfer.addresses.emplace_back(
          depot::SlotBuffer{addresses.slot_buffer().region(), addresses.slot_buffer().offset()});
    } else {
      return InvalidArgument("transfer.addresses[{}] is empty; set blocks, slots or slot_buffer",
                             transfer.addresses.size());
    }
  }
  return transfer;
}

}  // namespace

absl::StatusOr<Key> ParseKey(const std::string& bytes, const char* field) {
  Key key{};
  if (bytes.size() != key.size()) {
    return InvalidArgument("{} has {} bytes; it must have {}", field, bytes.size(), key.size());
  }
  std::memcpy(key.data(), bytes.data(), key.size());
  return key;
}

absl::StatusOr<std::vector<Key>> ParseKeys(const std::string& bytes, const char* field) {
  if (bytes.size() % sizeof(Key) != 0 || bytes.size() / sizeof(Key) > limits::kKeys) {
    return InvalidArgument("{} has {} bytes; it must hold up to {} keys of {} bytes each", field,
                           bytes.size(), limits::kKeys, sizeof(Key));
  }
  std::vector<Key> keys(bytes.size() / sizeof(Key));
  bytes.copy(reinterpret_cast<char*>(keys.data()), bytes.size());
  return keys;
}

absl::StatusOr<depot::LookupRequest> Parse(const v1::LookupRequest& message, CancelFlag cancelled) {
  const double rate = message.prefill_tokens_per_second();
  if (!std::isfinite(rate) || rate < 0) {
    return InvalidArgument("prefill_tokens_per_second is {}; give a rate, or 0 if none is known",
                           rate);
  }
  if (!v1::LookupRequest::Ranks_IsValid(message.ranks())) {
    return InvalidArgument("ranks is {}, which this daemon does not know; upgrade it",
                           static_cast<int>(message.ranks()));
  }
  depot::LookupRequest request{
      .second_try = message.second_try(),
      .prefill_tokens_per_second = rate,
      .session = message.session().empty() ? 0 : absl::HashOf(message.session()),
      .prefills = std::max(message.prefills(), 1U),
      .salt = SaltTag(message.salt()),
      .request_id = message.request_id().substr(0, depot::LookupRecord::kLongestRequestId),
      .first_chunk = message.first_chunk(),
      .prompt_id = message.prompt_id().empty() ? 0 : absl::HashOf(message.prompt_id()),
      .ranks = static_cast<depot::LookupRequest::Ranks>(message.ranks()),
      .cancelled = std::move(cancelled)};
  if (!message.parent_key().empty()) {
    KVD_ASSIGN_OR_RETURN(request.parent, ParseKey(message.parent_key(), "parent_key"));
  }
  KVD_ASSIGN_OR_RETURN(request.attachment, ParseKey(message.attachment(), "attachment"));
  KVD_ASSIGN_OR_RETURN(request.keys, ParseKeys(message.keys(), "keys"));
  return request;
}

absl::StatusOr<depot::HintRequest> Parse(const v1::HintRequest& message) {
  using Action = depot::HintRequest::Action;
  depot::HintRequest request;
  KVD_ASSIGN_OR_RETURN(request.attachment, ParseKey(message.attachment(), "attachment"));
  if (message.has_prefetch()) {
    request.action = Action::kPrefetch;
    request.salt = SaltTag(message.prefetch().salt());
    KVD_ASSIGN_OR_RETURN(request.keys, ParseKeys(message.prefetch().keys(), "prefetch.keys"));
    return request;
  }
  if (message.has_release()) {
    request.action = Action::kRelease;
    request.name = message.release().name();
  } else if (message.has_retain()) {
    request.name = message.retain().name();
    request.time = std::chrono::milliseconds(message.retain().ttl_ms());
    if (request.time.count() == 0 || request.time.count() > limits::kRetainMs) {
      return InvalidArgument("retain.ttl_ms is {}; give from 1 ms to 24 hours",
                             request.time.count());
    }
    KVD_ASSIGN_OR_RETURN(request.keys, ParseKeys(message.retain().keys(), "retain.keys"));
  } else {
    return InvalidArgument("the hint has no action; set retain, release or prefetch");
  }
  if (request.name.empty() || request.name.size() > limits::kNameBytes) {
    return InvalidArgument("the hint's name has {} bytes; give from 1 to {}", request.name.size(),
                           limits::kNameBytes);
  }
  return request;
}

absl::StatusOr<depot::LocateRequest> Parse(const v1::LocateRequest& message) {
  depot::LocateRequest request;
  KVD_ASSIGN_OR_RETURN(request.attachment, ParseKey(message.attachment(), "attachment"));
  KVD_ASSIGN_OR_RETURN(request.keys, ParseKeys(message.keys(), "keys"));
  if (!message.salts().empty() && std::cmp_not_equal(message.salts_size(), request.keys.size())) {
    return InvalidArgument("there are {} salts for {} keys; give one for each key, or none",
                           message.salts_size(), request.keys.size());
  }
  request.salts.resize(request.keys.size());
  std::ranges::transform(message.salts(), request.salts.begin(), SaltTag);
  return request;
}

absl::StatusOr<depot::LoadRequest> Parse(const v1::LoadRequest& message, CancelFlag cancelled) {
  depot::LoadRequest request{
      .lease = message.lease(), .keep_lease = message.keep_lease(), .by_layer = message.by_layer()};
  if (request.by_layer && !message.transfer().has_control()) {
    return InvalidArgument("by_layer counts layers in a control entry; set transfer.control");
  }
  KVD_ASSIGN_OR_RETURN(request.transfer, Parse(message.transfer(), std::move(cancelled)));
  return request;
}

absl::StatusOr<depot::StoreRequest> Parse(const v1::StoreRequest& message, CancelFlag cancelled) {
  depot::StoreRequest request{.position = message.first_chunk(),
                              .ends_request = message.ends_request(),
                              .salt = SaltTag(message.salt())};
  KVD_ASSIGN_OR_RETURN(request.transfer, Parse(message.transfer(), std::move(cancelled)));
  if (request.position > INT32_MAX) {
    return InvalidArgument("first_chunk is {}; the limit is {}", request.position, INT32_MAX);
  }
  if (request.position > 0) {
    KVD_ASSIGN_OR_RETURN(request.parent, ParseKey(message.parent_key(), "parent_key"));
  } else if (!message.parent_key().empty()) {
    return InvalidArgument(
        "first_chunk is 0, but parent_key is set; count the chunks before the keys");
  }
  return request;
}

v1::LookupResponse ToMessage(const depot::LookupResult& result) {
  v1::LookupResponse message;
  message.set_hit_chunks(result.hit_chunks);
  message.set_shared_chunks(result.shared_chunks);
  message.set_disk_chunks(result.hits[1]);
  message.set_cluster_chunks(result.hits[2]);
  message.set_lease(result.lease);
  message.set_lease_ms(static_cast<uint32_t>(result.lease_time.count()));
  message.mutable_absent_ranks()->Add(result.absent_ranks.begin(), result.absent_ranks.end());
  message.mutable_resumable_chunks()->Add(result.lengths.begin(), result.lengths.end());
  message.mutable_remote_ranks()->Add(result.remote_ranks.begin(), result.remote_ranks.end());
  return message;
}

v1::LoadResponse ToMessage(const depot::LoadResult& result) {
  v1::LoadResponse message;
  message.set_bytes(result.bytes);
  if (!result.failure.ok()) {
    v1::LoadResponse::Failure& failure = *message.mutable_failure();
    failure.set_code(result.failure.raw_code());
    failure.set_message(MessageOf(result.failure));
    failure.mutable_unfilled_chunks()->Add(result.unfilled_chunks.begin(),
                                           result.unfilled_chunks.end());
  }
  return message;
}

v1::StoreResponse ToMessage(const cache::StoreTally& tally) {
  v1::StoreResponse message;
  message.set_stored_objects(tally.stored);
  message.set_present_objects(tally.present);
  message.set_skipped_objects(tally.skipped);
  message.set_shed_objects(tally.shed);
  message.set_bytes(tally.stored_bytes);
  return message;
}

}  // namespace kvdepot::service
