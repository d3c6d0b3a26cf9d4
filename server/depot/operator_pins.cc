#include "server/depot/operator_pins.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "common/status.h"
#include "common/text.h"
#include "server/cache/sweep.h"

namespace kvdepot::depot {
namespace {

constexpr const char* kPinsNote = "pins";

}  // namespace

absl::Status OperatorPins::Load() {
  std::map<tiers::Scope, KeySet> newest;
  const auto read = [&](const nlohmann::json& note) {
    std::map<tiers::Scope, KeySet> saved;
    for (const nlohmann::json& pins : note.at("pins")) {
      KeySet& keys = saved[{KeyInNote(pins.at("tenant")), KeyInNote(pins.at("namespace"))}];
      for (const nlohmann::json& key : pins.at("keys")) keys.insert(KeyInNote(key));
    }
    newest = std::move(saved);
  };
  KVD_RETURN_IF_ERROR(notes_.Read(kPinsNote, read).status());
  const absl::MutexLock lock(&mutex_);
  for (auto& [scope, keys] : newest) Replace(scope, std::move(keys));
  return absl::OkStatus();
}

absl::Status OperatorPins::Pin(const Selection& selection, const Progress& progress) {
  const absl::MutexLock lock(&mutex_);
  std::map<Key, tiers::Scope> scopes;
  std::map<Key, KeySet> more;
  const auto selects_space = [&](const cache::Space& space) {
    if (!selection.Covers(space)) return false;
    scopes[space.name_space] = {TenantId(space.tenant), space.name_space};
    return true;
  };
  const auto is_new = [&](const cache::Object& object) {
    return !object.held() && selection.Covers(object.key());
  };
  cache::Sweep sweep(cache_, selects_space, cache::Sweep::Action::kList, is_new);
  while (!sweep.done()) {
    for (const cache::Event& object : sweep.Step()) more[object.name_space].insert(object.key);
  }
  KVD_RETURN_IF_ERROR(CheckFits(sweep.swept_bytes(), pool_bytes_));

  for (auto& [name_space, keys] : more) {
    const tiers::Scope& scope = scopes.at(name_space);
    if (const auto earlier = pinned_.find(scope); earlier != pinned_.end()) {
      keys.insert(earlier->second->begin(), earlier->second->end());
    }
    Replace(scope, std::move(keys));
  }
  return Apply(selection, progress);
}

absl::Status OperatorPins::Unpin(const Selection& selection, const Progress& progress) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [scope, keys] : Pinned(pinned_)) {
    if (!selection.Covers(scope)) continue;
    KeySet left;
    for (const Key& key : *keys) {
      if (!selection.Covers(key)) left.insert(key);
    }
    Replace(scope, std::move(left));
  }
  absl::Status saved = Apply(selection, progress);
  cache_.Trim();
  return saved;
}

void OperatorPins::Forget(absl::FunctionRef<bool(const tiers::Scope&)> is_purged) {
  const absl::MutexLock lock(&mutex_);
  const Pinned before = pinned_;
  for (const auto& [scope, keys] : before) {
    if (is_purged(scope)) Replace(scope, {});
  }
  if (pinned_.size() == before.size()) return;
  if (const absl::Status saved = Save(); !saved.ok()) {
    spdlog::warn("the end of a purged namespace's pins: {}", MessageOf(saved));
  }
}

absl::Status OperatorPins::SetPoolBytes(uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  if (bytes < pool_bytes_) KVD_RETURN_IF_ERROR(CheckFits(0, bytes));
  pool_bytes_ = bytes;
  return absl::OkStatus();
}

absl::Status OperatorPins::CheckFits(uint64_t more_bytes, uint64_t pool_bytes) const {
  uint64_t pinned = more_bytes;
  for (const auto& [id, usage] : cache_.UsageByNamespace()) pinned += usage.held_bytes;
  if (pinned <= pool_bytes - pool_bytes / 10) return absl::OkStatus();
  return absl::FailedPreconditionError(
      fmt::format("{} would be pinned in a host pool of {}, and new stores need a tenth of it; "
                  "unpin something, or pin only one prompt with --request",
                  FormatBytes(pinned), FormatBytes(pool_bytes)));
}

void OperatorPins::Replace(const tiers::Scope& scope, KeySet keys) {
  pinned_.erase(scope);
  if (keys.empty()) return cache_.SetPinnedKeys(scope.name_space, nullptr);
  cache_.SetPinnedKeys(scope.name_space,
                       pinned_[scope] = std::make_shared<KeySet>(std::move(keys)));
}

absl::Status OperatorPins::Apply(const Selection& selection, const Progress& progress) {
  cache::Sweep sweep(
      cache_, [&](const cache::Space& space) { return selection.Covers(space); },
      cache::Sweep::Action::kPin,
      [&](const cache::Object& object) { return selection.Covers(object.key()); });
  while (!sweep.done()) {
    sweep.Step();
    progress({sweep.swept_objects(), sweep.swept_bytes(), sweep.total_objects()});
  }
  return Save();
}

absl::Status OperatorPins::Save() const {
  if (!notes_.has_folder()) return absl::OkStatus();
  nlohmann::json list = nlohmann::json::array();
  for (const auto& [scope, keys] : pinned_) {
    nlohmann::json texts = nlohmann::json::array();
    for (const Key& key : *keys) texts.push_back(HexOf(key));
    list.push_back({{"tenant", HexOf(scope.tenant)},
                    {"namespace", HexOf(scope.name_space)},
                    {"keys", std::move(texts)}});
  }
  return notes_.Write(kPinsNote, {{"pins", std::move(list)}});
}

}  // namespace kvdepot::depot
