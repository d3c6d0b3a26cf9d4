#include "tests/fuzz/checked_worker.h"

#include <sys/mman.h>

#include <future>
#include <random>

#include "client/harness/noise.h"
#include "common/control_entry.h"
#include "common/hash.h"
#include "common/status.h"
#include "server/service/attach_messages.h"
#include "server/service/messages.h"
#include "tests/fuzz/target.h"
#include "tests/support/plausible_kv.h"

namespace kvdepot::fuzz {
namespace {

constexpr size_t kControlEntries = 4;

const std::vector<UniqueFd>& WorkerFiles() {
  static const std::vector<UniqueFd> kFiles = [] {
    std::vector<UniqueFd> files;
    for (const size_t bytes : {kRegionBytes, kRegionBytes, kControlEntries * sizeof(ControlEntry),
                               kRegionBytes, size_t{0}}) {
      const bool seals = files.size() != CheckedWorker::kUnsealable;
      files.emplace_back(memfd_create("fuzz", seals ? MFD_ALLOW_SEALING : 0));
      KVD_REQUIRE(ftruncate(files.back().get(), static_cast<off_t>(bytes)) == 0);
    }
    return files;
  }();
  return kFiles;
}

// Region 0 compresses, and region 1 does not.
Image ImageFrom(uint64_t seed) {
  std::vector<std::byte> bytes = test::PlausibleKv(2 * kRegionBytes, seed);
  harness::FillWithNoise(std::span(bytes).subspan(kRegionBytes), seed);
  for (int64_t slot = 0; slot * sizeof slot < CheckedWorker::kSlotBufferBytes; ++slot) {
    std::memcpy(&bytes[kRegionBytes + slot * sizeof slot], &slot, sizeof slot);
  }
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

depot::Depot& SharedDepot(bool staged) {
  static std::array<std::unique_ptr<depot::Depot>, 2> depots;
  std::unique_ptr<depot::Depot>& depot = depots[staged ? 1 : 0];
  if (depot) return *depot;
  depot = Must(depot::Depot::Create(
      {.host_pool_bytes = 16 * kMiB,
       .max_objects = 16384,
       .eviction = cache::Policy::Name::kLru,
       .transfer = {.path = staged ? transfer::Path::kStaged : transfer::Path::kAuto,
                    .codec = transfer::Codec::kLossless,
                    .gpu_cache_bytes = staged ? kMiB : 0,
                    .cpu_threads = 1}}));
  while (!depot->HasPool()) std::this_thread::yield();
  return *depot;
}

std::string KeyAt(const v1::Transfer& transfer, size_t chunk) {
  return transfer.keys().substr(chunk * sizeof(Key), sizeof(Key));
}

}  // namespace

CheckedWorker::CheckedWorker(v1::AttachRequest request, bool staged)
    : depot_(SharedDepot(staged)), request_(std::move(request)) {
  const absl::Status status = Attach();
  KVD_REQUIRE(status.ok() || !(absl::IsInternal(status) || status.message().empty()));
}

CheckedWorker::~CheckedWorker() {
  if (attachment_ == nullptr) return;
  const auto unmapped = std::make_shared<std::promise<void>>();
  KVD_REQUIRE(depot_.Detach(attachment_->token, [unmapped] { unmapped->set_value(); }));
  attachment_.reset();
  unmapped->get_future().wait();
  const depot::Depot::Report report = depot_.GetReport();
  KVD_REQUIRE(report.attachments == 0 && report.instances == 0 && report.leases == 0);
  KVD_REQUIRE(depot_.counters().mapped_bytes == 0 && depot_.counters().pending.total() == 0);
}

absl::Status CheckedWorker::Attach() {
  static uint64_t workers = 0;
  KVD_ASSIGN_OR_RETURN(depot::Identity identity, service::IdentityOf(request_));
  identity.name_space.attributes["worker"] = std::to_string(++workers);  // So nothing is cached.
  KVD_ASSIGN_OR_RETURN(depot::AttachRequest imported,
                       service::Import(request_, WorkerFiles(), depot_.devices()));
  imported.identity = std::move(identity);
  KVD_ASSIGN_OR_RETURN(attachment_, depot_.Attach(std::move(imported)));
  response_ = service::ToMessage(*attachment_, {}, "boot");
  return absl::OkStatus();
}

bool CheckedWorker::CanTransfer() const {
  return !response_.transfer_groups().empty() &&
         std::ranges::all_of(request_.regions(), [](const v1::Region& region) {
           return region.memfd().descriptor_index() < kControlBlock;
         });
}

std::optional<v1::Transfer> CheckedWorker::ValidTransfer(const std::string& keys,
                                                         uint64_t seed) const {
  const layout::Grouping& grouping = attachment_->grouping;
  const size_t chunks = keys.size() / sizeof(Key);
  uint64_t work = 0;
  for (const auto& group : grouping.groups) work += group.object_bytes() + grouping.chunk_tokens;
  if (chunks * work > 64 * kKiB) return std::nullopt;

  std::minstd_rand random(harness::Mix(seed));
  v1::Transfer transfer;
  transfer.set_attachment(response_.attachment());
  transfer.set_keys(keys);
  for (uint32_t number = 0; number < grouping.engine_groups; ++number) {
    v1::Addresses& addresses = *transfer.add_addresses();
    addresses.mutable_blocks();
    const layout::TransferGroup* smallest = nullptr;
    for (const layout::TransferGroup& group : grouping.groups) {
      if (group.engine_group != number) continue;
      if (smallest == nullptr || group.block_count < smallest->block_count) smallest = &group;
    }
    if (smallest == nullptr) continue;
    // The last blocks, whose ends are nearest to the region's.
    const size_t needed = chunks * smallest->blocks_per_chunk;
    std::vector<int64_t> blocks;
    for (uint32_t block = smallest->block_count; block-- > 0 && blocks.size() <= needed;) {
      if (block != smallest->null_block) blocks.push_back(block);
    }
    if (blocks.size() < needed) return std::nullopt;
    std::ranges::shuffle(blocks, random);
    const bool as_slots = random() % 2 == 0;
    const uint32_t each = as_slots ? smallest->tokens_per_block : 1;
    v1::Addresses::List& list = as_slots ? *addresses.mutable_slots() : *addresses.mutable_blocks();
    for (size_t i = 0; i < needed * each; ++i) list.add_values(blocks[i / each] * each + i % each);
  }
  return transfer;
}

template <typename Response, typename Request>
absl::StatusOr<Response> CheckedWorker::Call(Request& message, const Image& before, Image& after) {
  const auto file = [](size_t number) { return WorkerFiles()[number].get(); };
  std::array<ControlEntry, kControlEntries> entries{};
  for (ControlEntry& entry : entries) {
    entry.Open(kSerial);
    entry.ready() = kSerial;
  }
  KVD_REQUIRE(pwrite(file(kControlBlock), &entries, sizeof entries, 0) == sizeof entries);
  for (const size_t i : {0, 1}) {
    KVD_REQUIRE(pwrite(file(i), &before[i * kRegionBytes], kRegionBytes, 0) == kRegionBytes);
  }
  if (message.transfer().attachment().size() == sizeof(Key)) {
    message.mutable_transfer()->set_attachment(response_.attachment());
  }

  const auto answer = std::make_shared<std::promise<absl::StatusOr<Response>>>();
  if (auto request = service::Parse(message, std::make_shared<std::atomic<bool>>()); request.ok()) {
    depot_.Start(*std::move(request), [answer](const auto& result) {
      result.ok() ? answer->set_value(service::ToMessage(*result))
                  : answer->set_value(result.status());
    });
  } else {
    answer->set_value(request.status());
  }
  absl::StatusOr<Response> response = answer->get_future().get();

  after.resize(before.size());
  for (const size_t i : {0, 1}) {
    KVD_REQUIRE(pread(file(i), &after[i * kRegionBytes], kRegionBytes, 0) == kRegionBytes);
  }
  return response;
}

bool CheckedWorker::Store(v1::StoreRequest message) {
  static const Image kBefore = ImageFrom(1);
  Image after;
  const auto response = Call<v1::StoreResponse>(message, kBefore, after);
  KVD_REQUIRE(after == kBefore);
  const v1::Transfer& transfer = message.transfer();
  const size_t chunks = transfer.keys().size() / sizeof(Key);
  if (!response.ok()) {
    if (!absl::IsDeadlineExceeded(response.status())) return false;
    for (size_t chunk = 0; chunk < chunks; ++chunk) {
      for (int layer = 0; layer < request_.layout().layers_size(); ++layer) {
        stored_[{KeyAt(transfer, chunk), layer}].reset();
      }
    }
    return false;
  }
  KVD_REQUIRE(response->stored_objects() + response->present_objects() +
                  response->skipped_objects() + response->shed_objects() ==
              chunks * response_.transfer_groups_size());
  for (const ChunkLayer& part : PlacesOf(request_, response_, transfer, kBefore)) {
    if (std::ranges::count(part.places, kNowhere) > 0) continue;
    std::string bytes;
    for (const int64_t place : part.places) bytes += kBefore[place];
    const auto [known, is_new] =
        stored_.try_emplace({KeyAt(transfer, part.chunk), part.layer}, std::move(bytes));
    if (!is_new) known->second.reset();
  }
  return response->shed_objects() == 0;
}

uint64_t CheckedWorker::LeaseOn(const std::string& keys) {
  const absl::StatusOr<std::vector<Key>> parsed = service::ParseKeys(keys, "keys");
  uint64_t lease = 0;
  if (!parsed.ok()) return lease;
  depot_.Lookup({attachment_->token, *parsed}, [&](absl::StatusOr<depot::LookupResult> result) {
    lease = Must(std::move(result)).lease;  // At once, since there is no lower tier.
  });
  return lease;
}

bool CheckedWorker::Load(v1::LoadRequest message) {
  static const Image kBefore = ImageFrom(2);
  if (message.lease() == 1) message.set_lease(LeaseOn(message.transfer().keys()));
  Image after;
  const auto response = Call<v1::LoadResponse>(message, kBefore, after);
  if (!response.ok()) {
    KVD_REQUIRE(after == kBefore);
    return false;
  }
  // Layers may overlay each other, and then a byte may come from any of them.
  const auto& unfilled = response->failure().unfilled_chunks();
  const std::vector<ChunkLayer> parts = PlacesOf(request_, response_, message.transfer(), kBefore);
  Image expected = kBefore;
  Image explained(after.size(), 0);
  for (const ChunkLayer& part : parts) {
    if (!part.needed_to_resume) continue;
    const bool filled = std::ranges::count(unfilled, part.chunk) == 0;
    const auto stored = stored_.find({KeyAt(message.transfer(), part.chunk), part.layer});
    for (size_t i = 0; i < part.places.size(); ++i) {
      const int64_t place = part.places[i];
      if (place == kNowhere) continue;
      KVD_REQUIRE(!filled || stored != stored_.end());
      expected[place] = after[place];
      if (!filled || !stored->second || stored->second->at(i) == after[place]) explained[place] = 1;
    }
  }
  KVD_REQUIRE(after == expected);
  for (const ChunkLayer& part : parts) {
    const auto is_right = [&](int64_t place) { return place == kNowhere || explained[place] != 0; };
    KVD_REQUIRE(!part.needed_to_resume || std::ranges::all_of(part.places, is_right));
  }
  return !response->has_failure();
}

}  // namespace kvdepot::fuzz
