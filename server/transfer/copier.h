#pragma once

#include <absl/status/status.h>

#include "server/transfer/piece.h"

namespace kvdepot::transfer {

// Copies pieces in one direction on one device. This is the only step that differs between the
// back ends. Calls come from one thread at a time, but not always the same one.
class Copier {
 public:
  virtual ~Copier() = default;

  // How many pieces may be in flight, and what each should cost at most. Both may change.
  virtual size_t depth() const = 0;
  virtual uint64_t piece_bytes() const = 0;

  // Starts a copy. The piece must stay in place until it has been finished.
  virtual void Start(Piece& piece) = 0;

  // May spin for a moment, right after Start, to see whether the oldest piece ends.
  virtual bool OldestEndsSoon() { return false; }

  // Waits for the oldest piece in flight. Whatever the result, nothing touches its memory
  // afterwards. Unless it is `urgent`, the wait may run a little long, to save CPU time.
  virtual absl::Status FinishOldest(bool urgent) = 0;
};

}  // namespace kvdepot::transfer
