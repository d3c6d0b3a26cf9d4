#include "server/service/http_server.h"

#include <absl/time/clock.h>
#include <httplib.h>

#include "common/status.h"
#include "common/thread_pool.h"
#include "server/service/access.h"
#include "server/service/metrics.h"

namespace kvdepot::service {
namespace {

using httplib::Request;
using httplib::Response;
using Handled = httplib::Server::HandlerResponse;

constexpr size_t kThreads = 4;
constexpr auto kPatience = std::chrono::seconds(2);

std::unique_ptr<httplib::Server> MakeServer(const config::Tcp& tcp) {
  if (!tcp.certificate || !tcp.key) return std::make_unique<httplib::Server>();
  return std::make_unique<httplib::SSLServer>(
      tcp.certificate->path.c_str(), tcp.key->path.c_str(),
      tcp.client_ca ? tcp.client_ca->path.c_str() : nullptr);
}

void Answer(const Daemon& daemon, const Request& request, Response& response) {
  const auto say = [&](int code, const std::string& line) {
    response.status = code;
    response.set_content(line + "\n", "text/plain");
  };
  if (request.method != "GET" && request.method != "HEAD") return say(405, "use GET");
  // The probes tell nothing but one word, and an orchestrator makes them without a token.
  if (request.path == "/livez") return say(200, "alive");
  if (request.path == "/readyz") return say(daemon.IsReady() ? 200 : 503, daemon.state());
  if (request.path != "/metrics") return say(404, "try /metrics, /livez or /readyz");

  const absl::Status allowed = Authorise(*daemon.settings(), Door::kTcp, Right::kRead,
                                         request.get_header_value("Authorization"));
  if (!allowed.ok()) {
    response.set_header("WWW-Authenticate", "Bearer");
    return say(401, MessageOf(allowed));
  }
  response.set_content(RenderMetrics(daemon), "text/plain; version=0.0.4; charset=utf-8");
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Listen(const Daemon& daemon,
                                                               config::Address& address) {
  std::unique_ptr<httplib::Server> server = MakeServer(daemon.settings()->tcp);
  if (!server->is_valid())
    return InvalidArgument("OpenSSL refuses the TLS files; make a stronger key");
  server->new_task_queue = [] { return new httplib::ThreadPool(kThreads); };
  // One request for each connection, so that idle scrapers hold no thread.
  server->set_keep_alive_max_count(1).set_keep_alive_timeout(kPatience.count());
  server->set_read_timeout(kPatience).set_write_timeout(kPatience);
  // The default would let a second daemon share the port.
  server->set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  // This early, no request's body is ever read.
  server->set_pre_routing_handler([&daemon](const Request& request, Response& response) {
    Answer(daemon, request, response);
    return Handled::Handled;
  });

  const int port = address.port == 0 ? server->bind_to_any_port(address.host) : address.port;
  if (address.port == 0 ? port < 0 : !server->bind_to_port(address.host, port)) {
    return absl::FailedPreconditionError(
        MessageOf(SystemError("cannot listen on " + address.text())) + "; choose another address");
  }
  address.port = static_cast<uint16_t>(port);
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(server)));
}

HttpServer::HttpServer(std::unique_ptr<httplib::Server> server)
    : server_(std::move(server)), thread_([this] {
        NameThread("metrics");
        server_->listen_after_bind();
      }) {
  // Until then, a stop would be lost.
  while (!server_->is_running()) absl::SleepFor(absl::Milliseconds(1));
}

HttpServer::~HttpServer() {
  server_->stop();
  thread_.join();
}

}  // namespace kvdepot::service
