#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bench/tiers/tools.h"
#include "client/harness/process.h"

struct redisContext;

namespace kvdepot::bench {

// A Valkey or Redis server of one's own on loopback, which saves nothing. It is the valkey-server
// on the PATH if there is one.
class PrivateServer {
 public:
  using Words = std::vector<std::string>;

  // `settings` are arguments, such as {"--maxmemory", "8mb"}. With "--requirepass", or with
  // "--user admin on >PASSWORD", Call logs in.
  static absl::StatusOr<std::unique_ptr<PrivateServer>> Start(Words settings = {});

  // Starts it again on the same port, empty, having killed it if need be.
  absl::Status Restart();
  void Kill() { process_.reset(); }

  // The reply as text: one word, none for nil, or those of an array.
  absl::StatusOr<Words> Call(const Words& command);
  // One value of INFO, such as "used_memory"; empty if there is none.
  absl::StatusOr<std::string> Info(const std::string& name);

  std::string port() const { return std::to_string(port_); }
  const std::filesystem::path& folder() const { return folder_.path(); }
  std::string bus_port() const { return std::to_string(port_ + 1); }  // If it is a cluster's node.
  std::string address() const { return "127.0.0.1:" + port(); }
  std::string tls_address() const { return "127.0.0.1:" + bus_port(); }  // With --tls-cert-file.
  // Requires that it is not killed.
  harness::Process& process() { return *process_; }

 private:
  explicit PrivateServer(Words settings);

  absl::StatusOr<std::string> FindProgram() const;

  const Words settings_;
  const ScratchFolder folder_;
  int port_ = 0;
  std::unique_ptr<harness::Process> process_;
  std::unique_ptr<redisContext, void (*)(redisContext*)> connection_;
};

}  // namespace kvdepot::bench
