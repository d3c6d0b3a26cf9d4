#include "bench/soak/canaries.h"

#include <absl/time/clock.h>

#include <fstream>
#include <sstream>

#include "client/harness/prompt.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

constexpr harness::ModelShape kCanaryShape{.layers = 1, .heads = 1, .head_size = 8};
constexpr std::array kCanaryTenants = {"a", "b", Canaries::kExpiringTenant};
constexpr std::array kCanaryModels = {"canary-1", "canary-2"};
constexpr std::array kCanarySalts = {"", "salt-1", "salt-2"};
constexpr size_t kMostCanaries = 72;

// By the name of the file, or by the key in the cluster.
absl::StatusOr<SoakCluster::Values> AllStoredBytes(std::span<const std::filesystem::path> folders,
                                                   SoakCluster* cluster) {
  SoakCluster::Values all;
  if (cluster != nullptr) {
    KVD_ASSIGN_OR_RETURN(all, cluster->StoredValues());
  }
  for (const std::filesystem::path& folder : folders) {
    for (const auto& file : std::filesystem::recursive_directory_iterator(folder)) {
      if (std::error_code gone; file.is_regular_file(gone)) {
        all[file.path()] = (std::ostringstream() << std::ifstream(file.path()).rdbuf()).str();
      }
    }
  }
  return all;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Canaries>> Canaries::Create(const std::string& socket,
                                                           uint64_t seed) {
  std::unique_ptr<Canaries> canaries(new Canaries(seed));
  for (const char* const tenant : kCanaryTenants) {
    for (const char* const model : kCanaryModels) {
      Engine& engine = canaries->engines_.emplace_back(Engine{tenant, model});
      KVD_ASSIGN_OR_RETURN(engine.kv,
                           harness::PagedWorker::Create(harness::Backend::kCpu, kCanaryShape, 1));
      ClientOptions options = engine.kv->Options();
      options.socket = socket;
      options.tenant = tenant;
      options.name_space.model = model;
      KVD_ASSIGN_OR_RETURN(engine.client, Client::Create(options));
    }
  }
  return canaries;
}

absl::Status Canaries::Plant() {
  constexpr std::array<int64_t, 1> kBlock = {0};
  for (const Engine& engine : engines_) {
    if (!engine.client->WaitUntilAttached(std::chrono::seconds(1)).ok()) continue;
    for (const char* const salt : kCanarySalts) {
      Canary canary{&engine, salt, harness::PromptKeys(random_(), 1)};
      KVD_RETURN_IF_ERROR(engine.kv->Fill(canary.keys, engine.kv->SlotsOf(kBlock)));
      canary.bytes.assign(reinterpret_cast<const char*>(engine.kv->memory().bytes().data()), 32);
      const Outcome outcome =
          engine.client->Store({.keys = canary.keys, .addresses = {Blocks{kBlock}}, .salt = salt})
              .Wait();
      canary.stored = absl::Now();
      if (outcome.stored_objects > 0) canaries_.push_back(std::move(canary));
    }
  }
  while (canaries_.size() > kMostCanaries) canaries_.pop_front();
  return absl::OkStatus();
}

v1::PurgeRequest Canaries::RandomPurge() {
  v1::PurgeRequest request;
  request.set_erase(random_() % 2 == 0);
  const std::string tenant = kCanaryTenants.at(random_() % 2);
  const uint64_t dice = random_() % 8;
  if (dice == 0) {
    request.mutable_selection()->set_all(true);
  } else if (dice < 3) {
    request.mutable_selection()->set_tenant(tenant);
  } else {
    v1::PurgeRequest::Named& named = dice < 5 ? *request.mutable_model() : *request.mutable_salt();
    named.set_name(dice < 5 ? kCanaryModels.at(random_() % 2) : kCanarySalts.at(1 + random_() % 2));
    if (random_() % 2 == 0) named.set_tenant(tenant);
  }
  return request;
}

absl::Status Canaries::OnPurged(const v1::PurgeRequest& request,
                                std::span<const std::filesystem::path> folders,
                                SoakCluster* cluster) {
  const std::string tenant =
      request.selection().tenant() + request.model().tenant() + request.salt().tenant();
  SoakCluster::Values stored;
  if (request.erase()) {
    KVD_ASSIGN_OR_RETURN(stored, AllStoredBytes(folders, cluster));
  }
  for (Canary& canary : canaries_) {
    if ((!tenant.empty() && canary.engine->tenant != tenant) ||
        (request.has_model() && canary.engine->model != request.model().name()) ||
        (request.has_salt() && canary.salt != request.salt().name())) {
      continue;
    }
    canary.is_purged = true;
    if (!request.erase()) continue;
    for (const auto& [place, bytes] : stored) {
      if (memmem(bytes.data(), bytes.size(), canary.bytes.data(), canary.bytes.size()) != nullptr) {
        return absl::DataLossError(
            fmt::format("bytes are left in {} after {}", place, request.ShortDebugString()));
      }
    }
    ++erased_;
  }
  return absl::OkStatus();
}

absl::Status Canaries::Check() {
  for (const Canary& canary : canaries_) {
    const Engine& engine = *canary.engine;
    const bool has_expired =
        engine.tenant == kExpiringTenant && absl::Now() > canary.stored + kMaxAge;
    const Hit hit = engine.client->Lookup(canary.keys, {.salt = canary.salt}).get();
    engine.client->Release(hit.lease);
    if (!hit.status.ok()) continue;
    ++(canary.is_purged ? purged_lookups_ : has_expired ? expired_lookups_ : other_lookups_);
    if (hit.chunks == 0) continue;
    if (canary.is_purged || has_expired) {
      return absl::DataLossError(
          fmt::format("a prompt has hit after it {}: tenant {}, model {}, salt \"{}\", {} from "
                      "disk, {} from the cluster",
                      canary.is_purged ? "was purged" : "expired", engine.tenant, engine.model,
                      canary.salt, hit.disk_chunks, hit.cluster_chunks));
    }
    ++other_hits_;
  }
  return absl::OkStatus();
}

nlohmann::ordered_json Canaries::Figures() const {
  return {{"purged_lookups", purged_lookups_},
          {"expired_lookups", expired_lookups_},
          {"other_lookups", other_lookups_},
          {"other_hits", other_hits_},
          {"erased", erased_}};
}

}  // namespace kvdepot::bench
