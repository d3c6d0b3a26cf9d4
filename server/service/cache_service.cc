#include "server/service/cache_service.h"

#include "common/status.h"
#include "server/service/attach_call.h"
#include "server/service/messages.h"

namespace kvdepot::service {
namespace {

using Methods = v1::Cache::AsyncService;
using LookupCall = UnaryCall<v1::LookupRequest, v1::LookupResponse>;
using ReleaseCall = UnaryCall<v1::ReleaseRequest, v1::ReleaseResponse>;

}  // namespace

void CacheService::Start(RpcLoop& loop) {
  Serve<AttachCall>(loop, service_, &Methods::RequestAttach, [this](const auto& call) {
    attacher_.Post([this, call] {
      call->Open(
          {depot_, descriptors_, early_starters_, daemon_.settings, refusals_, daemon_.boot_id});
    });
  });
  Serve<DetachCall>(loop, service_, &Methods::RequestDetach, [this](const auto& call) {
    if (const absl::Status status = Detach(call); !status.ok()) call->Answer(status);
  });
  Serve<LookupCall>(loop, service_, &Methods::RequestLookup,
                    [this](const auto& call) { call->Answer(Lookup(call->request)); });
  Serve<ReleaseCall>(loop, service_, &Methods::RequestRelease,
                     [this](const auto& call) { call->Answer(Release(call->request)); });
  const auto transfer = [this](const auto& call) {
    const auto starter = early_starters_.Find(call->request.transfer().attachment());
    if (starter && starter->Join(call)) return;
    StartTransfer(depot_, call->request, call->cancelled,
                  [call](const auto& result) { call->Answer(result); });
  };
  Serve<LoadCall>(loop, service_, &Methods::RequestLoad, transfer);
  Serve<StoreCall>(loop, service_, &Methods::RequestStore, transfer);
}

absl::Status CacheService::Detach(const std::shared_ptr<DetachCall>& call) {
  KVD_ASSIGN_OR_RETURN(const Key attachment, ParseKey(call->request.attachment(), "attachment"));
  return depot_.Detach(attachment, [call] { call->Answer(v1::DetachResponse()); });
}

absl::StatusOr<v1::LookupResponse> CacheService::Lookup(const v1::LookupRequest& request) {
  KVD_ASSIGN_OR_RETURN(const Key attachment, ParseKey(request.attachment(), "attachment"));
  KVD_ASSIGN_OR_RETURN(const std::vector<Key> keys, ParseKeys(request.keys(), "keys"));
  KVD_ASSIGN_OR_RETURN(const depot::LookupResult result, depot_.Lookup(attachment, keys));
  return ToMessage(result);
}

absl::StatusOr<v1::ReleaseResponse> CacheService::Release(const v1::ReleaseRequest& request) {
  KVD_ASSIGN_OR_RETURN(const Key attachment, ParseKey(request.attachment(), "attachment"));
  KVD_RETURN_IF_ERROR(depot_.Release(attachment, request.lease(), request.this_rank_only()));
  return v1::ReleaseResponse();
}

}  // namespace kvdepot::service
