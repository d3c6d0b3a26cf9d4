#include "server/service/attach_call.h"

#include <spdlog/spdlog.h>

#include "common/sockets.h"
#include "common/status.h"
#include "server/service/attach_messages.h"
#include "server/service/messages.h"

namespace kvdepot::service {
namespace {

// A closed stream is seen at once. This is for a dead worker whose child keeps the stream open.
constexpr auto kLivenessPeriod = std::chrono::milliseconds(250);

}  // namespace

void AttachCall::Open(depot::Depot& depot, DescriptorSocket& descriptors,
                      const std::string& boot_id) {
  depot_ = &depot;
  const absl::StatusOr<v1::AttachResponse> response = Attach(descriptors, boot_id);
  request = {};
  if (!response.ok()) {
    spdlog::warn("refused a worker: {}", MessageOf(response.status()));
    Finish(response.status());
    return;
  }
  writer.Write(*response, rpc::Tag([self = shared_from_this()](bool /*ok*/) { self->Watch(); }));
}

absl::StatusOr<v1::AttachResponse> AttachCall::Attach(DescriptorSocket& descriptors,
                                                      const std::string& boot_id) {
  std::vector<UniqueFd> claimed;
  if (!request.descriptor_ticket().empty()) {
    KVD_ASSIGN_OR_RETURN(const Key ticket,
                         ParseKey(request.descriptor_ticket(), "descriptor_ticket"));
    KVD_ASSIGN_OR_RETURN(claimed, descriptors.Claim(ticket));
  }
  if (request.has_process_descriptor()) {
    if (request.process_descriptor() >= claimed.size()) {
      return InvalidArgument("process_descriptor is {}, but descriptor_ticket has {} descriptors",
                             request.process_descriptor(), claimed.size());
    }
    worker_process_ = std::move(claimed[request.process_descriptor()]);
  }
  KVD_ASSIGN_OR_RETURN(depot::AttachRequest imported, Import(request, claimed, depot_->devices()));
  KVD_ASSIGN_OR_RETURN(const auto attachment, depot_->Attach(std::move(imported)));
  token_ = attachment->token;
  attachment_ = attachment;
  return ToMessage(*attachment, boot_id);
}

void AttachCall::OnDone() {
  done_ = true;
  if (alarm_) alarm_->Cancel();
}

void AttachCall::Watch() {
  if (done_ || attachment_.expired() || HasExited(worker_process_)) {
    depot_->Detach(token_).IgnoreError();
    Finish(absl::OkStatus());
    return;
  }
  alarm_.emplace().Set(loop_.queue(), std::chrono::system_clock::now() + kLivenessPeriod,
                       rpc::Tag([self = shared_from_this()](bool /*ok*/) { self->Watch(); }));
}

void AttachCall::Finish(const absl::Status& status) {
  writer.Finish(rpc::ToGrpc(status), rpc::Tag([self = shared_from_this()](bool /*ok*/) {}));
}

}  // namespace kvdepot::service
