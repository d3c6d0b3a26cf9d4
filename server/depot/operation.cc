#include "server/depot/operation.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::depot {
namespace {

absl::Status Revoked() { return absl::CancelledError("the worker revoked the transfer"); }

}  // namespace

Operation::Operation(transfer::Direction direction, std::shared_ptr<Attachment> attachment,
                     Transfer transfer, Counters& counters)
    : direction_(direction),
      attachment_(std::move(attachment)),
      transfer_(std::move(transfer)),
      counters_(counters) {}

absl::Status Operation::Accept() {
  if (!attachment_->holder.rank) {
    return absl::FailedPreconditionError(
        "transfer.attachment has no layout; hand the lease to the ranks, and let them copy");
  }
  if (keys().size() * attachment_->grouping.chunk_tokens > limits::kTransferTokens) {
    return InvalidArgument(
        "transfer.keys cover more than the limit of {} tokens; split the transfer",
        limits::kTransferTokens);
  }
  if (transfer_.addresses.size() != attachment_->grouping.engine_groups) {
    return InvalidArgument("transfer.addresses: {} given; give one for each of {} engine groups",
                           transfer_.addresses.size(), attachment_->grouping.engine_groups);
  }
  address_count_ = CountAddresses();
  if (address_count_ > limits::kTransferAddresses) {
    return InvalidArgument(
        "transfer.addresses stand for {} pages and slots in all groups, and the limit is {}; split "
        "the transfer",
        address_count_, limits::kTransferAddresses);
  }
  if (transfer_.control) KVD_RETURN_IF_ERROR(FindControlEntry(*transfer_.control));
  for (size_t i = 0; i < transfer_.addresses.size(); ++i) {
    if (const auto* buffer = std::get_if<SlotBuffer>(&transfer_.addresses[i])) {
      KVD_RETURN_IF_ERROR(
          Within(fmt::format("transfer.addresses[{}].slot_buffer", i), Locate(*buffer).status()));
    }
  }
  KVD_RETURN_IF_ERROR(StartCounting());
  accepted_ = true;
  return absl::OkStatus();
}

uint64_t Operation::CountAddresses() const {
  const layout::Grouping& grouping = attachment_->grouping;
  uint64_t per_chunk = 0;
  for (const auto& given : transfer_.addresses) {
    if (std::holds_alternative<SlotBuffer>(given)) per_chunk += grouping.chunk_tokens;
  }
  for (const layout::TransferGroup& group : grouping.groups) {
    const auto* list = std::get_if<layout::Addresses>(&transfer_.addresses[group.engine_group]);
    const bool by_block = list != nullptr && list->form == layout::Addresses::Form::kBlocks;
    per_chunk += std::max(group.by_page.rows_per_object,
                          by_block ? group.blocks_per_chunk : grouping.chunk_tokens);
  }
  return per_chunk * keys().size();
}

absl::Status Operation::FindControlEntry(const Control& control) {
  if (control.serial == 0 || control.serial > ControlEntry::kMaxSerial) {
    return InvalidArgument("transfer.control.serial must be from 1 to {}",
                           ControlEntry::kMaxSerial);
  }
  const memory::Region& block = attachment_->memory.control_block;
  const uint64_t entries = block.bytes / sizeof(ControlEntry);
  if (control.entry >= entries) {
    return absl::OutOfRangeError(fmt::format(
        "transfer.control.entry is {}, but the attachment's control block has {} entries",
        control.entry, entries));
  }
  entry_ = reinterpret_cast<ControlEntry*>(block.start.get()) + control.entry;
  control_ = control;
  return entry_->IsLive(control.serial) ? absl::OkStatus() : Revoked();
}

absl::Status Operation::Interruption() const {
  if (entry_ != nullptr && !entry_->IsLive(control_.serial)) return Revoked();
  if (*transfer_.cancelled) return absl::CancelledError("the call was cancelled");
  if (attachment_->detached) return absl::AbortedError("the attachment has ended");
  if (cache::Clock::now() < transfer_.deadline) return absl::OkStatus();
  return absl::DeadlineExceededError(
      IsReady() ? "the transfer ran past its timeout; raise the timeout, or copy less at once"
                : "the worker did not reach the transfer's ordering point before its timeout");
}

bool Operation::IsReady() const {
  return !control_.wait_for_ready || entry_->IsReady(control_.serial);
}

bool Operation::HasSlotBuffers() const {
  return std::ranges::any_of(transfer_.addresses, [](const auto& addresses) {
    return std::holds_alternative<SlotBuffer>(addresses);
  });
}

transfer::Job::State Operation::Prepare() {
  absl::Status status = std::exchange(admitted_, true) ? absl::OkStatus() : Admit();
  if (status.ok()) status = Interruption();
  if (status.ok() && !IsReady()) return State::kWaiting;
  if (status.ok() && HasSlotBuffers()) status = Plan();
  if (!status.ok()) {
    Abort(status);
    return State::kEnded;
  }
  start_ = cache::Clock::now();
  if (gpu_cache() != nullptr) sequence_ = gpu_cache()->NextSequence();
  return State::kReady;
}

// A slot buffer can be read only after the ordering point. Other addresses are planned at once.
absl::Status Operation::Admit() {
  absl::Status status = HasSlotBuffers() ? absl::OkStatus() : Plan();
  if (status.ok()) {
    OnAdmitted();
  } else {  // It is a refused request, and not a failed transfer.
    accepted_ = false;
    StopCounting();
  }
  return status;
}

absl::StatusOr<const std::byte*> Operation::Locate(const SlotBuffer& buffer) const {
  const std::vector<memory::Region>& regions = attachment_->memory.regions;
  if (buffer.region >= regions.size()) {
    return absl::OutOfRangeError(fmt::format("region is {}, but the attachment has {} regions",
                                             buffer.region, regions.size()));
  }
  return regions[buffer.region].Resolve(
      buffer.offset, keys().size() * attachment_->grouping.chunk_tokens * sizeof(int64_t));
}

absl::StatusOr<layout::Addresses> Operation::Read(const SlotBuffer& buffer) const {
  KVD_ASSIGN_OR_RETURN(const std::byte* from, Locate(buffer));
  layout::Addresses slots{.form = layout::Addresses::Form::kSlots};
  slots.values.resize(keys().size() * attachment_->grouping.chunk_tokens);
  KVD_RETURN_IF_ERROR(
      attachment_->memory.device->Read(from, std::as_writable_bytes(std::span(slots.values))));
  return slots;
}

// Only our own copy of a slot buffer is checked and used: the worker could change the original.
absl::Status Operation::Plan() {
  std::vector<layout::Addresses> addresses;
  for (auto& given : transfer_.addresses) {
    if (const auto* buffer = std::get_if<SlotBuffer>(&given)) {
      KVD_ASSIGN_OR_RETURN(addresses.emplace_back(), Read(*buffer));
    } else {
      addresses.push_back(std::move(std::get<layout::Addresses>(given)));
    }
  }
  if (entry_ != nullptr) entry_->MarkSlotsRead(control_.serial);
  const auto plan = is_load() ? layout::PlanLoad : layout::PlanStore;
  KVD_ASSIGN_OR_RETURN(plans_, plan(attachment_->grouping, addresses, keys().size()));
  return absl::OkStatus();
}

absl::Status Operation::Claim(ChunkRange chunks) {
  return entry_ == nullptr || entry_->Claim(control_.serial, chunks) ? absl::OkStatus() : Revoked();
}

void Operation::Narrow(ChunkRange chunks) {
  if (entry_ != nullptr) entry_->Narrow(control_.serial, chunks);
}

void Operation::MarkLayersLoaded(uint32_t layers) {
  if (entry_ != nullptr) entry_->MarkLayersLoaded(control_.serial, layers);
}

void Operation::CountBytes(uint64_t bytes) {
  if (is_load()) {
    counters_.loaded_bytes += bytes;
    attachment_->loaded_bytes += bytes;
    attachment_->account->loaded_bytes += bytes;
  } else {
    counters_.stored_bytes += bytes;
    attachment_->stored_bytes += bytes;
    attachment_->account->CountStore(bytes);
  }
}

void Operation::MarkSucceeded(const ControlEntry::Receipt& receipt) {
  (is_load() ? counters_.loads : counters_.stores).ObserveSince(start_);
  StopCounting();
  if (entry_ != nullptr) entry_->MarkSucceeded(control_.serial, receipt);
  spdlog::debug("worker {} {} {} bytes", owner(), is_load() ? "loaded" : "stored", receipt.bytes);
}

void Operation::MarkFailed(const absl::Status& cause) {
  spdlog::debug("a {} of worker {} failed: {}", is_load() ? "load" : "store", owner(),
                MessageOf(cause));
  if (!accepted_) return;
  ++counters_.failed_transfers;
  StopCounting();
}

absl::Status Operation::StartCounting() {
  PendingTransfers::Count& own = CountIn(attachment_->pending);
  PendingTransfers::Count& all = CountIn(counters_.pending);
  const uint64_t transfers = ++own.transfers;
  const uint64_t addresses = own.addresses += address_count_;
  const uint64_t all_addresses = all.addresses += address_count_;
  ++all.transfers;
  const char* const kind = is_load() ? "loads" : "stores";
  std::string excess;
  if (transfers > limits::kPendingTransfers) {
    excess = fmt::format("the attachment has its limit of {} pending {}", limits::kPendingTransfers,
                         kind);
  } else if (addresses > limits::kPendingAddresses) {
    excess = fmt::format("the attachment's pending {} may name only {} pages and slots", kind,
                         limits::kPendingAddresses);
  } else if (all_addresses > limits::kAllPendingAddresses) {
    excess = fmt::format("all workers' pending {} may name only {} pages and slots", kind,
                         limits::kAllPendingAddresses);
  } else {
    return absl::OkStatus();
  }
  StopCounting();
  counters_.warnings.Raise(fmt::format("{} of tenant {} are being {}: {}", kind,
                                       Quote(attachment_->identity.tenant),
                                       is_load() ? "refused" : "shed", excess));
  return absl::ResourceExhaustedError(excess + "; wait for some to end");
}

void Operation::StopCounting() {
  for (PendingTransfers* const pending : {&attachment_->pending, &counters_.pending}) {
    CountIn(*pending).addresses -= address_count_;
    --CountIn(*pending).transfers;
  }
}

}  // namespace kvdepot::depot
