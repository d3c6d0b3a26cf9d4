#pragma once

#include "bench/tiers/private_server.h"
#include "bench/tiers/private_store.h"

namespace kvdepot::bench {

// What the soak's cluster tier is on: a Valkey or Redis server, or a store and its helper.
class SoakCluster {
 public:
  using Values = std::map<std::string, std::string>;

  // `kind` is redis, mooncake or s3.
  static absl::StatusOr<std::unique_ptr<SoakCluster>> Start(const std::string& kind);

  // A line of the daemon's settings.
  std::string setting() const {
    return helper_ ? "cluster.helper: " + helper_->socket()
                   : "cluster.addresses: " + server_->address();
  }

  harness::Process& process() { return store_ ? store_->process() : server_->process(); }
  absl::Status Restart() { return store_ ? store_->Restart() : server_->Restart(); }
  // Null if there is none.
  PrivateHelper* helper() { return helper_.get(); }

  // Of all records, by key.
  absl::StatusOr<Values> StoredValues();

 private:
  std::unique_ptr<PrivateServer> server_;
  std::unique_ptr<PrivateStore> store_;
  std::unique_ptr<PrivateHelper> helper_;
};

}  // namespace kvdepot::bench
