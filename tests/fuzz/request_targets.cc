// Attach requests, and load and store requests.

#include <fmt/format.h>
#include <google/protobuf/text_format.h>

#include "server/service/wire.h"
#include "tests/fuzz/checked_worker.h"
#include "tests/fuzz/target.h"

namespace kvdepot::fuzz {
namespace {

struct SeedAxis {
  const char* role;
  int size;
  int stride;
};

std::string TensorText(int region, int offset, std::initializer_list<SeedAxis> axes) {
  std::string text = fmt::format("tensors {{ region: {} offset: {} ", region, offset);
  for (const auto& [role, size, stride] : axes) {
    text += fmt::format("axes {{ role: ROLE_{} size: {} stride: {} }} ", role, size, stride);
  }
  return text + "} ";
}

std::string LayerText(const char* name, const char* dtype, const std::string& rest) {
  return fmt::format("layers {{ name: '{}' dtype {{ name: '{}' bytes: 2 }} {} }} ", name, dtype,
                     rest);
}

v1::AttachRequest AttachWith(const std::string& layout, int chunk_tokens) {
  v1::AttachRequest request;
  KVD_REQUIRE(google::protobuf::TextFormat::ParseFromString(
      "namespace { model: 'm' revision: 'r' attributes { key: 'k' value: 'v' } } instance: 'i' "
      "regions { memfd {} } regions { memfd { descriptor_index: 1 } } "
      "control_block { descriptor_index: 2 } "
      "layout { " +
          layout + " }",
      &request));
  request.set_chunk_tokens(chunk_tokens);
  return request;
}

const std::vector<v1::AttachRequest>& SeedLayouts() {
  static const std::vector<v1::AttachRequest> kLayouts = [] {
    const auto dense = [](int region, int offset) {
      return TensorText(
          region, offset,
          {{"KEY_VALUE", 2, 4096}, {"PAGE", 8, 512}, {"SLOT", 4, 128}, {"CHANNEL", 64, 2}});
    };
    const auto heads_first = [](int offset) {
      return TensorText(0, offset,
                        {{"PAGE", 12, 100}, {"HEAD", 3, 32}, {"SLOT", 2, 12}, {"CHANNEL", 5, 2}});
    };
    const std::string flat = TensorText(1, 1024, {{"SLOT", 50, 24}, {"CHANNEL", 9, 2}});
    const std::string opaque = TensorText(0, 9000, {{"PAGE", 16, 70}, {"CHANNEL", 33, 2}});
    return std::vector{
        // The first compresses. The second ends with its region, and does not.
        AttachWith(LayerText("a", "bfloat16", dense(0, 0)), 0),
        AttachWith(LayerText("a", "bfloat16", dense(0, 16)) +
                       LayerText("b", "bfloat16", dense(1, kRegionBytes - 8192)),
                   8),
        AttachWith(
            LayerText("a", "float16", heads_first(1) + heads_first(2000)) +
                LayerText("b", "float16", heads_first(4000) + heads_first(6000) + "replica_of: 0"),
            4),
        AttachWith(
            LayerText("full", "float16", heads_first(0) + "pages_per_block: 2") +
                LayerText("window", "float16", flat + "window_tokens: 5 tokens_per_slot: 2") +
                LayerText("state", "float16", opaque + "recurrent: true") +
                "engine_groups { layers: 0 tokens_per_block: 4 null_block: 0 } "
                "engine_groups { layers: 1 tokens_per_block: 4 } "
                "engine_groups { layers: 2 tokens_per_block: 2 }",
            0)};
  }();
  return kLayouts;
}

constexpr const char* kSeedKeys = "the first key...and the second..";

bool Decodes(std::string_view input, google::protobuf::Message& request) {
  grpc::Slice bytes(input.data(), input.size());
  return service::Decode({&bytes, 1}, request).ok();
}

template <typename Request>
Request RequestOf(const v1::Transfer& transfer) {
  Request request;
  *request.mutable_transfer() = transfer;
  return request;
}

// The first byte picks the depot and the addresses. If the layout is accepted, a valid store and a
// valid load must succeed.
bool RunAttach(std::string_view input) {
  const uint8_t first = TakeByte(input);
  v1::AttachRequest request;
  if (!Decodes(input, request)) return false;
  CheckedWorker worker(request, first % 2 != 0);
  if (!worker.CanTransfer()) return false;
  for (const std::string& keys : {std::string(kSeedKeys), std::string(kSeedKeys, sizeof(Key))}) {
    const std::optional<v1::Transfer> from = worker.ValidTransfer(keys, first);
    if (!from) continue;
    KVD_REQUIRE(worker.Store(RequestOf<v1::StoreRequest>(*from)));
    KVD_REQUIRE(worker.Load(RequestOf<v1::LoadRequest>(*worker.ValidTransfer(keys, first + 1))));
    return true;
  }
  return false;
}

std::vector<std::string> AttachSeeds() {
  std::vector<std::string> seeds;
  for (const v1::AttachRequest& request : SeedLayouts()) {
    for (const char first : {'0', '1'}) seeds.push_back(first + request.SerializeAsString());
  }
  return seeds;
}

// The first byte of a transfer input has these two bits, and picks the layout with the others.
constexpr uint8_t kIsLoad = 1;
constexpr uint8_t kIsStaged = 2;

CheckedWorker WorkerFor(uint8_t first) {
  return {SeedLayouts()[first / 4 % SeedLayouts().size()], (first & kIsStaged) != 0};
}

// A valid store comes before the input's load, and a valid load after the input's store.
bool RunTransfer(std::string_view input) {
  const uint8_t first = TakeByte(input);
  v1::LoadRequest load;
  v1::StoreRequest store;
  if ((first & kIsLoad) != 0) {
    if (!Decodes(input, load)) return false;
    CheckedWorker worker = WorkerFor(first);
    KVD_REQUIRE(worker.Store(RequestOf<v1::StoreRequest>(*worker.ValidTransfer(kSeedKeys, first))));
    return worker.Load(load);
  }
  if (!Decodes(input, store)) return false;
  CheckedWorker worker = WorkerFor(first);
  const bool stored = worker.Store(store);
  const std::optional<v1::Transfer> to = worker.ValidTransfer(store.transfer().keys(), first);
  return to && worker.Load(RequestOf<v1::LoadRequest>(*to)) && stored;
}

std::vector<std::string> TransferSeeds() {
  std::vector<std::string> seeds;
  for (size_t first = 0; first < 4 * SeedLayouts().size(); ++first) {
    v1::Transfer transfer = *WorkerFor(first).ValidTransfer(kSeedKeys, seeds.size());
    transfer.set_attachment(std::string(sizeof(Key), 'a'));
    transfer.mutable_control()->set_serial(CheckedWorker::kSerial);
    for (const bool from_buffer : {false, true}) {
      if (from_buffer) {  // From slot 5 on, which cuts blocks.
        v1::Addresses::Buffer& buffer = *transfer.mutable_addresses(0)->mutable_slot_buffer();
        buffer.set_region(1);
        buffer.set_offset(5 * sizeof(int64_t));
      }
      auto load = RequestOf<v1::LoadRequest>(transfer);
      load.set_lease(1);
      load.set_by_layer(from_buffer);
      seeds.push_back(static_cast<char>(first) +
                      ((first & kIsLoad) != 0
                           ? load.SerializeAsString()
                           : RequestOf<v1::StoreRequest>(transfer).SerializeAsString()));
    }
  }
  return seeds;
}

}  // namespace

Target AttachTarget() {
  return {"attach", RunAttach, AttachSeeds, [](uint8_t) -> const google::protobuf::Message& {
            return v1::AttachRequest::default_instance();
          }};
}

Target TransferTarget() {
  return {"transfer", RunTransfer, TransferSeeds,
          [](uint8_t first) -> const google::protobuf::Message& {
            if ((first & kIsLoad) != 0) return v1::LoadRequest::default_instance();
            return v1::StoreRequest::default_instance();
          }};
}

}  // namespace kvdepot::fuzz
