#include "server/service/server.h"

#include <absl/strings/escaping.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>

#include "common/hash.h"
#include "common/limits.h"
#include "common/sockets.h"
#include "common/status.h"
#include "common/text.h"
#include "server/service/admin_service.h"
#include "server/service/cache_service.h"
#include "server/service/health_service.h"

namespace kvdepot::service {
namespace {

// How long workers get to hear that their transfers have ended, before their calls are cut.
constexpr auto kShutdownGrace = std::chrono::seconds(1);

// Admin, health and reflection calls each take a thread.
constexpr int kOperatorCalls = 64;

class GrpcServer final : public Server {
 public:
  GrpcServer(depot::Depot& depot, std::unique_ptr<DescriptorSocket> descriptors)
      : depot_(depot), descriptors_(std::move(descriptors)) {}

  ~GrpcServer() override {
    health_.Stop();
    depot_.Close();
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
    loop_.reset();
  }

  absl::Status Listen(const std::string& socket) {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(GrpcTarget(socket), grpc::InsecureServerCredentials());
    builder.SetMaxReceiveMessageSize(limits::kMessageBytes);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.RegisterService(cache_.service());
    builder.RegisterService(&admin_);
    builder.RegisterService(&health_);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kOperatorCalls));
    auto queue = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    loop_.emplace(std::move(queue));
    if (!server_) return absl::UnavailableError("cannot listen on " + Quote(socket));
    cache_.Start(*loop_);
    return absl::OkStatus();
  }

 private:
  static std::string NewBootId() {
    return absl::BytesToHexString(std::string(BytesOf(RandomKey())));
  }

  depot::Depot& depot_;
  const std::unique_ptr<DescriptorSocket> descriptors_;
  const std::string boot_id_ = NewBootId();
  CacheService cache_{depot_, *descriptors_, boot_id_};
  AdminService admin_{depot_, boot_id_};
  HealthService health_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<RpcLoop> loop_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::string& socket,
                                                      depot::Depot& depot) {
  KVD_ASSIGN_OR_RETURN(auto descriptors, DescriptorSocket::Listen(DescriptorSocketPath(socket)));
  auto server = std::make_unique<GrpcServer>(depot, std::move(descriptors));
  KVD_RETURN_IF_ERROR(server->Listen(socket));
  return server;
}

}  // namespace kvdepot::service
