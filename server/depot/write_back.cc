#include "server/depot/write_back.h"

#include "server/transfer/fatal.h"

namespace kvdepot::depot {

transfer::Piece WriteBack::NextPiece(uint64_t max_cost) {
  transfer::Piece piece;
  for (; HasMore() && piece.cost < max_cost; ++started_) {
    if (const cache::Object* object = objects_[started_]) {
      piece.Add(transfer::Form::WriteBack(object->stored_bytes()),
                {&object->bytes(), copies_[started_].get()});
    }
  }
  flight_ends_.push_back(started_);
  return piece;
}

void WriteBack::PieceEnded(const transfer::Piece& /*piece*/, const absl::Status& status) {
  if (!status.ok()) transfer::ExitAfter(status);  // The objects are visible, and have no bytes.
  for (; ended_ < flight_ends_.front(); ++ended_) {
    if (const cache::Object* object = objects_[ended_]) object->MarkWrittenBack();
    copies_[ended_] = nullptr;
  }
  flight_ends_.pop_front();
}

}  // namespace kvdepot::depot
