#pragma once

#include <memory>
#include <vector>

#include "client/cpp/control_block.h"
#include "client/cpp/gpu_export.h"
#include "kvdepot/client.h"
#include "kvdepot/v1/cache.pb.h"

namespace kvdepot::client {

// A client's options with its memory exported: all that it takes to attach, time after time.
class Registration {
 public:
  struct Place {
    uint32_t region = 0;
    uint64_t offset = 0;
  };

  static absl::StatusOr<Registration> Create(const ClientOptions& options);

  // Sends the descriptors over `channel`, and returns the request that names them.
  absl::StatusOr<v1::AttachRequest> MakeRequest(DescriptorChannel& channel) const;

  // Where the daemon finds these bytes.
  absl::StatusOr<Place> Locate(const void* start, uint64_t bytes) const;

  bool has_layout() const { return request_.has_layout(); }
  uint32_t chunk_tokens() const { return request_.chunk_tokens(); }
  const std::shared_ptr<ControlBlock>& control_block() const { return control_block_; }

 private:
  Registration() = default;

  absl::Status Export(const ClientOptions& options);
  absl::Status Describe(const Layer& layer, v1::Layer& message) const;
  absl::Status Describe(const Layout& layout, v1::Layout& message) const;

  std::vector<ExportedRegion> regions_;
  std::shared_ptr<ControlBlock> control_block_;
  v1::AttachRequest request_;  // Without its regions and descriptors.
};

}  // namespace kvdepot::client
