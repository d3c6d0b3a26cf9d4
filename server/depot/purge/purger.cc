#include "server/depot/purge/purger.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "common/status.h"
#include "server/cache/sweep.h"

namespace kvdepot::depot {
namespace {

constexpr const char* kPurgesNote = "purges";
constexpr absl::Duration kLongestLogExchange = absl::Seconds(5);

bool Unwatched(const Milestone& /*milestone*/) { return true; }

bool HasKind(const auto& targets, PurgeTarget::Kind kind) {
  const auto first = targets.lower_bound({kind});
  return first != targets.lower_bound({static_cast<PurgeTarget::Kind>(kind + 1)});
}

PurgeLog::Entries EntriesWhere(PurgeLog::Entries entries, auto keeps) {
  std::erase_if(entries, [&](const auto& each) { return !keeps(each.first, each.second); });
  return entries;
}

bool Erases(const PurgeTarget& /*target*/, const PurgeLog::Entry& entry) {
  return entry.erased > 0;
}

void AddSaved(PurgeLog& log, std::span<const PurgeLog::Entries> copies) {
  for (const PurgeLog::Entries& copy : copies) log.Add(copy, [] { return 0; });
}

// The purges of `all` that none of the copies has; none if there is no copy.
PurgeLog::Entries MissedBy(std::span<const PurgeLog::Entries> copies, const PurgeLog& all) {
  if (copies.empty()) return {};
  PurgeLog known;
  AddSaved(known, copies);
  return known.NewsIn(all.entries());
}

}  // namespace

absl::Status Purger::Load() {
  std::vector<Entries> on_disk;
  std::vector<Entries> in_pool;
  Entries unerased;
  const auto read = [&](Notes::Place place, std::vector<Entries>& copies) {
    const auto add = [&](const nlohmann::json& note) {
      Entries entries = PurgeLog::Decode(note.at("purges"));
      unerased.merge(PurgeLog::Decode(note.at("unerased")));
      copies.push_back(std::move(entries));
    };
    return parts_.notes.Read(kPurgesNote, add, place);
  };
  KVD_ASSIGN_OR_RETURN(const bool disk_is_sound, read(Notes::kDisk, on_disk));
  KVD_ASSIGN_OR_RETURN(const bool pool_is_sound, read(Notes::kPool, in_pool));
  AddSaved(parts_.log, on_disk);
  AddSaved(parts_.log, in_pool);
  // The disk tier brings a folder that has missed a purge up to date, but does not erase it.
  for (const Entries& copy : on_disk) {
    unerased.merge(EntriesWhere(MissedBy({&copy, 1}, parts_.log), Erases));
  }
  Entries missed = MissedBy(on_disk, parts_.log);
  missed.merge(MissedBy(in_pool, parts_.log));
  {
    const absl::MutexLock lock(&mutex_);
    unerased_ = unerased;
    ApplyOthers(missed);
    if (!(disk_is_sound && pool_is_sound) && on_disk.empty() && in_pool.empty()) {
      spdlog::warn("the cache starts empty, since the record of its purges is lost");
      Milestone unused;
      SweepHostPool({PurgeTarget()}, /*only_count=*/false, unused, Unwatched);
      KVD_RETURN_IF_ERROR(parts_.tiers.Purge({PurgeTarget()}, /*with_cluster=*/false).status);
    }
    // From now on, each folder can tell which purges it has missed.
    if (const absl::Status saved = Save(); !saved.ok())
      spdlog::warn("the purge log: {}", MessageOf(saved));
  }
  if (!unerased.empty()) CleanUpLater(std::move(unerased));
  Follow().IgnoreError();  // The cluster is left out until it succeeds.
  return absl::OkStatus();
}

absl::Status Purger::Preview(const PurgeRequest& request, const Progress& progress) {
  Milestone milestone;
  const Targets targets = WithNamespaces(EntriesFor(request));
  SweepHostPool(targets, /*only_count=*/true, milestone, progress);
  absl::Status status = SweepTiers(targets, tiers::Sweep::kCount, /*with_cluster=*/true, milestone);
  progress(milestone);
  return status;
}

absl::Status Purger::Purge(const PurgeRequest& request, const Progress& progress) {
  Milestone milestone;
  Entries entries;
  LowerTiers::Purged purged;
  {
    const absl::MutexLock lock(&mutex_);
    ReadClusterLog().IgnoreError();  // If the cluster is down, purging it fails too.
    entries = WithinLimit(EntriesFor(request));
    purged = Apply(entries, /*is_own=*/true, milestone, progress);
    WriteClusterLog().IgnoreError();  // That is checked below.
  }
  absl::Status status = parts_.tiers.Confirm(purged);
  if (status.ok()) {
    const absl::MutexLock lock(&mutex_);
    absl::Status shared = ReadClusterLog();
    if (shared.ok()) shared = WriteClusterLog();
    if (!shared.ok()) {
      status = absl::AbortedError(
          fmt::format("the cluster tier: the other daemons may not have learnt of it: {}; this "
                      "daemon is purged, so purge again",
                      MessageOf(shared)));
    }
  }
  status.Update(CleanUp(entries, /*with_cluster=*/true, milestone, progress));
  milestone.erased = request.erase && status.ok();
  progress(milestone);
  return status;
}

absl::Status Purger::Follow() {
  absl::Status status;
  {
    const absl::MutexLock lock(&mutex_);
    status = ReadClusterLog();
    if (status.ok()) WriteClusterLog().IgnoreError();  // The tier has counted the failure.
  }
  return parts_.tiers.Refresh(status);
}

PurgeLog::Entries Purger::EntriesFor(const PurgeRequest& request) const {
  const uint64_t serial = parts_.log.NextSerial();
  const PurgeLog::Entry entry{serial, request.erase ? serial : 0};
  const Selection& selection = request.selection;
  const Key tenant = selection.tenant ? TenantId(*selection.tenant) : Key{};
  Entries entries;
  if (!request.salt.empty()) {
    entries[{PurgeTarget::kSalt, tenant, PurgeTarget::SaltId(SaltTag(request.salt))}] = entry;
  } else if (!request.model.empty()) {
    entries[{PurgeTarget::kModel, tenant, ModelId(request.model)}] = entry;
  } else if (!selection.namespaces) {
    entries[{PurgeTarget::kAll, tenant}] = entry;
  }
  for (const auto& [id, its_tenant] : selection.namespaces.value_or(std::map<Key, Key>())) {
    entries[{PurgeTarget::kNamespace, its_tenant, id}] = entry;
  }
  return entries;
}

PurgeLog::Entries Purger::WithinLimit(Entries entries) const {
  Entries all = parts_.log.entries();
  all.insert(entries.begin(), entries.end());
  if (all.size() <= PurgeLog::kMostEntries) return entries;
  parts_.warnings.Raise(
      "the purge log was full, so a purge has dropped everything, which clears the log");
  const PurgeLog::Entry& entry = entries.begin()->second;
  const bool erases = entry.erased > 0 || !EntriesWhere(all, Erases).empty();
  return {{PurgeTarget(), {entry.purged, erases ? entry.purged : 0}}};
}

Purger::Targets Purger::WithNamespaces(const Entries& entries) const {
  Targets targets;
  for (const auto& [target, entry] : entries) targets.insert(target);
  if (!HasKind(targets, PurgeTarget::kModel)) return targets;
  for (const auto& [id, names] : parts_.directory.entries()) {
    if (names.SubjectAs(id).IsIn(entries)) {
      targets.insert({PurgeTarget::kNamespace, names.tenant_id, id});
    }
  }
  for (const auto& [account, usage] : parts_.ledger.List()) {
    if (account->SubjectWith(0).IsIn(entries)) {
      targets.insert({PurgeTarget::kNamespace, account->tenant_id, account->id});
    }
  }
  return targets;
}

void Purger::SweepHostPool(const Targets& targets, bool only_count, Milestone& milestone,
                           const Progress& progress) {
  using Action = cache::Sweep::Action;
  std::map<std::string, Key> tenant_ids;
  const auto subject_of = [&](const cache::Space& space, uint32_t salt) {
    const auto [at, is_new] = tenant_ids.try_emplace(space.tenant);
    if (is_new) at->second = TenantId(space.tenant);
    return PurgeSubject{{at->second, space.name_space}, {}, salt};
  };
  const auto is_whole = [&](const cache::Space& space) {
    return subject_of(space, 0).IsIn(targets);
  };
  const auto run = [&](cache::Sweep&& sweep) {
    const Milestone before = milestone;
    while (!sweep.done()) {
      sweep.Step();
      milestone.objects = before.objects + sweep.swept_objects();
      milestone.bytes = before.bytes + sweep.swept_bytes();
      milestone.total_objects = before.objects + sweep.total_objects();
      progress(milestone);
    }
  };
  run({parts_.cache, is_whole, only_count ? Action::kList : Action::kPurge});
  if (!HasKind(targets, PurgeTarget::kSalt)) return;
  run({parts_.cache, std::not_fn(is_whole), only_count ? Action::kList : Action::kPurgeSome,
       [&](const cache::Object& object) {
         const uint32_t salt = object.provenance().salt;
         return salt != 0 && subject_of(object.shelf().space, salt).IsIn(targets);
       }});
}

absl::Status Purger::SweepTiers(const Targets& targets, tiers::Sweep::Action action,
                                bool with_cluster, Milestone& milestone) {
  // An earlier release recorded neither salts nor names, so what it stored could be anybody's.
  const Directory::Entries named = parts_.directory.entries();
  std::set<std::pair<PurgeTarget::Kind, Key>> kinds_and_tenants;
  for (const PurgeTarget& target : targets) kinds_and_tenants.emplace(target.kind, target.tenant);
  const auto could_be_meant = [&](const tiers::Scope& scope, const Provenance& provenance) {
    const auto has = [&](PurgeTarget::Kind kind) {
      return kinds_and_tenants.contains({kind, Key{}}) ||
             kinds_and_tenants.contains({kind, scope.tenant});
    };
    return (provenance.is_unknown() && has(PurgeTarget::kSalt)) ||
           (has(PurgeTarget::kModel) && !named.contains(scope.name_space));
  };
  const auto selects = [&](const tiers::Scope& scope, const Provenance& provenance) {
    return PurgeSubject{scope, {}, provenance.salt}.IsIn(targets) ||
           (action == tiers::Sweep::kErase && could_be_meant(scope, provenance));
  };
  return parts_.tiers.Run({action, selects, [this] { return !closed_; }}, with_cluster, milestone);
}

LowerTiers::Purged Purger::Apply(const Entries& entries, bool is_own, Milestone& milestone,
                                 const Progress& progress) {
  const auto new_epoch = [this] { return parts_.cache.NewEpoch(); };
  const auto has_token = [](const PurgeTarget& target, const auto&) { return target.has_token(); };
  const Entries rekeyed = EntriesWhere(entries, std::not_fn(has_token));

  // The tiers go first, or a lookup could bring their objects back into the host pool.
  parts_.log.Add(rekeyed, new_epoch);
  const Targets targets = WithNamespaces(entries);
  LowerTiers::Purged purged = parts_.tiers.Purge(targets, /*with_cluster=*/is_own);
  for (const PurgeTarget& target : targets) {
    if (target.kind == PurgeTarget::kSalt) parts_.cache.StopWritersOf(target.salt());
  }
  SweepHostPool(targets, /*only_count=*/false, milestone, progress);
  for (const auto& [account, usage] : parts_.ledger.List()) {
    if (account->SubjectWith(0).IsIn(targets)) account->has_moved_bytes = false;
  }
  parts_.pins.Forget([&](const tiers::Scope& scope) { return PurgeSubject{scope}.IsIn(targets); });

  // Such an entry replaces others, which the cluster needs until it has its new token.
  if (purged.witness.ok()) parts_.log.Add(EntriesWhere(entries, has_token), new_epoch);
  for (const auto& [target, entry] : EntriesWhere(entries, Erases)) unerased_[target] = entry;
  if (const absl::Status saved = Save(); !saved.ok() && !rekeyed.empty()) {
    purged.status.Update(Within("the purge", saved));
  }
  return purged;
}

void Purger::ApplyOthers(const Entries& entries) {
  if (entries.empty()) return;
  Milestone milestone;
  const absl::Status status = Apply(entries, /*is_own=*/false, milestone, Unwatched).status;
  spdlog::info("applied {} purges that were made elsewhere, which took {} objects of the host pool",
               entries.size(), milestone.objects);
  if (!status.ok()) parts_.warnings.Raise("another daemon's purge: " + MessageOf(status));
  CleanUpLater(entries);
}

absl::Status Purger::ReadClusterLog() {
  LowerTier* const cluster = parts_.tiers.cluster();
  if (cluster == nullptr) return absl::OkStatus();
  KVD_ASSIGN_OR_RETURN(std::vector<std::string> copies,
                       cluster->tier().ReadNote(kPurgesNote, absl::Now() + kLongestLogExchange));
  copies.resize(1);
  if (copies.front() == cluster_text_) return absl::OkStatus();
  cluster_text_ = std::move(copies.front());

  Entries theirs;
  const auto read = [&](const nlohmann::json& note) {
    theirs = PurgeLog::Decode(note.at("purges"));
  };
  if (!cluster_text_.empty() && !ParseNote(cluster_text_, read)) {
    parts_.warnings.Raise(
        "the cluster's purge log is damaged; check that nothing else uses cluster.key_prefix");
  }
  ApplyOthers(parts_.log.NewsIn(theirs));
  return absl::OkStatus();
}

absl::Status Purger::WriteClusterLog() {
  LowerTier* const cluster = parts_.tiers.cluster();
  const uint64_t version = parts_.log.version();
  if (cluster == nullptr || version == 0) return absl::OkStatus();
  if (std::exchange(own_text_version_, version) != version) {
    own_text_ = TextOfNote({{"purges", PurgeLog::Encode(parts_.log.entries())}});
  }
  if (own_text_ == cluster_text_) return absl::OkStatus();
  return cluster->tier().WriteNote(kPurgesNote, own_text_, absl::Now() + kLongestLogExchange);
}

absl::Status Purger::Save() const {
  if (!parts_.notes.has_folder()) return absl::OkStatus();
  return parts_.notes.Write(kPurgesNote, {{"purges", PurgeLog::Encode(parts_.log.entries())},
                                          {"unerased", PurgeLog::Encode(unerased_)}});
}

absl::Status Purger::CleanUp(const Entries& entries, bool with_cluster, Milestone& milestone,
                             const Progress& progress) {
  const Entries erased = EntriesWhere(entries, Erases);
  const Targets dropped = WithNamespaces(EntriesWhere(entries, std::not_fn(Erases)));
  if (Milestone unused; HasKind(dropped, PurgeTarget::kSalt)) {
    KVD_RETURN_IF_ERROR(SweepTiers(dropped, tiers::Sweep::kDrop, /*with_cluster=*/false, unused));
  }
  if (erased.empty()) return absl::OkStatus();

  const absl::MutexLock erasing(&erase_mutex_);
  // The host pool goes first. That waits for the writes of purged objects to the tiers, too.
  KVD_RETURN_IF_ERROR(parts_.cache.EraseUnusedMemory([&] {
    parts_.expire_leases();
    progress(milestone);
    return !closed_;
  }));
  KVD_RETURN_IF_ERROR(
      SweepTiers(WithNamespaces(erased), tiers::Sweep::kErase, with_cluster, milestone));

  const absl::MutexLock lock(&mutex_);
  std::erase_if(unerased_, [&](const auto& each) {
    const auto done = erased.find(each.first);
    return done != erased.end() && done->second.erased >= each.second.erased;
  });
  Save().IgnoreError();  // At worst, the next daemon erases again.
  return absl::OkStatus();
}

void Purger::CleanUpLater(Entries entries) {
  eraser_.Post([this, entries = std::move(entries)] {
    Milestone unused;
    const absl::Status status = CleanUp(entries, /*with_cluster=*/false, unused, Unwatched);
    if (status.ok() && !EntriesWhere(entries, Erases).empty()) spdlog::info("an erasure is done");
    if (status.ok() || closed_) return;
    parts_.warnings.Raise(fmt::format(
        "the bytes of a purge are still here: {}; run it on this daemon", MessageOf(status)));
  });
}

}  // namespace kvdepot::depot
