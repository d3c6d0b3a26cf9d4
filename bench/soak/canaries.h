#pragma once

#include <absl/time/time.h>

#include <deque>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <random>

#include "bench/soak/soak_cluster.h"
#include "client/harness/paged_worker.h"
#include "kvdepot/v1/admin.pb.h"

namespace kvdepot::bench {

// Prompts that are stored only once, under several tenants, models and salts. So any hit of one
// that has been purged or has expired is a fault, which the workers' repeated prompts could never
// show.
class Canaries {
 public:
  // For the daemon's settings.
  static constexpr const char* kExpiringTenant = "c";
  static constexpr absl::Duration kMaxAge = absl::Seconds(3);

  static absl::StatusOr<std::unique_ptr<Canaries>> Create(const std::string& socket, uint64_t seed);

  // Stores one under each tenant, model and salt, as far as the daemon takes them.
  absl::Status Plant();
  // A purge of everything, or of one of their tenants, models or salts.
  v1::PurgeRequest RandomPurge();
  // After such a purge has succeeded. If it erased, their bytes must be gone from the files under
  // these folders, and from the cluster, which may be null.
  absl::Status OnPurged(const v1::PurgeRequest& request,
                        std::span<const std::filesystem::path> folders, SoakCluster* cluster);
  // Looks each up.
  absl::Status Check();

  nlohmann::ordered_json Figures() const;

 private:
  struct Engine {
    std::string tenant;
    std::string model;
    std::unique_ptr<harness::PagedWorker> kv;
    std::unique_ptr<Client> client;
  };
  struct Canary {
    const Engine* engine = nullptr;
    std::string salt;
    std::vector<Key> keys;
    std::string bytes;  // Its first few.
    absl::Time stored;  // No sooner than its store began.
    bool is_purged = false;
  };

  explicit Canaries(uint64_t seed) : random_(seed) {}

  std::mt19937_64 random_;
  std::deque<Engine> engines_;
  std::deque<Canary> canaries_;
  uint64_t purged_lookups_ = 0;
  uint64_t expired_lookups_ = 0;
  uint64_t other_lookups_ = 0;
  uint64_t other_hits_ = 0;  // These show that the first two could have hit.
  uint64_t erased_ = 0;
};

}  // namespace kvdepot::bench
