#include "server/depot/quotas.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "common/status.h"
#include "server/depot/ids.h"

namespace kvdepot::depot {
namespace {

constexpr const char* kQuotasNote = "quotas";
constexpr size_t kMostQuotas = 4096;

std::optional<uint64_t> QuotaIn(const Quotas::Table& table, const Quotas::Name& name) {
  const auto found = table.find(name);
  return found == table.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

absl::Status Quotas::Load() {
  const auto bytes_of = [](const nlohmann::json& value) {
    return value.is_null() ? std::nullopt : std::optional(value.get<uint64_t>());
  };
  std::map<Name, Override> newest;
  const auto read = [&](const nlohmann::json& note) {
    std::map<Name, Override> saved;
    for (const nlohmann::json& quota : note.at("quotas")) {
      const Tier tier = quota.at("tier") == "disk" ? Tier::kDisk : Tier::kHostPool;
      saved[{quota.at("tenant"), tier}] = {bytes_of(quota.at("bytes")),
                                           bytes_of(quota.at("setting"))};
    }
    newest = std::move(saved);
  };
  KVD_RETURN_IF_ERROR(notes_.Read(kQuotasNote, read).status());
  const absl::MutexLock lock(&change_mutex_);
  overrides_ = std::move(newest);
  return absl::OkStatus();
}

void Quotas::Configure(Table settings) {
  const absl::MutexLock lock(&change_mutex_);
  const size_t ended = std::erase_if(overrides_, [&](const auto& each) {
    return each.second.setting != QuotaIn(settings, each.first);
  });
  settings_ = std::move(settings);
  Apply();
  if (const absl::Status saved = ended > 0 ? Save() : absl::OkStatus(); !saved.ok()) {
    spdlog::warn("a changed quota: {}", MessageOf(saved));
  }
}

absl::Status Quotas::Set(const Name& name, std::optional<uint64_t> bytes) {
  if (name.second == Tier::kDisk && tiers_.disk() == nullptr) {
    return absl::FailedPreconditionError("the daemon has no disk tier; set disk.path first");
  }
  const absl::MutexLock lock(&change_mutex_);
  if (const std::optional<uint64_t> setting = QuotaIn(settings_, name); bytes == setting) {
    overrides_.erase(name);
  } else if (overrides_.size() < kMostQuotas || overrides_.contains(name)) {
    overrides_[name] = {bytes, setting};
  } else {
    return absl::ResourceExhaustedError("there are too many tenants; lift unused quotas");
  }
  Apply();
  return Save();
}

Quotas::Table Quotas::in_effect() const {
  const absl::MutexLock lock(&mutex_);
  return in_effect_;
}

void Quotas::Apply() {
  Table now = settings_;
  for (const auto& [name, quota] : overrides_) {
    now.erase(name);
    if (quota.bytes) now[name] = *quota.bytes;
  }
  Table before;
  {
    const absl::MutexLock lock(&mutex_);
    before = std::exchange(in_effect_, now);
  }
  Table either = before;
  either.insert(now.begin(), now.end());
  for (const auto& [name, unused] : either) {
    const std::optional<uint64_t> bytes = QuotaIn(now, name);
    if (bytes == QuotaIn(before, name)) continue;
    if (name.second == Tier::kHostPool) {
      cache_.SetQuota(name.first, bytes);
    } else if (LowerTier* const disk = tiers_.disk()) {
      disk->tier().SetQuota(TenantId(name.first), bytes);
    }
  }
}

absl::Status Quotas::Save() const {
  if (!notes_.has_folder()) return absl::OkStatus();
  const auto json_of = [](std::optional<uint64_t> bytes) {
    return bytes ? nlohmann::json(*bytes) : nlohmann::json();
  };
  nlohmann::json list = nlohmann::json::array();
  for (const auto& [name, quota] : overrides_) {
    list.push_back({{"tenant", name.first},
                    {"tier", name.second == Tier::kDisk ? "disk" : "host"},
                    {"bytes", json_of(quota.bytes)},
                    {"setting", json_of(quota.setting)}});
  }
  return notes_.Write(kQuotasNote, {{"quotas", list}});
}

}  // namespace kvdepot::depot
