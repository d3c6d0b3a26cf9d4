#include "client/cpp/registration.h"

#include "common/chunk_tokens.h"
#include "common/limits.h"
#include "common/sockets.h"
#include "common/status.h"
#include "common/tensor_extent.h"
#include "proto/namespace_message.h"

namespace kvdepot::client {
namespace {

// The daemon's rule, applied here so that keys can be made while it is away. It checks the result.
uint32_t DefaultChunkTokens(const Layout& layout) {
  uint64_t tokens = LeastChunkTokens(layout.engine_groups);
  if (layout.engine_groups.empty() && !layout.layers.empty() && !layout.layers[0].tensors.empty()) {
    const Layer& first = layout.layers[0];
    tokens = uint64_t{first.pages_per_block} * first.tokens_per_slot;
    for (const Axis& axis : first.tensors[0].axes) {
      if (axis.role == AxisRole::kSlot) tokens *= axis.size;
    }
  }
  return static_cast<uint32_t>(std::min<uint64_t>(tokens, UINT32_MAX));
}

absl::StatusOr<std::vector<Bytes>> RangesOf(const ClientOptions& options) {
  std::vector<Bytes> ranges;
  const std::span layers = options.layout ? options.layout->layers : std::span<const Layer>();
  for (size_t i = 0; i < layers.size(); ++i) {
    for (const Tensor& tensor : layers[i].tensors) {
      const absl::StatusOr<uint64_t> extent = ExtentOf(tensor, layers[i].dtype);
      if (!extent.ok()) return Within(fmt::format("layout.layers[{}]", i), extent.status());
      ranges.emplace_back(static_cast<const std::byte*>(tensor.data), *extent);
    }
  }
  for (const std::span<const int64_t> buffer : options.slot_buffers) {
    ranges.push_back(std::as_bytes(buffer));
  }
  return ranges;
}

ExportedRegion ExportHost(const SharedMemory& memory) {
  return {memory.bytes(), [memory](v1::Region& region, DescriptorChannel& channel) -> absl::Status {
            KVD_ASSIGN_OR_RETURN(const uint32_t number, channel.AddCopy(memory.descriptor()));
            region.mutable_memfd()->set_descriptor_index(number);
            return absl::OkStatus();
          }};
}

}  // namespace

absl::StatusOr<Registration> Registration::Create(const ClientOptions& options) {
  Registration registration;
  KVD_RETURN_IF_ERROR(registration.Export(options));

  v1::AttachRequest& request = registration.request_;
  *request.mutable_namespace_() = rpc::ToMessage(options.name_space);
  request.set_tenant(options.tenant);
  request.set_token(options.token);
  request.set_instance(options.instance);
  request.set_rank(options.rank);
  request.set_instance_ranks(options.instance_ranks);
  request.set_reserve_gpu(options.reserve_gpu);
  request.set_display_name(options.display_name);
  request.mutable_key_options()->insert(options.key_options.begin(), options.key_options.end());
  request.set_chunk_tokens(options.chunk_tokens);
  if (options.layout) {
    if (options.chunk_tokens == 0) request.set_chunk_tokens(DefaultChunkTokens(*options.layout));
    KVD_RETURN_IF_ERROR(registration.Describe(*options.layout, *request.mutable_layout()));
  }
  return registration;
}

absl::Status Registration::Export(const ClientOptions& options) {
  KVD_ASSIGN_OR_RETURN(const SharedMemory words, SharedMemory::Create(ControlBlock::kBytes));
  KVD_ASSIGN_OR_RETURN(const std::vector<Bytes> ranges, RangesOf(options));
  GpuExport exported;
  if (options.host_memory.empty() && !ranges.empty()) {
    absl::StatusOr<GpuExport> gpu = ExportGpuMemory(ranges, words);
    if (!gpu.ok()) {
      return Within("host_memory is empty, and the layout cannot be exported from a GPU",
                    gpu.status());
    }
    exported = *std::move(gpu);
  }
  regions_ = std::move(exported.regions);
  for (const SharedMemory& memory : options.host_memory) regions_.push_back(ExportHost(memory));
  control_block_ = std::make_shared<ControlBlock>(words, std::move(exported.signal));
  return absl::OkStatus();
}

absl::Status Registration::Describe(const Layer& layer, v1::Layer& message) const {
  if (layer.window_tokens && layer.recurrent) {
    return InvalidArgument("window_tokens and recurrent are both set; choose one");
  }
  message.set_name(layer.name);
  message.mutable_dtype()->set_name(layer.dtype.name);
  message.mutable_dtype()->set_bytes(layer.dtype.bytes);
  if (layer.window_tokens) message.set_window_tokens(*layer.window_tokens);
  if (layer.recurrent) message.set_recurrent(true);
  message.set_pages_per_block(layer.pages_per_block);
  message.set_tokens_per_slot(layer.tokens_per_slot);
  if (layer.replica_of) message.set_replica_of(*layer.replica_of);
  if (layer.heads) {
    message.mutable_heads()->set_first(layer.heads->first);
    message.mutable_heads()->set_total(layer.heads->total);
  }

  for (const Tensor& tensor : layer.tensors) {
    KVD_ASSIGN_OR_RETURN(const uint64_t extent, ExtentOf(tensor, layer.dtype));
    KVD_ASSIGN_OR_RETURN(const Place place, Locate(tensor.data, extent));
    v1::Tensor& described = *message.add_tensors();
    described.set_region(place.region);
    described.set_offset(place.offset);
    for (const Axis& axis : tensor.axes) {
      v1::Axis& labelled = *described.add_axes();
      labelled.set_role(static_cast<v1::Axis::Role>(axis.role));
      labelled.set_size(axis.size);
      labelled.set_stride(axis.stride);
    }
  }
  return absl::OkStatus();
}

absl::Status Registration::Describe(const Layout& layout, v1::Layout& message) const {
  for (size_t i = 0; i < layout.layers.size(); ++i) {
    KVD_RETURN_IF_ERROR(Within(fmt::format("layout.layers[{}]", i),
                               Describe(layout.layers[i], *message.add_layers())));
  }
  for (const EngineGroup& group : layout.engine_groups) {
    v1::EngineGroup& described = *message.add_engine_groups();
    described.mutable_layers()->Add(group.layers.begin(), group.layers.end());
    described.set_tokens_per_block(group.tokens_per_block);
    if (group.null_block) described.set_null_block(*group.null_block);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::AttachRequest> Registration::MakeRequest(DescriptorChannel& channel) const {
  v1::AttachRequest request = request_;
  for (const ExportedRegion& region : regions_) {
    KVD_RETURN_IF_ERROR(region.describe(*request.add_regions(), channel));
  }
  KVD_ASSIGN_OR_RETURN(const uint32_t control, channel.AddCopy(control_block_->descriptor()));
  request.mutable_control_block()->set_descriptor_index(control);
  if (UniqueFd process = OpenOwnProcess(); process.valid()) {
    KVD_ASSIGN_OR_RETURN(const uint32_t number, channel.Add(std::move(process)));
    request.set_pidfd_index(number);
  }
  KVD_RETURN_IF_ERROR(channel.Flush());
  request.set_descriptor_ticket(channel.ticket());
  return request;
}

absl::StatusOr<Registration::Place> Registration::Locate(const void* start, uint64_t bytes) const {
  for (uint32_t region = 0; region < regions_.size(); ++region) {
    const Bytes within = regions_[region].bytes;
    const uint64_t offset =
        reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(within.data());
    if (offset <= within.size() && bytes <= within.size() - offset) return Place{region, offset};
  }
  return InvalidArgument(
      "its {} bytes do not lie inside one exported allocation; check its sizes and strides, and "
      "that ClientOptions lists its memory",
      bytes);
}

}  // namespace kvdepot::client
