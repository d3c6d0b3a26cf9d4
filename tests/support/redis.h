// Real Valkey or Redis servers on loopback: one alone, or a cluster.

#pragma once

#include <functional>

#include "bench/tiers/private_server.h"
#include "tests/support/checks.h"

namespace kvdepot::test {

using bench::PrivateServer;

inline std::unique_ptr<PrivateServer> StartServer(PrivateServer::Words settings = {}) {
  return Must(PrivateServer::Start(std::move(settings)));
}

// One that also has a TLS port. The folder gets the files of MakeSecrets.
std::unique_ptr<PrivateServer> StartTlsServer(const std::filesystem::path& folder,
                                              bool verifies_clients = false);

// Three primaries with a replica each. It takes a few seconds to form.
class PrivateCluster {
 public:
  static constexpr size_t kShards = 3;

  PrivateCluster();

  // Of the primaries.
  std::vector<std::string> addresses() const;
  PrivateServer& primary(size_t shard) { return *primaries_.at(shard); }
  PrivateServer& replica(size_t shard) { return *replicas_.at(shard); }

  // Moves every slot that has keys from one shard to another. Calls `halfway` while all those
  // slots are on the move, and every other key has gone.
  void Reshard(size_t from, size_t to, const std::function<void()>& halfway = [] {});

  // With SIGKILL, once its replica has all its keys.
  void KillPrimary(size_t shard);
  // Returns once the replica has become primary(shard), and all servers agree.
  void AwaitFailover(size_t shard);

 private:
  // Whether all live servers know each other, and of these primaries.
  bool IsSettled();

  std::vector<std::unique_ptr<PrivateServer>> primaries_;
  std::vector<std::unique_ptr<PrivateServer>> replicas_;  // Null after a failover.
};

}  // namespace kvdepot::test
