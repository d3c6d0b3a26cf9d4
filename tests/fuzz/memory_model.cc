#include "tests/fuzz/memory_model.h"

#include <cstring>

#include "kvdepot/key.h"
#include "tests/fuzz/target.h"

namespace kvdepot::fuzz {
namespace {

int64_t PlaceOf(const v1::AttachRequest& request, uint32_t region, uint64_t offset) {
  KVD_REQUIRE(offset < kRegionBytes);
  return static_cast<int64_t>(
      request.regions(static_cast<int>(region)).memfd().descriptor_index() * kRegionBytes + offset);
}

// Negative for none.
int64_t SlotOf(const v1::AttachRequest& request, const v1::Addresses& addresses, int token,
               int tokens_per_block, const Image& image) {
  if (addresses.has_slots()) return addresses.slots().values(token);
  if (addresses.has_blocks()) {
    const int64_t block = addresses.blocks().values(token / tokens_per_block);
    return block < 0 ? kNowhere : block * tokens_per_block + token % tokens_per_block;
  }
  const v1::Addresses::Buffer& buffer = addresses.slot_buffer();
  int64_t slot = 0;
  const int64_t last = PlaceOf(request, buffer.region(), buffer.offset() + token * sizeof slot + 7);
  std::memcpy(&slot, &image[last - 7], sizeof slot);
  return slot;
}

// A tensor as rows: one for each slot, or for each page if those are opaque.
class TensorRows {
 public:
  TensorRows(const v1::Layer& layer, const v1::Tensor& tensor) : start_(tensor.offset()) {
    for (uint32_t byte = 0; byte < layer.dtype().bytes(); ++byte) bytes_.push_back(byte);
    for (const v1::Axis& axis : tensor.axes()) {
      if (axis.role() == v1::Axis::ROLE_PAGE) {
        page_ = &axis;
      } else if (axis.role() == v1::Axis::ROLE_SLOT) {
        slot_ = &axis;
      } else {
        const size_t inner = bytes_.size();
        KVD_REQUIRE(axis.size() <= kRegionBytes / inner);
        for (size_t i = inner; i < inner * axis.size(); ++i) {
          bytes_.push_back(bytes_[i - inner] + axis.stride());
        }
      }
    }
  }

  bool opaque() const { return slot_ == nullptr; }
  const std::vector<uint64_t>& bytes() const { return bytes_; }

  uint64_t StartOf(uint64_t row) const {
    const uint64_t slots = opaque() ? 1 : slot_->size();
    KVD_REQUIRE(row / slots < (page_ == nullptr ? 1 : page_->size()));
    return start_ + (page_ == nullptr ? 0 : row / slots * page_->stride()) +
           (opaque() ? 0 : row % slots * slot_->stride());
  }

 private:
  const uint64_t start_;
  std::vector<uint64_t> bytes_;
  const v1::Axis* page_ = nullptr;
  const v1::Axis* slot_ = nullptr;
};

// `slots` are those of whole blocks.
std::vector<int64_t> PlacesOfLayer(const v1::AttachRequest& request, const v1::Layer& layer,
                                   const std::vector<int64_t>& slots, size_t tokens_per_block) {
  const size_t tokens_per_row = std::max(layer.tokens_per_slot(), 1U);
  // The keys decide: the values may differ from them by an axis of one slot.
  const size_t rows_per_block = TensorRows(layer, layer.tensors(0)).opaque()
                                    ? std::max(layer.pages_per_block(), 1U)
                                    : tokens_per_block / tokens_per_row;
  std::vector<int64_t> places;
  for (const v1::Tensor& tensor : layer.tensors()) {
    const TensorRows rows(layer, tensor);
    for (size_t i = 0; i < slots.size() / tokens_per_block * rows_per_block; ++i) {
      const int64_t slot =
          slots[i / rows_per_block * tokens_per_block + i % rows_per_block * tokens_per_row];
      if (slot < 0) {
        places.resize(places.size() + rows.bytes().size(), kNowhere);
        continue;
      }
      const uint64_t start = rows.StartOf(slot / tokens_per_block * rows_per_block +
                                          slot % tokens_per_block / tokens_per_row);
      for (const uint64_t byte : rows.bytes()) {
        places.push_back(PlaceOf(request, tensor.region(), start + byte));
      }
    }
  }
  return places;
}

}  // namespace

std::vector<ChunkLayer> PlacesOf(const v1::AttachRequest& request,
                                 const v1::AttachResponse& response, const v1::Transfer& transfer,
                                 const Image& image) {
  const v1::Layout& layout = request.layout();
  const uint32_t chunks = transfer.keys().size() / sizeof(Key);
  const uint32_t chunk_tokens = response.chunk_tokens();
  std::vector<ChunkLayer> all;
  for (const v1::TransferGroup& group : response.transfer_groups()) {
    const int number = static_cast<int>(group.engine_group());
    const v1::EngineGroup& engine_group = layout.engine_groups().empty()
                                              ? v1::EngineGroup::default_instance()
                                              : layout.engine_groups(number);
    const int block = static_cast<int>(group.tokens_per_block());
    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
      const int end = static_cast<int>((chunk + 1) * chunk_tokens);
      std::vector<int64_t> slots;
      for (int token = end - (group.recurrent() ? block : chunk_tokens); token < end; ++token) {
        const int64_t slot = SlotOf(request, transfer.addresses(number), token, block, image);
        const bool null =
            engine_group.has_null_block() && slot / block == engine_group.null_block();
        slots.push_back(null ? kNowhere : slot);
      }
      const uint32_t later_tokens = chunks * chunk_tokens - end;
      for (const uint32_t index : group.layers()) {
        const v1::Layer& layer = layout.layers(static_cast<int>(index));
        const bool needed = layer.has_window_tokens() ? later_tokens < layer.window_tokens()
                                                      : later_tokens == 0 || !layer.recurrent();
        all.push_back({chunk, index, needed, PlacesOfLayer(request, layer, slots, block)});
      }
    }
  }
  return all;
}

}  // namespace kvdepot::fuzz
