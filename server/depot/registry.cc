#include "server/depot/registry.h"

#include <set>

#include "common/hash.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::depot {
namespace {

absl::Status CheckIdentity(const Attachment& attachment) {
  const Namespace& name_space = attachment.identity.name_space;
  const std::string& instance = attachment.identity.instance;
  const std::optional<uint32_t> rank = attachment.holder.rank;
  if (name_space.model.empty() || name_space.revision.empty()) {
    return InvalidArgument(
        "namespace.model and namespace.revision are both required; a revision identifies the "
        "weights, by a commit hash or a digest of their files");
  }
  const bool is_shared = attachment.identity.instance_ranks != 0;
  const char* const field = is_shared ? "instance_ranks" : "namespace.ranks";
  const uint32_t ranks = attachment.identity.ranks();
  if (is_shared && name_space.ranks > 1) {
    return InvalidArgument("instance_ranks and namespace.ranks are both set; give one");
  }
  if (ranks > limits::kRanks) {
    return InvalidArgument("{} is {}; the limit is {}", field, ranks, limits::kRanks);
  }
  if (instance.empty() && (ranks > 1 || !rank)) {
    return InvalidArgument("instance is empty; give an engine's ranks and scheduler one name");
  }
  if (!rank) return absl::OkStatus();
  if (*rank >= ranks) return InvalidArgument("rank is {}, but {} is {}", *rank, field, ranks);
  for (const layout::TransferGroup& group : attachment.grouping.groups) {
    if (is_shared && !group.head) {
      return InvalidArgument(
          "layout.layers[{}] does not say which heads it has, so engines of other sizes cannot "
          "share it; set its heads, or give namespace.ranks in place of instance_ranks",
          group.layers.front());
    }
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
  if (instance.name_space != attachment.identity.name_space ||
      instance.ranks.size() != attachment.identity.ranks()) {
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
  std::map<Key, uint32_t> numbers;  // The heads of one set of layers count as one group.
  for (const layout::TransferGroup& group : attachment.grouping.groups) {
    auto number = static_cast<uint32_t>(spaces.size());
    uint32_t shard = group.replica_of.value_or(attachment.holder.rank.value_or(0));
    if (group.head) {
      number = numbers.try_emplace(group.head_fingerprint, numbers.size()).first->second;
      shard = group.head->first;
      hasher.Add("kvdepot head space 1").Add(account.id).Add(group.head_fingerprint);
    } else {
      hasher.Add("kvdepot space 1")
          .Add(account.id)
          .Add(attachment.grouping.fingerprint)
          .Add(number);
    }
    spaces.push_back({.id = hasher.Add(shard).Finish(),
                      .reach = group.reach,
                      .object_bytes = group.object_bytes(),
                      .coded_bytes = group.coded_bytes(),
                      .tenant = account.tenant,
                      .name_space = account.id,
                      .shard = shard,
                      .group = number,
                      .replicated = group.replica_of || group.head,
                      .description = description});
  }
  return spaces;
}

std::shared_ptr<const Profile> ProfileOf(const Instance& instance, const Account& account) {
  Profile profile{account.tenant, account.name(), account.id, instance.chunk_tokens,
                  instance.key_options};
  profile.options.insert(account.name_space.attributes.begin(),
                         account.name_space.attributes.end());
  profile.options["revision"] = account.name_space.revision;
  profile.options["ranks"] = std::to_string(account.name_space.ranks);
  profile.options["chunk_tokens"] = std::to_string(instance.chunk_tokens);
  Hasher layouts;
  std::set<Key> seen;
  for (const Attachment* const rank : instance.ranks) {
    if (rank == nullptr) continue;
    layouts.Add(rank->grouping.fingerprint);
    std::ranges::copy_if(rank->spaces, std::back_inserter(profile.spaces),
                         [&](const cache::Space& space) { return seen.insert(space.id).second; });
  }
  if (!seen.empty()) profile.options["layout"] = HexOf(layouts.Finish()).substr(0, 8);
  return std::make_shared<Profile>(std::move(profile));
}

}  // namespace

AskedRanks Instance::RanksFor(const Attachment& caller, LookupRequest::Ranks asked) const {
  using enum LookupRequest::Ranks;
  if (asked == kOwn) return {.attached = {{caller.holder.rank.value_or(0), &caller}}};
  AskedRanks found;
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank] != nullptr) {
      found.attached.emplace(rank, ranks[rank]);
    } else {
      (asked == kLocal && !is_local[rank] ? found.remote : found.absent).push_back(rank);
    }
  }
  return found;
}

absl::Status Registry::Add(const std::shared_ptr<Attachment>& attachment) {
  KVD_RETURN_IF_ERROR(CheckIdentity(*attachment));
  if (attachments_.size() >= limits::kAttachments) {
    return absl::ResourceExhaustedError(fmt::format(
        "the daemon has its limit of {} attachments; detach unused ones", limits::kAttachments));
  }
  attachment->holder.attachment = ++last_id_;
  const uint32_t ranks = attachment->identity.ranks();
  const Instance fresh{.id = last_id_,
                       .name_space = attachment->identity.name_space,
                       .chunk_tokens = attachment->grouping.chunk_tokens,
                       .ranks = std::vector<const Attachment*>(ranks),
                       .is_local = std::vector<bool>(ranks)};
  Instance& instance = instances_.try_emplace(KeyOf(*attachment), fresh).first->second;
  KVD_RETURN_IF_ERROR(CheckFits(instance, *attachment));

  ++instance.members;
  if (const auto rank = attachment->holder.rank) {
    instance.ranks[*rank] = attachment.get();
    instance.is_local[*rank] = true;
  }
  attachment->holder.instance = instance.id;
  attachment->spaces = SpacesOf(*attachment);
  instance.key_options.merge(attachment->identity.key_options);
  instance.profile = ProfileOf(instance, *attachment->account);
  attachment->token = RandomKey();
  attachments_.emplace(attachment->token, attachment);
  return absl::OkStatus();
}

void Registry::Remove(const Attachment& attachment) {
  const auto instance = instances_.find(KeyOf(attachment));
  if (const auto rank = attachment.holder.rank) instance->second.ranks[*rank] = nullptr;
  instance->second.profile = ProfileOf(instance->second, *attachment.account);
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

Instance& Registry::InstanceOf(const Attachment& attachment) {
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
  std::set<std::pair<uint64_t, Key>> spaces;  // With their instances.
  uint64_t sum = 0;
  for (const auto& [token, attachment] : attachments_) {
    const size_t known = spaces.size();
    for (const cache::Space& space : attachment->spaces) {
      spaces.emplace(attachment->holder.instance, space.id);
    }
    if (spaces.size() == known) continue;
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
