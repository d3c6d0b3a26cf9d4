#pragma once

#include <memory>
#include <thread>

#include "server/service/daemon.h"

namespace httplib {
class Server;
}

namespace kvdepot::service {

// Serves /metrics, /livez and /readyz, for as long as it lives.
class HttpServer {
 public:
  // Sets the address's port if that is 0.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Listen(const Daemon& daemon,
                                                            config::Address& address);
  ~HttpServer();

 private:
  explicit HttpServer(std::unique_ptr<httplib::Server> server);

  const std::unique_ptr<httplib::Server> server_;
  std::thread thread_;
};

}  // namespace kvdepot::service
