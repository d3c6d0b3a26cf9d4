#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/security/credentials.h>

#include <chrono>
#include <optional>
#include <string>

#include "kvdepot/v1/admin.grpc.pb.h"

namespace kvdepot::client {

struct AdminTarget {
  std::string socket;   // The workers' socket, beside which the operators' lies.
  std::string address;  // If set, it is used instead: HOST:PORT.
  std::string token;
  // In PEM. TLS is used if any is set, and always beyond loopback.
  grpc::SslCredentialsOptions tls;
  bool was_found = false;  // The socket was found, not given.
};

// Makes operators' calls. They fail with kUnavailable if there is no daemon, or it does not answer.
class Admin {
 public:
  using Stub = v1::Admin::Stub;
  template <typename Request, typename Response>
  using Unary = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);
  template <typename Request, typename Response>
  using Streaming = std::unique_ptr<grpc::ClientReader<Response>> (Stub::*)(grpc::ClientContext*,
                                                                            const Request&);

  explicit Admin(AdminTarget target);

  // A new connection, for which a socket that nobody named is looked for again. One that has
  // failed to connect would wait for seconds before it tries again.
  Admin Reconnected() const;
  const AdminTarget& target() const { return target_; }
  // In quotes, for messages.
  std::string Where() const;

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Unary<Request, Response> method, const Request& request = {},
                                std::chrono::seconds timeout = std::chrono::seconds(5)) const {
    grpc::ClientContext context;
    Prepare(context, timeout);
    Response response;
    absl::Status status = Explain((*stub_.*method)(&context, request, &response));
    if (!status.ok()) return status;
    return response;
  }

  // Gives each message to `receive`, until the stream ends or that returns false.
  template <typename Request, typename Response, typename Receiver>
  absl::Status Stream(Streaming<Request, Response> method, const Request& request, Receiver receive,
                      std::optional<std::chrono::milliseconds> timeout = std::nullopt) const {
    // A stream may rightly be silent, so it cannot tell whether the daemon is frozen.
    if (const auto alive = Call(&Stub::GetStatus); !alive.ok()) return alive.status();
    grpc::ClientContext context;
    Prepare(context, timeout);
    const auto reader = (*stub_.*method)(&context, request);
    bool wanted = true;
    for (Response response; wanted && reader->Read(&response);) wanted = receive(response);
    if (!wanted) context.TryCancel();
    const grpc::Status status = reader->Finish();
    if (status.error_code() == grpc::DEADLINE_EXCEEDED) return absl::DeadlineExceededError("");
    return wanted ? Explain(status) : absl::OkStatus();
  }

 private:
  void Prepare(grpc::ClientContext& context,
               std::optional<std::chrono::milliseconds> timeout) const;
  absl::Status Explain(const grpc::Status& status) const;

  const AdminTarget target_;
  const std::unique_ptr<Stub> stub_;
};

}  // namespace kvdepot::client
