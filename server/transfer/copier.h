#pragma once

#include <absl/status/status.h>

#include <functional>

#include "server/transfer/piece.h"

namespace kvdepot::transfer {

// Copies pieces in one direction on one device. This is the only step that differs between the
// back ends. All calls come from the executor's thread.
class Copier {
 public:
  using Wake = std::function<void()>;

  virtual ~Copier() = default;

  // How many pieces may be in flight, and what each should cost at most. Both may change.
  virtual size_t depth() const = 0;
  virtual uint64_t piece_bytes() const = 0;
  // If not, it calls `wake`, on any thread, whenever a piece has ended.
  virtual bool must_be_polled() const = 0;

  // Starts a copy. The piece must stay in place until it has been finished, and `wake` must outlive
  // the copier.
  virtual void Start(Piece& piece, const Wake& wake) = 0;

  // Requires a piece in flight.
  virtual bool OldestHasEnded() = 0;
  // Requires that it has ended. Whatever the result, nothing touches its memory afterwards.
  virtual absl::Status FinishOldest() = 0;
};

}  // namespace kvdepot::transfer
