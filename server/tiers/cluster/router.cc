#include "server/tiers/cluster/router.h"

#include <algorithm>

#include "server/tiers/tier.h"

namespace kvdepot::tiers::cluster {

uint16_t SlotOf(std::string_view key) {
  const size_t open = key.find('{');
  const size_t close = key.find('}', open);
  if (close != std::string_view::npos && close > open + 1) {
    key = key.substr(open + 1, close - open - 1);
  }
  uint16_t crc = 0;  // CRC-16/XMODEM.
  for (const char letter : key) {
    crc ^= static_cast<uint8_t>(letter) << 8;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1) ^ ((crc & 0x8000) != 0 ? 0x1021 : 0);
  }
  return crc % kSlots;
}

Router::Router(std::span<const Address> seeds) {
  for (const Address& address : seeds) seeds_.push_back(NodeAt(address));
}

absl::StatusOr<std::shared_ptr<Node>> Router::Route(uint16_t slot) const {
  const absl::ReaderMutexLock lock(&mutex_);
  if (owners_[slot] && !owners_[slot]->backoff.waiting()) return owners_[slot];
  std::shared_ptr<Node> best;
  for (const auto& [name, node] : nodes_) {
    if (node->backoff.waiting()) continue;
    if (node->answers) return node;
    if (!best || !node->backoff.failing()) best = node;
  }
  if (!best) return last_fault_;
  return best;
}

std::shared_ptr<Node> Router::NodeAt(const Address& address) {
  constexpr size_t kCrowd = 256;
  const std::string name = address.ToString();
  const absl::MutexLock lock(&mutex_);
  if (const auto found = nodes_.find(name); found != nodes_.end()) return found->second;
  // Servers come back under new addresses. Forget those that are no seed, owner or connection.
  if (nodes_.size() >= kCrowd) {
    absl::erase_if(nodes_, [](const auto& entry) { return entry.second.use_count() == 1; });
  }
  return nodes_[name] = std::make_shared<Node>(address);
}

void Router::Assign(uint16_t slot, std::shared_ptr<Node> owner) {
  const absl::MutexLock lock(&mutex_);
  owners_[slot] = std::move(owner);
}

bool Router::Fail(Node& node, const absl::Status& fault) {
  const absl::MutexLock lock(&mutex_);
  node.answers = false;
  node.silent_nanoseconds = 0;
  // A refusal costs no wait, and proves that nobody is purging only while it is recent.
  if (!node.backoff.Fail(IsConnectionRefused(fault) ? Backoff::kShortest : Backoff::kLongest)) {
    return false;
  }
  last_fault_ = fault;
  for (std::shared_ptr<Node>& owner : owners_) {
    if (owner.get() == &node) owner = nullptr;
  }
  return true;
}

absl::Status Router::last_fault() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return last_fault_;
}

size_t Router::answering_nodes() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return std::ranges::count_if(nodes_,
                               [](const auto& entry) { return entry.second->answers.load(); });
}

}  // namespace kvdepot::tiers::cluster
