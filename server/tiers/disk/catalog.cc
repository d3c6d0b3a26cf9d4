#include "server/tiers/disk/catalog.h"

#include <algorithm>

namespace kvdepot::tiers::disk {

Catalog::Catalog(const Manifest& manifest, Tokens tokens, std::deque<Listing> listings)
    : ring_bytes_(manifest.ring_bytes()),
      slots_(manifest.index_slots),
      most_tokens_(manifest.most_tokens()),
      tokens_(std::move(tokens)),
      ring_(std::move(listings)) {
  if (ring_.empty()) return;
  std::ranges::sort(ring_, {}, &Listing::position);
  next_position_ = ring_.back().position + WholeBlocks(ring_.back().bytes);
  next_slot_ = (ring_.back().slot + 1) % slots_;
  while (!ring_.empty() && IsOverwritten(ring_.front())) ring_.pop_front();

  absl::flat_hash_map<std::pair<Key, Key>, Generation> generations;
  live_.reserve(ring_.size());
  for (const Listing& listing : ring_) {
    const auto [at, is_new] =
        generations.try_emplace({listing.scope.tenant, listing.scope.name_space});
    if (is_new) at->second = tokens_.GenerationOf(listing.scope);
    if (listing.generation == at->second) Publish(listing);
  }
}

Generation Catalog::GenerationOf(const Scope& scope) const {
  const absl::ReaderMutexLock lock(&mutex_);
  return tokens_.GenerationOf(scope);
}

void Catalog::Purge(Breadth breadth, const Scope& scope) {
  const absl::MutexLock lock(&mutex_);
  tokens_.Renew(breadth, scope);
  if (tokens_.size() > most_tokens_) {  // Dropping any one token would undo a purge.
    breadth = Breadth::kEverything;
    tokens_.Renew(breadth, scope);
  }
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

bool Catalog::IsFresh(const Key& id) const {
  const absl::ReaderMutexLock lock(&mutex_);
  const auto found = live_.find(id);
  if (found == live_.end()) return false;
  const uint64_t bytes_since = next_position_ - found->second->position;
  const uint64_t slots_since = (next_slot_ + slots_ - 1 - found->second->slot) % slots_;
  const bool is_newest = slots_since == 0;
  return is_newest || (bytes_since <= ring_bytes_ / 4 * 3 && slots_since < slots_ / 4 * 3);
}

void Catalog::Place(Listing& listing, std::vector<uint32_t>& emptied) {
  const absl::MutexLock lock(&mutex_);
  listing.position = std::exchange(next_position_, next_position_ + WholeBlocks(listing.bytes));
  listing.slot = std::exchange(next_slot_, (next_slot_ + 1) % slots_);
  for (; !ring_.empty(); ring_.pop_front()) {
    const Listing& oldest = ring_.front();
    if (!IsOverwritten(oldest) && oldest.slot != listing.slot && ring_.size() < slots_) return;
    Withdraw(oldest);
    emptied.push_back(oldest.slot);
  }
}

void Catalog::Add(const Listing& listing) {
  const absl::MutexLock lock(&mutex_);
  ring_.push_back(listing);
  if (listing.generation == tokens_.GenerationOf(listing.scope)) Publish(ring_.back());
}

bool Catalog::Forget(const Listing& listing) {
  const absl::MutexLock lock(&mutex_);
  return Withdraw(listing);
}

void Catalog::ForgetAll() {
  const absl::MutexLock lock(&mutex_);
  live_.clear();
  ring_.clear();
  live_bytes_ = 0;
}

Catalog::Usage Catalog::usage() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return {live_.size(), live_bytes_};
}

void Catalog::Publish(const Listing& listing) {
  if (live_.insert_or_assign(listing.id, &listing).second) {
    live_bytes_ += WholeBlocks(listing.bytes);
  }
}

bool Catalog::Withdraw(const Listing& listing) {
  const auto found = live_.find(listing.id);
  if (found == live_.end() || found->second->position != listing.position) return false;
  live_.erase(found);
  live_bytes_ -= WholeBlocks(listing.bytes);
  return true;
}

}  // namespace kvdepot::tiers::disk
