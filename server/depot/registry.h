#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

#include <map>
#include <memory>

#include "server/depot/attachment.h"

namespace kvdepot::depot {

// One running engine. All its members agree on the namespace and the chunk size.
struct Instance {
  uint64_t id = 0;
  Namespace name_space;
  uint32_t chunk_tokens = 0;
  std::vector<const Attachment*> ranks;  // Null while a rank is absent.
  size_t members = 0;                    // Schedulers too.
};

// The attachments, and the instances that they form. Not thread-safe.
class Registry {
 public:
  // Joins the attachment to its instance, and gives it a token, ids and spaces.
  absl::Status Add(const std::shared_ptr<Attachment>& attachment);
  void Remove(const Attachment& attachment);

  absl::StatusOr<std::shared_ptr<Attachment>> Find(const Key& token) const;
  const Instance& InstanceOf(const Attachment& attachment) const;
  std::vector<std::shared_ptr<const Attachment>> All() const;
  // How much KV the attached workers hold themselves. Ranks with the same bytes count once.
  uint64_t WorkerKvBytes() const;

  size_t attachments() const { return attachments_.size(); }
  size_t instances() const { return instances_.size(); }

 private:
  // Tenant and name; for an instance without a name, its one member's id.
  using InstanceKey = std::tuple<std::string, std::string, uint64_t>;

  static InstanceKey KeyOf(const Attachment& attachment);

  absl::flat_hash_map<Key, std::shared_ptr<Attachment>> attachments_;
  std::map<InstanceKey, Instance> instances_;
  uint64_t last_id_ = 0;
};

}  // namespace kvdepot::depot
