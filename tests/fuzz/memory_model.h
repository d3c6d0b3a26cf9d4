// Which bytes a transfer moves, worked out element by element from the protocol's text. It shares
// no code with server/layout/.

#pragma once

#include <string>
#include <vector>

#include "kvdepot/v1/cache.pb.h"

namespace kvdepot::fuzz {

// Descriptors 0 and 1 are regions of this size, which is not whole pages. An image is both, joined.
inline constexpr size_t kRegionBytes = 24 * 1024 + 128;
using Image = std::string;

inline constexpr int64_t kNowhere = -1;

// One layer of one chunk.
struct ChunkLayer {
  uint32_t chunk;
  uint32_t layer;
  bool needed_to_resume;  // After the transfer's last chunk.
  // The place in an image of each byte, or kNowhere, in an order that no address changes.
  std::vector<int64_t> places;
};

// Requires that the daemon has accepted both requests. Aborts if it should not have, because a byte
// lies outside its region. Slot buffers are read from `image`.
std::vector<ChunkLayer> PlacesOf(const v1::AttachRequest& request,
                                 const v1::AttachResponse& response, const v1::Transfer& transfer,
                                 const Image& image);

}  // namespace kvdepot::fuzz
