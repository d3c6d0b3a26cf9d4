#include "client/cpp/admin.h"

#include <arpa/inet.h>

#include "client/cpp/channel.h"
#include "common/sockets.h"
#include "common/status.h"
#include "common/text.h"
#include "proto/rpc.h"

namespace kvdepot::client {
namespace {

bool IsLoopback(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr ip{};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &ip) == 1 && ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET);
}

std::shared_ptr<grpc::Channel> ChannelTo(const AdminTarget& target) {
  grpc::ChannelArguments arguments = ChannelArguments();
  arguments.SetMaxReceiveMessageSize(-1);  // A list of namespaces can be long.
  if (target.address.empty()) {
    return grpc::CreateCustomChannel(GrpcTarget(AdminSocketPath(target.socket)),
                                     grpc::InsecureChannelCredentials(), arguments);
  }
  const bool plain = target.tls.pem_root_certs.empty() && target.tls.pem_cert_chain.empty() &&
                     IsLoopback(target.address);
  return grpc::CreateCustomChannel(
      "dns:///" + target.address,
      plain ? grpc::InsecureChannelCredentials() : grpc::SslCredentials(target.tls), arguments);
}

}  // namespace

Admin::Admin(AdminTarget target)
    : target_(std::move(target)), stub_(v1::Admin::NewStub(ChannelTo(target_))) {}

Admin Admin::Reconnected() const {
  AdminTarget target = target_;
  const std::string found = target.was_found ? FindSocket() : target.socket;
  if (CheckSocketFolder(found).ok()) target.socket = found;
  return Admin(std::move(target));
}

std::string Admin::Where() const {
  return Quote(target_.address.empty() ? target_.socket : target_.address);
}

void Admin::Prepare(grpc::ClientContext& context,
                    std::optional<std::chrono::milliseconds> timeout) const {
  if (timeout) context.set_deadline(std::chrono::system_clock::now() + *timeout);
  if (!target_.token.empty()) context.AddMetadata("authorization", "Bearer " + target_.token);
}

absl::Status Admin::Explain(const grpc::Status& status) const {
  if (status.error_code() == grpc::DEADLINE_EXCEEDED) {
    return absl::UnavailableError(
        fmt::format("the daemon at {} did not answer in time; is it stopped?", Where()));
  }
  if (status.error_code() != grpc::UNAVAILABLE) return rpc::FromGrpc(status);
  if (!target_.address.empty()) {
    return absl::UnavailableError(fmt::format(
        "no daemon at {} ({}); check its tcp.admin setting, and the certificates on both sides",
        Where(), Quote(status.error_message())));
  }
  const std::string socket = AdminSocketPath(target_.socket);
  KVD_RETURN_IF_ERROR(UnixAddress(socket).status());
  if (access(socket.c_str(), W_OK) != 0 && errno == EACCES) {
    return absl::PermissionDeniedError(fmt::format(
        "this user may not use {}; run as the daemon's user, or in its access.admin_group",
        Quote(socket)));
  }
  return absl::UnavailableError(fmt::format(
      "no daemon at {}; start one with `kvdepotd`, or name its socket with --socket", Where()));
}

}  // namespace kvdepot::client
