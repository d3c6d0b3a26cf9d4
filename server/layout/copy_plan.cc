#include "server/layout/copy_plan.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <optional>

#include "common/status.h"

namespace kvdepot::layout {
namespace {

using kernels::Direction;
using Slots = std::vector<int64_t>;

constexpr int64_t kNone = -1;

bool IsNone(int64_t address) { return address == kNone; }

// Checks every address, and keeps those of the blocks that objects hold. None becomes kNone.
absl::StatusOr<Slots> Select(const TransferGroup& group, const Addresses& addresses,
                             size_t chunks) {
  const bool by_block = addresses.form == Addresses::Form::kBlocks;
  const char* const field = by_block ? "blocks" : "slots";
  const int64_t per_block = by_block ? 1 : group.tokens_per_block;
  const size_t per_chunk = group.blocks_per_chunk * per_block;
  const size_t unused = per_chunk - group.blocks_per_object * per_block;
  if (addresses.values.size() != chunks * per_chunk) {
    return InvalidArgument("{} has {} values, but {} chunks need {}", field,
                           addresses.values.size(), chunks, chunks * per_chunk);
  }
  const int64_t end = group.block_count * per_block;
  const int64_t null_start = group.null_block ? *group.null_block * per_block : end;

  Slots selected;
  selected.reserve(chunks * (per_chunk - unused));
  for (size_t i = 0; i < addresses.values.size(); ++i) {
    const int64_t value = addresses.values[i];
    if (value >= end) {
      return absl::OutOfRangeError(fmt::format("{}[{}] is {}, but the engine group has only {} {}",
                                               field, i, value, end, field));
    }
    if (unused > 0 && i % per_chunk < unused) continue;
    const bool none = value < 0 || (value >= null_start && value < null_start + per_block);
    selected.push_back(none ? kNone : value);
  }
  return selected;
}

// Turns each aligned run of `length` consecutive addresses into the number of that run. Fails
// unless every run is such a one, or is wholly kNone.
std::optional<Slots> Fold(const Slots& addresses, int64_t length) {
  Slots folded;
  folded.reserve(addresses.size() / length);
  for (auto run = addresses.begin(); run != addresses.end(); run += length) {
    const int64_t first = *run;
    if (!IsNone(first) && first % length != 0) return std::nullopt;
    for (int64_t i = 1; i < length; ++i) {
      if (run[i] != (IsNone(first) ? kNone : first + i)) return std::nullopt;
    }
    folded.push_back(IsNone(first) ? kNone : first / length);
  }
  return folded;
}

CopyPlan ByPage(const TransferGroup& group, const Slots& blocks) {
  CopyPlan plan{.geometry = &group.by_page};
  plan.slots.reserve(blocks.size() * group.pages_per_block);
  for (const int64_t block : blocks) {
    for (uint32_t page = 0; page < group.pages_per_block; ++page) {
      plan.slots.push_back(IsNone(block) ? kNone : block * group.pages_per_block + page);
    }
  }
  return plan;
}

absl::StatusOr<CopyPlan> Lower(const TransferGroup& group, Addresses::Form form,
                               const Slots& selected) {
  if (form == Addresses::Form::kBlocks) return ByPage(group, selected);
  if (const auto blocks = Fold(selected, group.tokens_per_block)) return ByPage(group, *blocks);

  int64_t indivisible = group.tokens_per_block;
  if (group.by_slot) {
    indivisible /= int64_t{group.pages_per_block} * group.by_slot->slots_per_page;
    if (auto slots = Fold(selected, indivisible))
      return CopyPlan{&*group.by_slot, *std::move(slots)};
  }
  return InvalidArgument(
      "slots cut into {} tokens that layer {} keeps as one; give them consecutive, aligned slots",
      indivisible, group.layers.front());
}

// Two writes to one place would leave a mixture, and the load would still seem to succeed.
absl::Status CheckDistinct(const CopyPlan& plan) {
  absl::flat_hash_set<uint32_t> seen(plan.slots.size());
  for (size_t row = 0; row < plan.slots.size(); ++row) {
    if (!IsNone(plan.slots[row]) && !seen.insert(static_cast<uint32_t>(plan.slots[row])).second) {
      return InvalidArgument("chunk {} goes to a place that the load already writes; use each once",
                             row / plan.geometry->rows_per_object);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<CopyPlan> PlanGroup(Direction direction, const TransferGroup& group,
                                   const Addresses& addresses, size_t chunks) {
  KVD_ASSIGN_OR_RETURN(Slots selected, Select(group, addresses, chunks));
  const size_t per_chunk = selected.size() / chunks;
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    const auto own = std::span(selected).subspan(chunk * per_chunk, per_chunk);
    const bool skip = direction == Direction::kGather
                          ? std::ranges::any_of(own, IsNone)
                          : group.reach && chunk + *group.reach < chunks;
    if (skip) std::ranges::fill(own, kNone);
  }
  KVD_ASSIGN_OR_RETURN(CopyPlan plan, Lower(group, addresses.form, selected));
  if (direction == Direction::kScatter) KVD_RETURN_IF_ERROR(CheckDistinct(plan));
  return plan;
}

absl::StatusOr<std::vector<CopyPlan>> Plan(Direction direction, const Grouping& grouping,
                                           std::span<const Addresses> addresses, size_t chunks) {
  std::vector<CopyPlan> plans;
  for (const TransferGroup& group : grouping.groups) {
    absl::StatusOr<CopyPlan> plan =
        PlanGroup(direction, group, addresses[group.engine_group], chunks);
    if (!plan.ok()) {
      return Within(fmt::format("transfer.addresses[{}]", group.engine_group), plan.status());
    }
    plans.push_back(*std::move(plan));
  }
  return plans;
}

}  // namespace

bool CopyPlan::Copies(size_t chunk) const { return !std::ranges::all_of(SlotsOf(chunk), IsNone); }

absl::StatusOr<std::vector<CopyPlan>> PlanLoad(const Grouping& grouping,
                                               std::span<const Addresses> addresses,
                                               size_t chunks) {
  return Plan(Direction::kScatter, grouping, addresses, chunks);
}

absl::StatusOr<std::vector<CopyPlan>> PlanStore(const Grouping& grouping,
                                                std::span<const Addresses> addresses,
                                                size_t chunks) {
  return Plan(Direction::kGather, grouping, addresses, chunks);
}

}  // namespace kvdepot::layout
