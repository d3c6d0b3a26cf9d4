#include "client/cpp/admin.h"

#include "client/cpp/channel.h"
#include "common/status.h"
#include "common/text.h"
#include "kvdepot/v1/admin.grpc.pb.h"
#include "proto/rpc.h"

namespace kvdepot::client {

absl::StatusOr<v1::GetStatusResponse> GetStatus(const std::string& socket) {
  constexpr auto kTimeout = std::chrono::seconds(5);
  KVD_RETURN_IF_ERROR(UnixAddress(socket).status());
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kTimeout);
  v1::GetStatusResponse response;
  const absl::Status status =
      rpc::FromGrpc(v1::Admin::NewStub(OpenChannel(socket))->GetStatus(&context, {}, &response));
  if (status.ok()) return response;
  if (absl::IsDeadlineExceeded(status)) {
    return absl::UnavailableError(
        fmt::format("the daemon at {} did not answer in {} s; is it stopped?", Quote(socket),
                    kTimeout.count()));
  }
  if (!absl::IsUnavailable(status)) return status;
  if (access(socket.c_str(), W_OK) != 0 && errno == EACCES) {
    return absl::PermissionDeniedError(
        fmt::format("this user may not use {}; run as the daemon's user", Quote(socket)));
  }
  return absl::UnavailableError(
      fmt::format("no daemon at {}; start one with `kvdepotd`, or name its socket with --socket",
                  Quote(socket)));
}

}  // namespace kvdepot::client
