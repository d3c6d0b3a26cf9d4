#include "server/tiers/disk/catalog.h"

#include <algorithm>

namespace kvdepot::tiers::disk {
namespace {

// By the number of laps that have found no gap large enough, as can happen with mixed sizes.
constexpr std::array kProtectedShares = {kProtectedShare, 0.5, 0.0};

}  // namespace

Catalog::Catalog(const Manifest& manifest, Tokens tokens, std::deque<Listing> listings)
    : ring_bytes_(manifest.ring_bytes()),
      slots_(manifest.index_slots),
      most_tokens_(manifest.most_tokens()),
      tokens_(std::move(tokens)),
      ring_(std::move(listings)) {
  std::ranges::sort(ring_, {}, &Listing::position);
  uint64_t next_slot = 0;
  if (!ring_.empty()) {
    search_start_ = next_position_ = ring_.back().position + WholeBlocks(ring_.back().bytes);
    next_slot = ring_.back().slot + 1;
  }
  while (!ring_.empty() && IsOverwritten(ring_.front())) ring_.pop_front();
  std::vector<bool> taken(slots_);
  for (const Listing& listing : ring_) taken[listing.slot] = true;
  for (uint64_t i = next_slot; i < next_slot + slots_; ++i) {
    if (!taken[i % slots_]) free_slots_.push_back(i % slots_);
  }

  absl::flat_hash_map<Scope, Generation> generations;
  live_.reserve(ring_.size());
  for (Listing& listing : ring_) {
    const auto [at, is_new] = generations.try_emplace(listing.scope);
    if (is_new) at->second = tokens_.GenerationOf(listing.scope);
    if (listing.generation == at->second) Publish(listing);
  }
}

Generation Catalog::GenerationOf(const Scope& scope) const {
  const absl::ReaderMutexLock lock(&mutex_);
  return tokens_.GenerationOf(scope);
}

void Catalog::Purge(Breadth breadth, const Scope& scope, uint64_t serial) {
  const absl::MutexLock lock(&mutex_);
  if (tokens_.Apply({serial, TokenId(breadth, scope)}, most_tokens_))
    breadth = Breadth::kEverything;
  for (const Listing& listing : ring_) {
    if (breadth >= Breadth::kTenant && listing.scope.tenant != scope.tenant) continue;
    if (breadth >= Breadth::kNamespace && listing.scope.name_space != scope.name_space) continue;
    Withdraw(listing);
  }
}

Tokens Catalog::tokens() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return tokens_;
}

std::optional<Listing> Catalog::Find(const Key& id) const {
  const absl::ReaderMutexLock lock(&mutex_);
  const auto found = live_.find(id);
  return found == live_.end() ? std::nullopt : std::optional(*found->second);
}

bool Catalog::Renew(const Key& id, uint32_t oldest) {
  const absl::MutexLock lock(&mutex_);
  const auto found = live_.find(id);
  if (found == live_.end() || found->second->provenance.stored_at < oldest) return false;
  Listing& listing = *found->second;
  if (Quota* const quota = QuotaOf(listing)) {
    if (listing.period != period_) quota->held_bytes += WholeBlocks(listing.bytes);
    AddOffer(listing, *quota);
  }
  RemoveWeight(listing);
  AddWeight(listing);
  return true;
}

void Catalog::Hold(bool hold) {
  const absl::MutexLock lock(&mutex_);
  holding_ = hold;
  for (auto& [tenant, quota] : quotas_) quota.held_bytes = 0;
  ++period_;
  search_start_ = next_position_;
}

Catalog::Room Catalog::Place(Listing& listing, Clearance& clearance) {
  constexpr size_t kMostKeptInARound = 16384;
  const uint64_t bytes = WholeBlocks(listing.bytes);
  if (bytes == 0 || bytes > ring_bytes_) return Room::kNone;
  const uint64_t weight = WeightOf(listing.bytes);
  const absl::MutexLock lock(&mutex_);
  if (!clearance.start) clearance.start = next_position_;
  const auto held = holding_ ? weights_.find(period_) : weights_.end();
  if (held != weights_.end() && held->second + weight > ring_bytes_) return Room::kNone;
  Quota* const quota = QuotaOf(listing);
  if (quota != nullptr && (holding_ ? quota->held_bytes : 0) + bytes > quota->bytes) {
    return Room::kNone;
  }

  while (!ring_.empty() &&
         (free_slots_.empty() || ring_.front().position + ring_bytes_ < next_position_ + bytes)) {
    const Listing& first = ring_.front();
    if (first.position >= *clearance.start || clearance.kept.size() >= kMostKeptInARound) {
      return Room::kInNextRound;
    }
    const uint64_t laps = (next_position_ - search_start_) / ring_bytes_;
    if (laps > 0) {
      failed_laps_ = std::min<uint64_t>(laps, kProtectedShares.size() - 1);
      failed_laps_until_ = next_position_ + ring_bytes_ / 16;
    }
    const bool is_live = !IsOverwritten(first) && IsLive(first);
    if (is_live && holding_ && first.period == period_) {
      if (laps >= kProtectedShares.size()) return Room::kNone;
      StepOverFirst(clearance);
    } else if (is_live && IsRecent(first, weight)) {
      StepOverFirst(clearance);
    } else {
      DropFirst(clearance);
    }
  }
  if (quota != nullptr) quota->held_bytes += bytes;
  listing.position = next_position_;
  listing.slot = free_slots_.front();
  free_slots_.pop_front();
  search_start_ = next_position_ += bytes;
  ring_.push_back(listing);
  return Room::kFound;
}

bool Catalog::IsLive(const Listing& listing) const {
  const auto found = live_.find(listing.id);
  return found != live_.end() && found->second == &listing;
}

bool Catalog::IsRecent(const Listing& listing, uint64_t weight) const {
  const double share = kProtectedShares.at(next_position_ < failed_laps_until_ ? failed_laps_ : 0);
  const auto most = static_cast<uint64_t>(static_cast<double>(ring_bytes_) * share);
  uint64_t later = live_weight_ + weight;
  for (const auto& [period, of_period] : weights_) {
    if (period > listing.period || later <= most) break;
    later -= of_period;
  }
  return later <= most;
}

void Catalog::StepOverFirst(Clearance& clearance) {
  Listing& kept = ring_.emplace_back(ring_.front());
  ring_.pop_front();
  kept.position += ring_bytes_;
  live_[kept.id] = &kept;
  next_position_ = kept.position + WholeBlocks(kept.bytes);
  clearance.kept.emplace_back(kept.slot, kept.position);
}

void Catalog::DropFirst(Clearance& clearance) {
  Withdraw(ring_.front());
  clearance.emptied.push_back(ring_.front().slot);
  free_slots_.push_back(ring_.front().slot);
  ring_.pop_front();
}

void Catalog::Add(const Listing& listing) {
  const absl::MutexLock lock(&mutex_);
  const auto placed = std::ranges::lower_bound(ring_, listing.position, {}, &Listing::position);
  if (placed == ring_.end() || placed->position != listing.position) return;
  placed->checksum = listing.checksum;
  if (listing.generation == tokens_.GenerationOf(listing.scope)) Publish(*placed);
}

bool Catalog::Forget(const Listing& listing) {
  const absl::MutexLock lock(&mutex_);
  return Withdraw(listing);
}

void Catalog::ForgetAll() {
  const absl::MutexLock lock(&mutex_);
  live_.clear();
  for (const Listing& listing : ring_) free_slots_.push_back(listing.slot);
  ring_.clear();
  weights_.clear();
  holdings_.clear();
  for (auto& [tenant, quota] : quotas_) quota = {quota.bytes};
  live_bytes_ = live_weight_ = 0;
}

bool Catalog::ScanSome(const Sweep& sweep, Scan& scan, Clearance& clearance) {
  constexpr ptrdiff_t kAtOnce = 2048;
  const absl::MutexLock lock(&mutex_);
  auto next = std::ranges::lower_bound(ring_, scan.position, {}, &Listing::position);
  for (const auto end = next + std::min(kAtOnce, ring_.end() - next); next != end; ++next) {
    const bool is_live = IsLive(*next);
    const bool is_selected = is_live && sweep.selects(next->scope, next->provenance);
    if (is_selected) scan.found += {1, next->bytes};
    if (is_selected ? sweep.action != Sweep::kCount : !is_live && sweep.action == Sweep::kErase) {
      Withdraw(*next);
      clearance.emptied.push_back(next->slot);
    }
    scan.position = next->position + 1;
  }
  return next != ring_.end();
}

Listing Catalog::NextGap(uint64_t& offset, uint64_t most_bytes) const {
  const absl::ReaderMutexLock lock(&mutex_);
  // All records lie within one ring's length before the next position. Counted one lap later, no
  // position in that range is negative.
  const uint64_t lapped =
      next_position_ + (offset + ring_bytes_ - next_position_ % ring_bytes_) % ring_bytes_;
  const uint64_t end =
      std::min(lapped + std::min(most_bytes, ring_bytes_ - offset), next_position_ + ring_bytes_);
  const auto start_of = [this](const Listing& listing) { return listing.position + ring_bytes_; };
  const auto end_of = [&](const Listing& listing) {
    return start_of(listing) + WholeBlocks(listing.bytes);
  };
  uint64_t first = lapped;
  uint64_t last = end;
  for (auto next = std::ranges::upper_bound(ring_, lapped, {}, end_of);
       next != ring_.end() && start_of(*next) < last; ++next) {
    if (!IsLive(*next)) continue;
    if (start_of(*next) > first) {
      last = start_of(*next);
    } else {
      first = std::min(end_of(*next), last);
    }
  }
  offset += last - lapped;
  return {.bytes = last - first, .position = first};
}

void Catalog::SetQuota(const Key& tenant, std::optional<uint64_t> bytes) {
  const absl::MutexLock lock(&mutex_);
  if (!bytes) {
    quotas_.erase(tenant);
    return;
  }
  const auto [at, is_new] = quotas_.try_emplace(tenant);
  Quota& quota = at->second;
  quota.bytes = *bytes;
  for (auto listing = ring_.begin(); is_new && listing != ring_.end(); ++listing) {
    if (listing->scope.tenant != tenant || !IsLive(*listing)) continue;
    quota.used += {1, WholeBlocks(listing->bytes)};
    AddOffer(*listing, quota);
  }
  Trim(quota);
}

double Catalog::ShareOf(uint64_t bytes, const Key& tenant) const {
  const double of_ring = static_cast<double>(WeightOf(bytes)) / static_cast<double>(ring_bytes_);
  const absl::ReaderMutexLock lock(&mutex_);
  const auto quota = quotas_.find(tenant);
  if (quota == quotas_.end()) return of_ring;
  return std::max(of_ring, static_cast<double>(WholeBlocks(bytes)) /
                               static_cast<double>(quota->second.bytes + 1));
}

Catalog::Quota* Catalog::QuotaOf(const Listing& listing) {
  const auto found = quotas_.find(listing.scope.tenant);
  return found == quotas_.end() ? nullptr : &found->second;
}

void Catalog::AddOffer(Listing& listing, Quota& quota) {
  listing.offer = ++quota.offers;
  quota.order.emplace_back(listing.id, listing.offer);
  if (quota.order.size() < 2 * quota.used.records + 64) return;
  std::erase_if(quota.order, [this](const auto& offer) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const auto found = live_.find(offer.first);
    return found == live_.end() || found->second->offer != offer.second;
  });
}

void Catalog::Trim(Quota& quota) {
  for (; quota.used.bytes > quota.bytes; quota.order.pop_front()) {
    const auto& [id, offer] = quota.order.front();
    const auto found = live_.find(id);
    if (found != live_.end() && found->second->offer == offer) Withdraw(*found->second);
  }
}

Amount Catalog::usage() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return {live_.size(), live_bytes_};
}

std::map<Scope, Amount> Catalog::Holdings() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return {holdings_.begin(), holdings_.end()};
}

void Catalog::Publish(Listing& listing) {
  if (const auto older = live_.find(listing.id); older != live_.end()) Withdraw(*older->second);
  const Amount amount{1, WholeBlocks(listing.bytes)};
  live_[listing.id] = &listing;
  live_bytes_ += amount.bytes;
  holdings_[listing.scope] += amount;
  AddWeight(listing);
  if (Quota* const quota = QuotaOf(listing)) {
    quota->used += amount;
    AddOffer(listing, *quota);
    Trim(*quota);
  }
}

void Catalog::AddWeight(Listing& listing) {
  listing.period = period_;
  live_weight_ += WeightOf(listing.bytes);
  const uint64_t of_period = weights_[period_] += WeightOf(listing.bytes);
  if (!holding_ && of_period >= ring_bytes_ / 64) ++period_;
}

void Catalog::RemoveWeight(const Listing& listing) {
  live_weight_ -= WeightOf(listing.bytes);
  const uint64_t left = weights_[listing.period] -= WeightOf(listing.bytes);
  if (left == 0) weights_.erase(listing.period);
}

bool Catalog::Withdraw(const Listing& listing) {
  const auto found = live_.find(listing.id);
  if (found == live_.end() || found->second->position != listing.position) return false;
  RemoveWeight(*found->second);
  live_.erase(found);
  live_bytes_ -= WholeBlocks(listing.bytes);
  const Amount less{-uint64_t{1}, -WholeBlocks(listing.bytes)};
  Amount& held = holdings_[listing.scope];
  held += less;
  if (held.records == 0) holdings_.erase(listing.scope);
  if (Quota* const quota = QuotaOf(listing)) quota->used += less;
  return true;
}

}  // namespace kvdepot::tiers::disk
