#include "server/service/attach_call.h"

#include <spdlog/spdlog.h>

#include "common/sockets.h"
#include "common/status.h"
#include "server/service/access.h"
#include "server/service/attach_messages.h"
#include "server/service/messages.h"

namespace kvdepot::service {
namespace {

// A closed stream is seen at once. This is for a dead worker whose child keeps the stream open.
constexpr auto kLivenessPeriod = std::chrono::milliseconds(250);

}  // namespace

void AttachCall::Open(const Service& service) {
  const absl::StatusOr<v1::AttachResponse> response = Attach(service);
  request = {};
  if (!response.ok()) {
    const std::string cause = MessageOf(response.status());
    if (service.refusals.IsNews(cause)) spdlog::warn("refused a worker: {}", cause);
    Finish(response.status());
    return;
  }
  writer.Write(Encode(*response), rpc::Tag([self = shared_from_this(), service](bool /*ok*/) {
                 self->Watch(service);
               }));
}

absl::StatusOr<v1::AttachResponse> AttachCall::Attach(const Service& service) {
  DescriptorSocket::Delivery delivery;
  if (!request.descriptor_ticket().empty()) {
    KVD_ASSIGN_OR_RETURN(const Key ticket,
                         ParseKey(request.descriptor_ticket(), "descriptor_ticket"));
    KVD_ASSIGN_OR_RETURN(delivery, service.descriptors.Claim(ticket));
  }
  KVD_ASSIGN_OR_RETURN(depot::Identity identity, IdentityOf(request));
  identity.process = delivery.sender;
  const Daemon& daemon = service.daemon;
  KVD_ASSIGN_OR_RETURN(identity.tenant,
                       VerifyTenant(*daemon.settings(), identity, request.token()));

  std::vector<UniqueFd>& claimed = delivery.descriptors;
  if (request.has_pidfd_index()) {
    if (request.pidfd_index() >= claimed.size()) {
      return InvalidArgument("pidfd_index is {}, but descriptor_ticket has {} descriptors",
                             request.pidfd_index(), claimed.size());
    }
    worker_process_ = std::move(claimed[request.pidfd_index()]);
  }
  KVD_ASSIGN_OR_RETURN(depot::AttachRequest imported,
                       Import(request, claimed, daemon.depot.devices()));
  imported.identity = std::move(identity);
  KVD_ASSIGN_OR_RETURN(const auto attachment, daemon.depot.Attach(std::move(imported)));
  token_ = attachment->token;
  // A reload during the import has not seen this attachment.
  const std::shared_ptr<const config::Settings> settings = daemon.settings();
  if (const auto tenant = VerifyTenant(*settings, attachment->identity, request.token());
      !tenant.ok()) {
    daemon.depot.Detach(token_).IgnoreError();
    return tenant.status();
  }
  attachment_ = attachment;
  return ToMessage(*attachment, daemon.SettingsAfterResize().depot, daemon.boot_id);
}

void AttachCall::OnDone() {
  done_ = true;
  if (alarm_) alarm_->Cancel();
}

void AttachCall::Watch(const Service& service) {
  if (done_ || attachment_.expired() || HasExited(worker_process_)) {
    service.daemon.depot.Detach(token_).IgnoreError();
    Finish(absl::OkStatus());
    return;
  }
  alarm_.emplace().Set(
      loop_.queue(), std::chrono::system_clock::now() + kLivenessPeriod,
      rpc::Tag([self = shared_from_this(), service](bool /*ok*/) { self->Watch(service); }));
}

void AttachCall::Finish(const absl::Status& status) {
  writer.Finish(rpc::ToGrpc(status), rpc::Tag([self = shared_from_this()](bool /*ok*/) {}));
}

}  // namespace kvdepot::service
