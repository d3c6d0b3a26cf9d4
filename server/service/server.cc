#include "server/service/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <spdlog/spdlog.h>

#include "common/status.h"
#include "common/text.h"
#include "server/service/admin_service.h"
#include "server/service/cache_service.h"
#include "server/service/health_service.h"
#include "server/service/http_server.h"
#include "server/service/socket_files.h"

namespace kvdepot::service {
namespace {

// How long workers get to hear that their transfers have ended, before their calls are cut.
constexpr auto kShutdownGrace = std::chrono::seconds(1);

// Admin, health and reflection calls each take a thread.
constexpr int kOperatorCalls = 64;
constexpr int kOperatorMessageBytes = 256 * kKiB;

void Configure(grpc::ServerBuilder& builder, int message_bytes) {
  builder.SetMaxReceiveMessageSize(message_bytes);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kOperatorCalls));
}

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const config::Tcp& tcp) {
  if (!tcp.certificate || !tcp.key) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tcp.client_ca ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                    : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  if (tcp.client_ca) options.pem_root_certs = tcp.client_ca->text;
  options.pem_key_cert_pairs.push_back({tcp.key->text, tcp.certificate->text});
  return grpc::SslServerCredentials(options);
}

// The operators' service, behind one door.
class AdminServer {
 public:
  AdminServer(Daemon& daemon, Reloader& reloader, Door door)
      : admin_(daemon, reloader, door), health_(daemon) {}
  ~AdminServer() {
    health_.Stop();
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  // Returns the port, or 0 if it cannot listen.
  int Listen(const std::string& target, std::shared_ptr<grpc::ServerCredentials> credentials) {
    grpc::ServerBuilder builder;
    Configure(builder, kOperatorMessageBytes);
    int port = 0;
    builder.AddListeningPort(target, std::move(credentials), &port);
    server_ = builder.RegisterService(&admin_).RegisterService(&health_).BuildAndStart();
    return server_ ? port : 0;
  }

 private:
  AdminService admin_;
  HealthService health_;
  std::unique_ptr<grpc::Server> server_;
};

class Listeners final : public Server {
 public:
  Listeners(const config::Settings& settings, SettingsReader read_again, depot::Depot& depot,
            std::unique_ptr<DescriptorSocket> descriptors)
      : daemon_(settings, depot),
        reloader_(daemon_, std::move(read_again),
                  [this] {
                    return ListenOnTcp(daemon_.admin_address, daemon_.metrics_address).status();
                  }),
        descriptors_(std::move(descriptors)) {}

  ~Listeners() override {
    daemon_.started = false;
    health_.Stop();
    daemon_.depot.Close();
    if (workers_) workers_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
    loop_.reset();
  }

  absl::Status Start() {
    const config::Settings settings = *daemon_.settings();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    KVD_ASSIGN_OR_RETURN(std::tie(daemon_.admin_address, daemon_.metrics_address),
                         ListenOnTcp(settings.tcp.admin, settings.tcp.metrics));
    KVD_RETURN_IF_ERROR(ListenForWorkers(settings.socket));
    const std::string admin_socket = AdminSocketPath(settings.socket);
    if (local_admin_.Listen(GrpcTarget(admin_socket), grpc::InsecureServerCredentials()) == 0) {
      return absl::UnavailableError("cannot listen on " + Quote(admin_socket));
    }
    KVD_RETURN_IF_ERROR(OpenSocketsToGroups(settings.socket, settings.access));
    KVD_RETURN_IF_ERROR(
        Within("gpu_pool.reserve", daemon_.depot.devices().Reserve(settings.reserved_gpus)));
    daemon_.started = true;
    return absl::OkStatus();
  }

  absl::Status Reload() override { return reloader_.Reload(Door::kAdminSocket).status(); }
  std::shared_ptr<const config::Settings> settings() const override { return daemon_.settings(); }

 private:
  using Address = std::optional<config::Address>;

  // Replaces any earlier listeners. Returns the two addresses, with the ports that were taken.
  absl::StatusOr<std::pair<Address, Address>> ListenOnTcp(Address admin, Address metrics) {
    if (metrics) {
      http_.reset();
      auto http = HttpServer::Listen(daemon_, *metrics);
      if (!http.ok()) return Within("tcp.metrics", http.status());
      http_ = *std::move(http);
      spdlog::info("serving metrics at {}", metrics->text());
    }
    if (admin) {
      const int port = remote_admin_.emplace(daemon_, reloader_, Door::kTcp)
                           .Listen(admin->text(), CredentialsOf(daemon_.settings()->tcp));
      if (port == 0) {
        return absl::FailedPreconditionError(fmt::format(
            "tcp.admin: cannot listen on {}; choose a free port of this machine", admin->text()));
      }
      admin->port = static_cast<uint16_t>(port);
      spdlog::info("serving admin calls at {}", admin->text());
    }
    return std::pair(admin, metrics);
  }

  absl::Status ListenForWorkers(const std::string& socket) {
    grpc::ServerBuilder builder;
    Configure(builder, limits::kMessageBytes);
    builder.AddListeningPort(GrpcTarget(socket), grpc::InsecureServerCredentials());
    builder.RegisterService(cache_.service()).RegisterService(&health_);
    auto queue = builder.AddCompletionQueue();
    workers_ = builder.BuildAndStart();
    loop_.emplace(std::move(queue));
    if (!workers_) return absl::UnavailableError("cannot listen on " + Quote(socket));
    cache_.Start(*loop_);
    return absl::OkStatus();
  }

  Daemon daemon_;
  Reloader reloader_;
  const std::unique_ptr<DescriptorSocket> descriptors_;
  CacheService cache_{daemon_, *descriptors_};
  HealthService health_{daemon_};
  std::unique_ptr<grpc::Server> workers_;
  std::optional<RpcLoop> loop_;
  std::optional<AdminServer> remote_admin_;
  std::unique_ptr<HttpServer> http_;
  // Last, so that a reload that replaces those two has ended before they are destroyed.
  AdminServer local_admin_{daemon_, reloader_, Door::kAdminSocket};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const config::Settings& settings,
                                                      SettingsReader read_again,
                                                      depot::Depot& depot) {
  KVD_ASSIGN_OR_RETURN(auto descriptors,
                       DescriptorSocket::Listen(DescriptorSocketPath(settings.socket)));
  auto server =
      std::make_unique<Listeners>(settings, std::move(read_again), depot, std::move(descriptors));
  KVD_RETURN_IF_ERROR(server->Start());
  return server;
}

}  // namespace kvdepot::service
