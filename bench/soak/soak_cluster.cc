#include "bench/soak/soak_cluster.h"

#include "common/status.h"

namespace kvdepot::bench {

absl::StatusOr<std::unique_ptr<SoakCluster>> SoakCluster::Start(const std::string& kind) {
  auto cluster = std::make_unique<SoakCluster>();
  if (kind == "redis") {
    KVD_ASSIGN_OR_RETURN(
        cluster->server_,
        PrivateServer::Start({"--maxmemory", "24mb", "--maxmemory-policy", "allkeys-lru"}));
    return cluster;
  }
  KVD_ASSIGN_OR_RETURN(cluster->store_, PrivateStore::Start({.kind = kind, .mebibytes = 32}));
  KVD_ASSIGN_OR_RETURN(cluster->helper_, PrivateHelper::Start(cluster->store_->HelperCommand()));
  return cluster;
}

absl::StatusOr<SoakCluster::Values> SoakCluster::StoredValues() {
  if (store_) return store_->Dump();
  Values all;
  KVD_ASSIGN_OR_RETURN(const PrivateServer::Words keys, server_->Call({"KEYS", "*"}));
  for (const std::string& key : keys) {
    KVD_ASSIGN_OR_RETURN(const PrivateServer::Words value, server_->Call({"GET", key}));
    for (const std::string& bytes : value) all[key] += bytes;
  }
  return all;
}

}  // namespace kvdepot::bench
