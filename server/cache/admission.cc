#include "server/cache/admission.h"

namespace kvdepot::cache {

void Admission::Announce() {
  is_announced_ = !chain_.keys.empty() && !chain_.is_fetched;
  for (size_t space = 0; is_announced_ && space < shelves_.size(); ++space) {
    ++shelves_[space].coming_ends[chain_.keys.back()];
  }
}

void Admission::Withdraw() {
  if (!std::exchange(is_announced_, false)) return;
  for (size_t space = 0; space < shelves_.size(); ++space) {
    auto& ends = shelves_[space].coming_ends;
    if (--ends[chain_.keys.back()] == 0) ends.erase(chain_.keys.back());
  }
}

bool Admission::Admits(const Key& key, uint64_t bytes, Kind kind) {
  cache_.mutex_.AssertHeld();
  if (!cache_.options_.may_decline) return true;
  if (cache_.index_.retentions().Covers(shelves_[0].space.name_space, key)) return !has_declined_;
  const auto needs = [this](const Object& object) { return IsOfThisPrompt(object); };
  const EvictionOrder::Newcomer newcomer{LacksParent() ? std::nullopt : std::optional(kind), needs};
  has_declined_ = has_declined_ || cache_.Declines(shelves_[0].tenant, bytes, newcomer);
  if (has_declined_) Withdraw();
  return !has_declined_;
}

bool Admission::LacksParent() const {
  for (size_t space = 0; chain_.position > 0 && space < shelves_.size(); ++space) {
    const Shelf& shelf = shelves_[space];
    if (shelf.space.reach || shelf.coming_ends.contains(chain_.parent)) continue;
    if (shelf.Find(chain_.parent) == nullptr) return true;
  }
  return false;
}

bool Admission::IsOfThisPrompt(const Object& object) const {
  const Space& its = object.shelf().space;
  if (its.reach || its.scope() != shelves_[0].space.scope()) return false;
  if (object.position() >= chain_.position) {
    const size_t chunk = object.position() - chain_.position;
    return chunk < chain_.keys.size() && chain_.keys[chunk] == object.key();
  }
  // The ranks of an engine are never more than a few stores apart.
  constexpr size_t kMostStoresApart = 4;
  const uint32_t steps = chain_.position - 1 - object.position();
  if (steps > kMostStoresApart * chain_.keys.size()) return false;
  for (size_t space = 0; space < shelves_.size(); ++space) {
    if (shelves_[space].space.reach) continue;
    const Object* own = shelves_[space].Find(chain_.parent);
    for (uint32_t step = 0; own != nullptr && step < steps; ++step) {
      own = shelves_[space].Find(own->parent());
    }
    return own != nullptr && own->key() == object.key();
  }
  return false;
}

}  // namespace kvdepot::cache
