#include "server/service/cache_service.h"

#include <absl/time/clock.h>

#include "common/status.h"
#include "server/service/attach_call.h"
#include "server/service/messages.h"

namespace kvdepot::service {
namespace {

using ReleaseCall = UnaryCall<v1::ReleaseRequest, v1::ReleaseResponse>;
using LocateCall = UnaryCall<v1::LocateRequest, v1::LocateResponse>;
using LoadCall = UnaryCall<v1::LoadRequest, v1::LoadResponse>;
using StoreCall = UnaryCall<v1::StoreRequest, v1::StoreResponse>;

}  // namespace

void CacheService::Start(RpcLoop& loop) {
  Serve<AttachCall>(loop, service_, &Methods::RequestAttach, [this](const auto& call) {
    attacher_.Post([this, call] { call->Open({daemon_, descriptors_, refusals_}); });
  });
  Serve<DetachCall>(loop, service_, &Methods::RequestDetach, [this](const auto& call) {
    if (const absl::Status status = Detach(call); !status.ok()) call->Answer(status);
  });
  Serve<LookupCall>(loop, service_, &Methods::RequestLookup, [this](const auto& call) {
    if (const absl::Status status = Lookup(call); !status.ok()) call->Answer(status);
  });
  Serve<HintCall>(loop, service_, &Methods::RequestHint, [this](const auto& call) {
    if (const absl::Status status = Hint(call); !status.ok()) call->Answer(status);
  });
  Serve<LocateCall>(loop, service_, &Methods::RequestLocate, [this](const auto& call) {
    locator_.Post([this, call] { call->Answer(Locate(call->request)); });
  });
  Serve<ReleaseCall>(loop, service_, &Methods::RequestRelease,
                     [this](const auto& call) { call->Answer(Release(call->request)); });
  const auto transfer = [this](const auto& call) {
    auto request = Parse(call->request, call->cancelled);
    if (!request.ok()) return call->Answer(request.status());
    depot_.Start(*std::move(request), [call](const auto& result) {
      result.ok() ? call->Answer(ToMessage(*result)) : call->Answer(result.status());
    });
  };
  Serve<LoadCall>(loop, service_, &Methods::RequestLoad, transfer);
  Serve<StoreCall>(loop, service_, &Methods::RequestStore, transfer);
}

absl::Status CacheService::Detach(const std::shared_ptr<DetachCall>& call) {
  KVD_ASSIGN_OR_RETURN(const Key attachment, ParseKey(call->request.attachment(), "attachment"));
  return depot_.Detach(attachment, [call] { call->Answer(v1::DetachResponse()); });
}

absl::Status CacheService::Lookup(const std::shared_ptr<LookupCall>& call) {
  KVD_ASSIGN_OR_RETURN(depot::LookupRequest request, Parse(call->request, call->cancelled));
  request.patience = absl::FromChrono(call->context.deadline()) - absl::Now();
  depot_.Lookup(std::move(request), [call](const absl::StatusOr<depot::LookupResult>& result) {
    result.ok() ? call->Answer(ToMessage(*result)) : call->Answer(result.status());
  });
  return absl::OkStatus();
}

absl::Status CacheService::Hint(const std::shared_ptr<HintCall>& call) {
  KVD_ASSIGN_OR_RETURN(depot::HintRequest request, Parse(call->request));
  depot_.Hint(std::move(request), [call](const absl::StatusOr<uint32_t>& cached_chunks) {
    if (!cached_chunks.ok()) return call->Answer(cached_chunks.status());
    v1::HintResponse response;
    response.set_cached_chunks(*cached_chunks);
    call->Answer(response);
  });
  return absl::OkStatus();
}

absl::StatusOr<v1::LocateResponse> CacheService::Locate(const v1::LocateRequest& message) {
  KVD_ASSIGN_OR_RETURN(const depot::LocateRequest request, Parse(message));
  KVD_ASSIGN_OR_RETURN(const std::vector<uint8_t> places, depot_.Locate(request));
  v1::LocateResponse response;
  response.mutable_places()->assign(places.begin(), places.end());
  return response;
}

absl::StatusOr<v1::ReleaseResponse> CacheService::Release(const v1::ReleaseRequest& request) {
  KVD_ASSIGN_OR_RETURN(const Key attachment, ParseKey(request.attachment(), "attachment"));
  KVD_RETURN_IF_ERROR(depot_.Release(attachment, request.lease(), request.this_rank_only()));
  return v1::ReleaseResponse();
}

}  // namespace kvdepot::service
