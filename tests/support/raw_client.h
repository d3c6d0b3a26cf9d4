#pragma once

#include <functional>
#include <future>

#include "client/cpp/registration.h"
#include "kvdepot/v1/cache.grpc.pb.h"
#include "tests/support/daemon_test.h"

namespace kvdepot::test {

// Speaks the protocol message by message, so that a test can send what the client library never
// would, and can play the worker's side of the control block.
class RawClient {
 public:
  RawClient(std::string socket, const ClientOptions& options);
  ~RawClient();

  // Sends the request that the library would, after `edit` has changed it.
  absl::StatusOr<v1::AttachResponse> Attach(
      const std::function<void(v1::AttachRequest&, client::DescriptorChannel&)>& edit = nullptr);

  v1::Transfer TransferOf(std::span<const Key> keys, const Ids& blocks) const;
  // Gives the transfer an ordering point, which passes when Signal is called.
  void HoldBack(v1::Transfer& transfer);
  void Signal(const v1::Transfer& transfer);
  ControlEntry& EntryOf(const v1::Transfer& transfer);

  absl::StatusOr<v1::LookupResponse> Lookup(std::span<const Key> keys);
  absl::Status Release(uint64_t lease, bool this_rank_only = false);
  absl::StatusOr<v1::LoadResponse> Load(const v1::Transfer& transfer, uint64_t lease = 0);
  absl::StatusOr<v1::StoreResponse> Store(const v1::Transfer& transfer);

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (v1::Cache::Stub::*method)(grpc::ClientContext*,
                                                                        const Request&, Response*),
                                const Request& request) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(1));
    Response response;
    const grpc::Status status = (*stub_.*method)(&context, request, &response);
    if (status.ok()) return response;
    return absl::Status(static_cast<StatusCode>(status.error_code()), status.error_message());
  }

  const std::string& attachment() const { return attachment_; }

 private:
  const std::string socket_;
  const client::Registration registration_;
  const std::unique_ptr<v1::Cache::Stub> stub_;
  std::unique_ptr<grpc::ClientContext> context_;
  std::unique_ptr<grpc::ClientReader<v1::AttachResponse>> stream_;
  std::string attachment_;
  uint32_t entries_used_ = 0;
};

// Runs a blocking call on another thread.
template <typename Function>
auto InBackground(Function function) {
  return std::async(std::launch::async, std::move(function));
}

}  // namespace kvdepot::test
