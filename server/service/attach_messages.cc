#include "server/service/attach_messages.h"

#include "common/hash.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/tensor_extent.h"
#include "common/text.h"

namespace kvdepot::service {
namespace {

absl::Status CheckCount(const char* field, int count, size_t limit) {
  if (std::cmp_less_equal(count, limit)) return absl::OkStatus();
  return InvalidArgument("{}: {} given; the limit is {}", field, count, limit);
}

absl::Status CheckName(const char* field, const std::string& name) {
  if (name.size() <= limits::kNameBytes) return absl::OkStatus();
  return InvalidArgument("{} has {} bytes; the limit is {}", field, name.size(),
                         limits::kNameBytes);
}

absl::StatusOr<int> Descriptor(std::span<const UniqueFd> descriptors, uint32_t number) {
  if (number < descriptors.size()) return descriptors[number].get();
  return InvalidArgument(
      "descriptor_index is {}, but descriptor_ticket has {}; send it over the descriptor socket "
      "first",
      number, descriptors.size());
}

absl::StatusOr<memory::Export> ExportOf(const v1::Region& region,
                                        std::span<const UniqueFd> descriptors) {
  if (region.has_memfd()) {
    KVD_ASSIGN_OR_RETURN(const int fd, Descriptor(descriptors, region.memfd().descriptor_index()));
    return memory::MemfdExport{fd};
  }
  if (const v1::CudaIpcRegion& ipc = region.cuda_ipc(); !ipc.gpu_uuid().empty()) {
    return memory::IpcExport{ipc.gpu_uuid(), ipc.handle(), ipc.buffer_id()};
  }
  memory::VmmExport vmm{.gpu_uuid = region.cuda_vmm().gpu_uuid()};
  if (vmm.gpu_uuid.empty()) {
    return InvalidArgument("set memfd, or else cuda_ipc or cuda_vmm with its gpu_uuid");
  }
  for (const v1::CudaVmmRegion::Allocation& allocation : region.cuda_vmm().allocations()) {
    KVD_ASSIGN_OR_RETURN(const int fd, Descriptor(descriptors, allocation.descriptor_index()));
    vmm.allocations.push_back({fd, allocation.bytes()});
  }
  return vmm;
}

absl::StatusOr<depot::WorkerMemory> ImportMemory(const v1::AttachRequest& message,
                                                 std::span<const UniqueFd> descriptors,
                                                 depot::Devices& devices) {
  KVD_RETURN_IF_ERROR(CheckCount("regions", message.regions_size(), limits::kRegions));
  std::vector<memory::Export> exports;
  for (const v1::Region& region : message.regions()) {
    absl::StatusOr<memory::Export> exported = ExportOf(region, descriptors);
    if (!exported.ok())
      return Within(fmt::format("regions[{}]", exports.size()), exported.status());
    exports.push_back(*std::move(exported));
  }
  std::optional<memory::MemfdExport> control_block;
  if (message.has_control_block()) {
    const absl::StatusOr<int> fd =
        Descriptor(descriptors, message.control_block().descriptor_index());
    if (!fd.ok()) return Within("control_block", fd.status());
    control_block = {*fd};
  }
  return devices.Import(exports, control_block);
}

absl::StatusOr<Tensor> TensorOf(const v1::Tensor& message, const DataType& dtype,
                                std::span<const memory::Region> regions) {
  KVD_RETURN_IF_ERROR(CheckCount("axes", message.axes_size(), limits::kAxes));
  if (message.region() >= regions.size()) {
    return absl::OutOfRangeError(
        fmt::format("region is {}, but {} regions were given", message.region(), regions.size()));
  }
  Tensor tensor;
  for (const v1::Axis& axis : message.axes()) {
    tensor.axes.push_back({static_cast<AxisRole>(axis.role()), axis.size(), axis.stride()});
  }
  KVD_ASSIGN_OR_RETURN(const uint64_t extent, ExtentOf(tensor, dtype));
  KVD_ASSIGN_OR_RETURN(tensor.data, regions[message.region()].Resolve(message.offset(), extent));
  return tensor;
}

absl::StatusOr<Layer> LayerOf(const v1::Layer& message, std::span<const memory::Region> regions) {
  KVD_RETURN_IF_ERROR(CheckName("name", message.name()));
  KVD_RETURN_IF_ERROR(CheckName("dtype.name", message.dtype().name()));
  KVD_RETURN_IF_ERROR(CheckCount("tensors", message.tensors_size(), 2));
  Layer layer{.name = message.name(),
              .dtype = {message.dtype().name(), message.dtype().bytes()},
              .recurrent = message.recurrent(),
              .pages_per_block = std::max(message.pages_per_block(), 1U),
              .tokens_per_slot = std::max(message.tokens_per_slot(), 1U)};
  if (message.has_window_tokens()) layer.window_tokens = message.window_tokens();
  if (message.has_replica_of()) layer.replica_of = message.replica_of();
  if (message.has_heads()) layer.heads = {message.heads().first(), message.heads().total()};
  for (const v1::Tensor& given : message.tensors()) {
    absl::StatusOr<Tensor> tensor = TensorOf(given, layer.dtype, regions);
    if (!tensor.ok())
      return Within(fmt::format("tensors[{}]", layer.tensors.size()), tensor.status());
    layer.tensors.push_back(*std::move(tensor));
  }
  return layer;
}

absl::StatusOr<Layout> LayoutOf(const v1::Layout& message,
                                std::span<const memory::Region> regions) {
  KVD_RETURN_IF_ERROR(CheckCount("layout.layers", message.layers_size(), limits::kLayers));
  KVD_RETURN_IF_ERROR(
      CheckCount("layout.engine_groups", message.engine_groups_size(), limits::kGroups));
  Layout layout;
  for (const v1::Layer& given : message.layers()) {
    absl::StatusOr<Layer> layer = LayerOf(given, regions);
    if (!layer.ok()) {
      return Within(fmt::format("layout.layers[{}]", layout.layers.size()), layer.status());
    }
    layout.layers.push_back(*std::move(layer));
  }
  for (const v1::EngineGroup& given : message.engine_groups()) {
    EngineGroup& group = layout.engine_groups.emplace_back();
    group.layers.assign(given.layers().begin(), given.layers().end());
    group.tokens_per_block = given.tokens_per_block();
    if (given.has_null_block()) group.null_block = given.null_block();
  }
  return layout;
}

}  // namespace

absl::StatusOr<depot::Identity> IdentityOf(const v1::AttachRequest& message) {
  const v1::Namespace& name_space = message.namespace_();
  KVD_RETURN_IF_ERROR(CheckName("namespace.model", name_space.model()));
  KVD_RETURN_IF_ERROR(CheckName("namespace.revision", name_space.revision()));
  KVD_RETURN_IF_ERROR(CheckName("tenant", message.tenant()));
  KVD_RETURN_IF_ERROR(CheckName("instance", message.instance()));
  KVD_RETURN_IF_ERROR(CheckName("display_name", message.display_name()));
  KVD_RETURN_IF_ERROR(CheckCount("key_options", message.key_options_size(), limits::kKeyOptions));
  KVD_RETURN_IF_ERROR(
      CheckCount("namespace.attributes", name_space.attributes_size(), limits::kAttributes));
  depot::Identity identity{.name_space = {.model = name_space.model(),
                                          .revision = name_space.revision(),
                                          .ranks = std::max(name_space.ranks(), 1U)},
                           .tenant = message.tenant(),
                           .instance = message.instance(),
                           .display_name = message.display_name(),
                           .instance_ranks = message.instance_ranks()};
  for (const auto& [name, value] : message.key_options()) {
    if (name.size() + value.size() > limits::kKeyOptionBytes) {
      return InvalidArgument("key_options has {} bytes for {}; the limit is {}, so give a digest",
                             name.size() + value.size(), Quote(name), limits::kKeyOptionBytes);
    }
    identity.key_options.emplace(name, value);
  }
  for (const auto& [name, value] : name_space.attributes()) {
    KVD_RETURN_IF_ERROR(CheckName("a key of namespace.attributes", name));
    KVD_RETURN_IF_ERROR(CheckName("a value of namespace.attributes", value));
    identity.name_space.attributes.emplace(name, value);
  }
  return identity;
}

absl::StatusOr<depot::AttachRequest> Import(const v1::AttachRequest& message,
                                            std::span<const UniqueFd> descriptors,
                                            depot::Devices& devices) {
  depot::AttachRequest request{.rank = message.rank(), .chunk_tokens = message.chunk_tokens()};
  if (const std::string& gpu = message.reserve_gpu(); !gpu.empty()) {
    if (!gpu.starts_with("GPU-")) {
      return InvalidArgument("reserve_gpu is {}; give a UUID from `nvidia-smi -L`", Quote(gpu));
    }
    KVD_RETURN_IF_ERROR(Within("reserve_gpu", devices.Reserve({&gpu, 1})));
  }
  KVD_ASSIGN_OR_RETURN(request.memory, ImportMemory(message, descriptors, devices));
  if (message.has_layout()) {
    KVD_ASSIGN_OR_RETURN(request.layout, LayoutOf(message.layout(), request.memory.regions));
  }
  return request;
}

v1::AttachResponse ToMessage(const depot::Attachment& attachment, const depot::Options& options,
                             const std::string& boot_id) {
  v1::AttachResponse message;
  v1::DaemonInfo& daemon = *message.mutable_daemon();
  daemon.set_host_pool_bytes(options.host_pool_bytes);
  daemon.set_gpu_bytes(options.gpu_bytes());
  daemon.set_codec(transfer::CodecNames().at(static_cast<size_t>(options.transfer.codec)));
  daemon.set_has_lower_tiers(options.has_disk() || options.has_cluster());
  message.set_attachment(std::string(BytesOf(attachment.token)));
  message.set_boot_id(boot_id);
  message.set_chunk_tokens(attachment.grouping.chunk_tokens);
  for (const layout::TransferGroup& group : attachment.grouping.groups) {
    v1::TransferGroup& described = *message.add_transfer_groups();
    described.set_engine_group(group.engine_group);
    described.mutable_layers()->Add(group.layers.begin(), group.layers.end());
    described.set_kv_count(group.kv_count);
    described.set_heads(group.heads);
    described.set_tokens_per_block(group.tokens_per_block);
    if (group.window_tokens) described.set_window_tokens(*group.window_tokens);
    described.set_recurrent(group.recurrent);
    described.set_object_bytes(group.object_bytes());
  }
  return message;
}

}  // namespace kvdepot::service
