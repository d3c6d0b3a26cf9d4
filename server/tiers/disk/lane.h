#pragma once

#include <absl/functional/function_ref.h>

#include <array>

#include "server/tiers/disk/catalog.h"
#include "server/tiers/disk/folder.h"
#include "server/tiers/disk/io_queue.h"

namespace kvdepot::tiers::disk {

// The part of a record that one read or write moves.
struct Piece {
  size_t record = 0;    // For the caller.
  uint64_t offset = 0;  // In the record.
  uint64_t bytes = 0;   // Without the padding to a whole block.
  int file = -1;
  uint64_t file_offset = 0;
};

void AppendPieces(const Folder& folder, size_t record, const Listing& listing,
                  std::vector<Piece>& pieces);

// Keeps a disk busy for one caller at a time. The disk only ever sees the lane's own buffers, so a
// call can return at its deadline, and the caller's memory needs no alignment. What is still
// running then ends before the next call starts anything.
class Lane {
 public:
  static constexpr uint64_t kPieceBytes = 512 * kKiB;
  static constexpr uint64_t kBufferBytes = 16 * kMiB;  // For all pieces under way.

  using Fill = absl::FunctionRef<void(const Piece&, std::span<std::byte>)>;
  using Take = absl::FunctionRef<void(const Piece&, absl::StatusOr<std::span<const std::byte>>)>;

  // Calls fail as unavailable while the disk has completed nothing for longer than `patience`.
  explicit Lane(std::unique_ptr<IoQueue> queue, absl::Duration patience = absl::Seconds(10));
  ~Lane();

  // Both call back in the order of the pieces. A read goes on after an error in one of them.
  absl::Status Read(std::span<const Piece> pieces, Take take, absl::Time deadline);
  absl::Status Write(std::span<const Piece> pieces, Fill fill, absl::Time deadline);

 private:
  using Finish = absl::FunctionRef<absl::Status(const Piece&, std::span<std::byte>, absl::Status)>;

  absl::Status Run(IoQueue::Direction direction, std::span<const Piece> pieces, Fill fill,
                   Finish finish, absl::Time deadline);
  absl::Status AwaitOne(absl::Time deadline);

  const std::unique_ptr<std::byte, void (*)(void*)> buffers_;
  const std::unique_ptr<IoQueue> queue_;
  const absl::Duration patience_;
  std::array<std::optional<int>, IoQueue::kDepth> results_;
  size_t running_ = 0;
  absl::Time last_progress_;
};

}  // namespace kvdepot::tiers::disk
