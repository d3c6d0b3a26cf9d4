// Checks protocol messages and turns them into the depot's requests, and its results into messages.

#pragma once

#include "kvdepot/v1/cache.pb.h"
#include "server/depot/requests.h"

namespace kvdepot::service {

using CancelFlag = std::shared_ptr<const std::atomic<bool>>;

absl::StatusOr<Key> ParseKey(const std::string& bytes, const char* field);
absl::StatusOr<std::vector<Key>> ParseKeys(const std::string& bytes, const char* field);

absl::StatusOr<depot::LookupRequest> Parse(const v1::LookupRequest& message, CancelFlag cancelled);
absl::StatusOr<depot::HintRequest> Parse(const v1::HintRequest& message);
absl::StatusOr<depot::LocateRequest> Parse(const v1::LocateRequest& message);
absl::StatusOr<depot::LoadRequest> Parse(const v1::LoadRequest& message, CancelFlag cancelled);
absl::StatusOr<depot::StoreRequest> Parse(const v1::StoreRequest& message, CancelFlag cancelled);

v1::LookupResponse ToMessage(const depot::LookupResult& result);
v1::LoadResponse ToMessage(const depot::LoadResult& result);
v1::StoreResponse ToMessage(const cache::StoreTally& tally);

}  // namespace kvdepot::service
