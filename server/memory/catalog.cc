#include "server/memory/catalog.h"

#include <spdlog/spdlog.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <atomic>
#include <cstring>

#include "common/status.h"
#include "server/memory/pool_folder.h"

namespace kvdepot::memory {
namespace {

constexpr std::array<char, 8> kMagic = {'K', 'V', 'D', 'E', 'P', 'O', 'T', 'P'};
constexpr uint32_t kVersion = 1;
constexpr size_t kSlotsInChunk = kHugePageBytes / Catalog::kSlotBytes;
constexpr size_t kBodyBytes = 68;

// Never 0, which marks a slot that begins no record.
uint64_t ChecksumOf(std::string_view body, uint32_t places) {
  return XXH3_64bits_withSeed(body.data(), body.size(), places) | 1;
}

size_t SlotsFor(uint64_t body_bytes) { return (body_bytes + kBodyBytes - 1) / kBodyBytes; }

}  // namespace

struct Catalog::Header {
  std::array<char, 8> magic;
  uint32_t version;
  std::atomic<State> state;
  int64_t stamp;
  std::atomic<uint32_t> chunks;
};

// A record's body runs on through `next`. The other fields count only in its first slot.
struct Catalog::Slot {
  uint64_t body_bytes() const { return uint64_t{places} * sizeof(Place) + label_bytes; }

  std::atomic<uint64_t> checksum;  // Written last, and cleared first.
  uint64_t hint;
  Id next;
  uint32_t places;
  uint32_t label_bytes;
  std::array<char, kBodyBytes> body;
};

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::Create(UniqueFd file) {
  static_assert(sizeof(Slot) == kSlotBytes && sizeof(Header) <= kSlotBytes);
  std::unique_ptr<Catalog> catalog(new Catalog(std::move(file)));
  const absl::MutexLock lock(&catalog->mutex_);
  KVD_RETURN_IF_ERROR(catalog->Grow());
  Header& header = *catalog->header_;
  header.magic = kMagic;
  header.version = kVersion;
  header.stamp = time(nullptr);
  header.state = State::kUnstamped;
  return catalog;
}

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::Load(UniqueFd file, std::vector<Id>& ids) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) return SystemError("cannot examine the catalog");
  const size_t chunks = status.st_size / kHugePageBytes;
  if (chunks == 0) return absl::DataLossError("the catalog has been cut short");

  std::unique_ptr<Catalog> catalog(new Catalog(std::move(file)));
  const absl::MutexLock lock(&catalog->mutex_);
  KVD_RETURN_IF_ERROR(catalog->MapChunk());
  KVD_RETURN_IF_ERROR(catalog->CheckHeader());
  // The file is one chunk longer than the header says if the daemon died as it grew.
  const size_t counted = catalog->header_->chunks;
  if (counted != chunks && counted + 1 != chunks) {
    return absl::DataLossError("the catalog has the wrong size");
  }
  while (catalog->chunks_.size() < chunks) KVD_RETURN_IF_ERROR(catalog->MapChunk());
  catalog->header_->chunks = chunks;
  KVD_RETURN_IF_ERROR(catalog->Scan(ids));
  return catalog;
}

Catalog::~Catalog() {
  for (Slot* chunk : chunks_) munmap(chunk, kHugePageBytes);
}

absl::Status Catalog::CheckHeader() const {
  if (header_->magic != kMagic) return absl::DataLossError("the catalog's header is damaged");
  if (header_->version != kVersion) {
    return absl::DataLossError(fmt::format(
        "it has format version {}, and this kvdepotd reads only {}", header_->version, kVersion));
  }
  if (state() == State::kStamped || state() == State::kUnstamped) return absl::OkStatus();
  return absl::DataLossError("the last daemon died while it was opening the pool");
}

absl::Status Catalog::Scan(std::vector<Id>& ids) {
  std::vector<bool> taken(chunks_.size() * kSlotsInChunk);
  taken[kNone] = true;
  const auto is_whole = [&](Id id) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const Slot& first = SlotAt(id);
    Id part = id;
    for (size_t left = SlotsFor(first.body_bytes()); left > 0; --left, part = SlotAt(part).next) {
      if (part >= taken.size() || taken[part]) return false;
      taken[part] = true;
    }
    return part == kNone && first.checksum == ChecksumOf(BodyOf(id), first.places);
  };
  for (Id id = 1; id < taken.size(); ++id) {
    if (SlotAt(id).checksum == 0) continue;
    if (!is_whole(id)) return absl::DataLossError("a record in the catalog is damaged");
    ids.push_back(id);
  }
  for (Id id = taken.size() - 1; id > kNone; --id) {
    if (!taken[id]) free_.push_back(id);
  }
  return absl::OkStatus();
}

absl::Status Catalog::MapChunk() {
  const uint64_t offset = chunks_.size() * kHugePageBytes;
  KVD_RETURN_IF_ERROR(Reserve(file_, offset, kHugePageBytes));
  void* const chunk = mmap(nullptr, kHugePageBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(),
                           static_cast<off_t>(offset));
  if (chunk == MAP_FAILED) return SystemError("cannot map the catalog");
  if (chunks_.empty()) header_ = static_cast<Header*>(chunk);
  chunks_.push_back(static_cast<Slot*>(chunk));
  return absl::OkStatus();
}

absl::Status Catalog::Grow() {
  const size_t first = std::max<size_t>(chunks_.size() * kSlotsInChunk, 1);
  KVD_RETURN_IF_ERROR(MapChunk());
  header_->chunks = chunks_.size();
  for (size_t id = chunks_.size() * kSlotsInChunk; id > first; --id) free_.push_back(id - 1);
  return absl::OkStatus();
}

Catalog::Id Catalog::Add(std::span<const Place> places, std::string_view label) {
  std::string body(reinterpret_cast<const char*>(places.data()), places.size_bytes());
  body += label;
  const absl::MutexLock lock(&mutex_);
  while (free_.size() < SlotsFor(body.size())) {
    const absl::Status grown = Grow();
    if (grown.ok()) continue;
    if (!std::exchange(said_full_, true)) {
      spdlog::warn(
          "the pool's catalog is full, so the pool holds fewer objects and some may not "
          "outlast a restart: {}",
          MessageOf(grown));
    }
    return kNone;
  }
  Id id = kNone;
  for (size_t part = SlotsFor(body.size()); part-- > 0; free_.pop_back()) {
    Slot& slot = SlotAt(free_.back());
    slot.next = std::exchange(id, free_.back());
    body.copy(slot.body.data(), kBodyBytes, part * kBodyBytes);
  }
  Slot& first = SlotAt(id);
  first.hint = 0;
  first.places = places.size();
  first.label_bytes = label.size();
  first.checksum = ChecksumOf(body, first.places);
  return id;
}

void Catalog::SetHint(Id id, uint64_t hint) {
  const absl::MutexLock lock(&mutex_);
  if (id != kNone) SlotAt(id).hint = hint;
}

void Catalog::Remove(Id id) {
  const absl::MutexLock lock(&mutex_);
  if (id == kNone || frozen_) return;
  SlotAt(id).checksum = 0;
  for (; id != kNone; id = SlotAt(id).next) free_.push_back(id);
}

Catalog::Record Catalog::Read(Id id) const {
  const absl::MutexLock lock(&mutex_);
  const Slot& first = SlotAt(id);
  const std::string body = BodyOf(id);
  Record record{Places(first.places), body.substr(first.places * sizeof(Place)), first.hint};
  std::memcpy(record.places.data(), body.data(), first.places * sizeof(Place));
  return record;
}

std::string Catalog::BodyOf(Id id) const {
  const uint64_t bytes = SlotAt(id).body_bytes();
  std::string body;
  for (; body.size() < bytes; id = SlotAt(id).next) {
    body.append(SlotAt(id).body.data(), std::min(kBodyBytes, bytes - body.size()));
  }
  return body;
}

Catalog::Slot& Catalog::SlotAt(Id id) const {
  return chunks_[id / kSlotsInChunk][id % kSlotsInChunk];
}

void Catalog::Freeze() {
  const absl::MutexLock lock(&mutex_);
  frozen_ = true;
}

Catalog::State Catalog::state() const { return header_->state; }
void Catalog::SetState(State state) { header_->state = state; }
int64_t Catalog::stamp() const { return header_->stamp; }

}  // namespace kvdepot::memory
