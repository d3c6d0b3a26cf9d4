#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

#include <map>
#include <memory>

#include "server/depot/attachment.h"
#include "server/depot/insight/profile.h"
#include "server/depot/own_lookups.h"
#include "server/depot/requests.h"

namespace kvdepot::depot {

// The ranks that a lookup is about.
struct AskedRanks {
  // Whether the lookup can hit at all.
  bool is_complete() const { return absent.empty() && !attached.empty(); }

  std::map<uint32_t, const Attachment*> attached;
  std::vector<uint32_t> absent;
  std::vector<uint32_t> remote;  // These are left out.
};

// One running engine. All its members agree on the namespace, the ranks and the chunk size.
struct Instance {
  // Requires that the caller is a rank if it asks for itself.
  AskedRanks RanksFor(const Attachment& caller, LookupRequest::Ranks asked) const;

  uint64_t id = 0;
  Namespace name_space;
  uint32_t chunk_tokens = 0;
  std::vector<const Attachment*> ranks;            // Null while a rank is not attached.
  std::vector<bool> is_local;                      // Whether it ever was.
  size_t members = 0;                              // Schedulers too.
  std::map<std::string, std::string> key_options;  // Those of all its members.
  std::shared_ptr<const Profile> profile;          // Made anew whenever a member comes or goes.
  OwnLookups own_lookups;
};

// The attachments, and the instances that they form. Not thread-safe.
class Registry {
 public:
  // Joins the attachment to its instance, and gives it a token, ids and spaces.
  absl::Status Add(const std::shared_ptr<Attachment>& attachment);
  void Remove(const Attachment& attachment);

  absl::StatusOr<std::shared_ptr<Attachment>> Find(const Key& token) const;
  Instance& InstanceOf(const Attachment& attachment);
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
