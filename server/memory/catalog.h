#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/unique_fd.h"

namespace kvdepot::memory {

// The records from which the next daemon rebuilds the index, in a file that stays mapped. Whenever
// this process dies, each record is whole or absent. docs/formats.md has the format. Thread-safe.
class Catalog {
 public:
  using Id = uint32_t;
  static constexpr Id kNone = 0;
  static constexpr uint64_t kSlotBytes = 96;  // One slot holds an object that is not split.

  // A range of the host pool, in units of 256 bytes.
  struct Place {
    uint32_t segment = 0;
    uint32_t start = 0;
    uint32_t length = 0;

    auto operator<=>(const Place&) const = default;
  };
  using Places = absl::InlinedVector<Place, 1>;

  // One with places and no label is for memory that a copy may be writing.
  struct Record {
    Places places;
    std::string label;
    uint64_t hint = 0;
  };

  // What the next daemon may conclude from the segments' files.
  enum class State : uint32_t {
    kUnstamped = 1,
    kStamped,    // A file without stamp() has been changed by someone else.
    kRepairing,  // A page may have lost its contents.
  };

  // Requires an empty file.
  static absl::StatusOr<std::unique_ptr<Catalog>> Create(UniqueFd file);
  // Checks every record, and gives their ids. Damage and an unknown version are a DataLossError.
  static absl::StatusOr<std::unique_ptr<Catalog>> Load(UniqueFd file, std::vector<Id>& ids);
  ~Catalog();

  // Returns kNone if the file cannot grow.
  Id Add(std::span<const Place> places, std::string_view label);
  // These two ignore kNone. A hint is not under the checksum, so nothing may depend on its value.
  void SetHint(Id id, uint64_t hint);
  void Remove(Id id);
  Record Read(Id id) const;

  // From now on records are no longer removed. Requires that the pool will not be written again.
  void Freeze();

  State state() const;
  void SetState(State state);
  int64_t stamp() const;

 private:
  struct Header;
  struct Slot;

  explicit Catalog(UniqueFd file) : file_(std::move(file)) {}

  absl::Status MapChunk() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Grow() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckHeader() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status Scan(std::vector<Id>& ids) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // A record's places and label, from all its slots.
  std::string BodyOf(Id id) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Slot& SlotAt(Id id) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const UniqueFd file_;
  Header* header_ = nullptr;  // In place of slot 0.

  mutable absl::Mutex mutex_;
  std::vector<Slot*> chunks_ ABSL_GUARDED_BY(mutex_);  // One huge page each.
  std::vector<Id> free_ ABSL_GUARDED_BY(mutex_);
  bool frozen_ ABSL_GUARDED_BY(mutex_) = false;
  bool said_full_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvdepot::memory
