#include "server/depot/registry.h"

#include <set>

#include "common/hash.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::depot {
namespace {

absl::Status CheckIdentity(const Attachment& attachment) {
  const auto& [name_space, tenant, instance, process] = attachment.identity;
  const std::optional<uint32_t> rank = attachment.holder.rank;
  if (name_space.model.empty() || name_space.revision.empty()) {
    return InvalidArgument(
        "namespace.model and namespace.revision are both required; a revision identifies the "
        "weights, by a commit hash or a digest of their files");
  }
  if (name_space.ranks > limits::kRanks) {
    return InvalidArgument("namespace.ranks is {}; the limit is {}", name_space.ranks,
                           limits::kRanks);
  }
  if (instance.empty() && (name_space.ranks > 1 || !rank)) {
    return InvalidArgument("instance is empty; give an engine's ranks and scheduler one name");
  }
  if (!rank) return absl::OkStatus();
  if (*rank >= name_space.ranks) {
    return InvalidArgument("rank is {}, but namespace.ranks is {}", *rank, name_space.ranks);
  }
  for (const layout::TransferGroup& group : attachment.grouping.groups) {
    if (group.replica_of > rank) {
      return InvalidArgument(
          "layout.layers[{}].replica_of is above this rank; name the lowest rank with these bytes",
          group.layers.front());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckFits(const Instance& instance, const Attachment& attachment) {
  const std::string name = Quote(attachment.identity.instance);
  if (instance.name_space != attachment.identity.name_space) {
    return absl::FailedPreconditionError(fmt::format(
        "namespace differs from that of the others in instance {}; give each engine its own name",
        name));
  }
  if (instance.chunk_tokens != attachment.grouping.chunk_tokens) {
    return absl::FailedPreconditionError(
        fmt::format("chunk_tokens is {}, but instance {} has {}; set one value on all its members",
                    attachment.grouping.chunk_tokens, name, instance.chunk_tokens));
  }
  if (const auto rank = attachment.holder.rank; rank && instance.ranks[*rank] != nullptr) {
    return absl::AlreadyExistsError(fmt::format(
        "rank {} of instance {} is already attached; give each engine its own name", *rank, name));
  }
  return absl::OkStatus();
}

// A space's id covers all that decides who may share its objects.
std::vector<cache::Space> SpacesOf(const Attachment& attachment) {
  const Account& account = *attachment.account;
  const auto description = std::make_shared<Namespace>(account.name_space);
  Hasher hasher;
  std::vector<cache::Space> spaces;
  for (const layout::TransferGroup& group : attachment.grouping.groups) {
    const uint32_t shard = group.replica_of.value_or(attachment.holder.rank.value_or(0));
    const auto number = static_cast<uint32_t>(spaces.size());
    hasher.Add("kvdepot space 1").Add(account.id).Add(attachment.grouping.fingerprint);
    spaces.push_back({.id = hasher.Add(number).Add(shard).Finish(),
                      .reach = group.reach,
                      .object_bytes = group.object_bytes(),
                      .coded_bytes = group.coded_bytes(),
                      .tenant = account.tenant,
                      .name_space = account.id,
                      .shard = shard,
                      .group = number,
                      .replicated = group.replica_of.has_value(),
                      .description = description});
  }
  return spaces;
}

}  // namespace

absl::Status Registry::Add(const std::shared_ptr<Attachment>& attachment) {
  KVD_RETURN_IF_ERROR(CheckIdentity(*attachment));
  if (attachments_.size() >= limits::kAttachments) {
    return absl::ResourceExhaustedError(fmt::format(
        "the daemon has its limit of {} attachments; detach unused ones", limits::kAttachments));
  }
  attachment->holder.attachment = ++last_id_;
  const Namespace& name_space = attachment->identity.name_space;
  const Instance fresh{.id = last_id_,
                       .name_space = name_space,
                       .chunk_tokens = attachment->grouping.chunk_tokens,
                       .ranks = std::vector<const Attachment*>(name_space.ranks)};
  Instance& instance = instances_.try_emplace(KeyOf(*attachment), fresh).first->second;
  KVD_RETURN_IF_ERROR(CheckFits(instance, *attachment));

  ++instance.members;
  if (const auto rank = attachment->holder.rank) instance.ranks[*rank] = attachment.get();
  attachment->holder.instance = instance.id;
  attachment->spaces = SpacesOf(*attachment);
  attachment->token = RandomKey();
  attachments_.emplace(attachment->token, attachment);
  return absl::OkStatus();
}

void Registry::Remove(const Attachment& attachment) {
  const auto instance = instances_.find(KeyOf(attachment));
  if (const auto rank = attachment.holder.rank) instance->second.ranks[*rank] = nullptr;
  if (--instance->second.members == 0) instances_.erase(instance);
  attachments_.erase(attachment.token);
}

absl::StatusOr<std::shared_ptr<Attachment>> Registry::Find(const Key& token) const {
  const auto found = attachments_.find(token);
  if (found == attachments_.end()) {
    return absl::NotFoundError(
        "attachment is unknown: its stream has ended, or the daemon has restarted; attach again");
  }
  return found->second;
}

const Instance& Registry::InstanceOf(const Attachment& attachment) const {
  return instances_.at(KeyOf(attachment));
}

std::vector<std::shared_ptr<const Attachment>> Registry::All() const {
  std::vector<std::shared_ptr<const Attachment>> all;
  all.reserve(attachments_.size());
  for (const auto& [token, attachment] : attachments_) all.push_back(attachment);
  return all;
}

uint64_t Registry::WorkerKvBytes() const {
  // A process may attach the same memory under two namespaces.
  std::set<std::tuple<int64_t, const transfer::Device*, uint64_t>> counted;
  uint64_t sum = 0;
  for (const auto& [token, attachment] : attachments_) {
    const auto is_own = [rank = attachment->holder.rank](const cache::Space& space) {
      return space.shard == rank;
    };
    if (std::ranges::none_of(attachment->spaces, is_own)) continue;
    const WorkerMemory& memory = attachment->memory;
    const uint64_t bytes = memory.bytes() - memory.control_block.bytes;
    const std::optional<ucred>& process = attachment->identity.process;
    // A process that is unknown, or in another PID namespace, is like no other.
    const int64_t owner = process && process->pid > 0 ? process->pid : -std::ssize(counted);
    if (counted.emplace(owner, memory.device, bytes).second) sum += bytes;
  }
  return sum;
}

Registry::InstanceKey Registry::KeyOf(const Attachment& attachment) {
  const Identity& identity = attachment.identity;
  return {identity.tenant, identity.instance,
          identity.instance.empty() ? attachment.holder.attachment : 0};
}

}  // namespace kvdepot::depot
