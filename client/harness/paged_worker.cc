#include "client/harness/paged_worker.h"

#include <algorithm>
#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "client/harness/noise.h"
#include "common/status.h"

namespace kvdepot::harness {
namespace {

void NarrowExponents(std::span<std::byte> bfloat16) {
  for (size_t at = 1; at < bfloat16.size(); at += 2) {
    bfloat16[at] = (bfloat16[at] & std::byte{0x83}) | std::byte{0x3C};
  }
}

}  // namespace

std::vector<int64_t> Shuffled(size_t count, size_t length, uint64_t seed) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), std::mt19937_64(seed));
  numbers.resize(length);
  return numbers;
}

absl::StatusOr<std::unique_ptr<PagedWorker>> PagedWorker::Create(Backend backend,
                                                                 const ModelShape& shape,
                                                                 size_t blocks) {
  std::unique_ptr<PagedWorker> worker(new PagedWorker(shape, blocks));
  KVD_ASSIGN_OR_RETURN(worker->memory_,
                       WorkerMemory::Create(backend, blocks * shape.block_bytes()));
  KVD_ASSIGN_OR_RETURN(
      worker->slot_memory_,
      WorkerMemory::Create(backend, blocks * shape.block_tokens * sizeof(int64_t)));
  return worker;
}

ClientOptions PagedWorker::Options() const {
  Layout layout;
  for (size_t layer = 0; layer < shape_.layers; ++layer) {
    Tensor tensor{
        .data = memory_->bytes().data() + shape_.planes_per_layer() * layer * plane_bytes(),
        .axes = {{AxisRole::kKeyValue, 2, plane_bytes()},
                 {AxisRole::kPage, blocks_, shape_.page_bytes()},
                 {AxisRole::kSlot, shape_.block_tokens, shape_.row_bytes()},
                 {AxisRole::kHead, shape_.heads, shape_.row_bytes() / shape_.heads},
                 {AxisRole::kChannel, shape_.head_size, 2}}};
    if (shape_.latent) tensor.axes.erase(tensor.axes.begin());
    layout.layers.push_back(
        {.name = fmt::format("layers.{}", layer), .dtype = {"bfloat16", 2}, .tensors = {tensor}});
    if (shape_.by_head) layout.layers.back().heads = Heads{0, shape_.heads};
    if (shape_.window_tokens == 0) continue;
    if (shape_.HasWindow(layer)) layout.layers.back().window_tokens = shape_.window_tokens;
    layout.engine_groups.resize(2, {.tokens_per_block = shape_.block_tokens});
    layout.engine_groups[layer % 2].layers.push_back(layer);
  }
  ClientOptions options{.name_space = {.model = "pretend", .revision = "1"},
                        .layout = std::move(layout),
                        .slot_buffers = {slot_buffer()}};
  memory_->AddTo(options);
  slot_memory_->AddTo(options);
  return options;
}

std::vector<int64_t> PagedWorker::SlotsOf(std::span<const int64_t> blocks) const {
  std::vector<int64_t> slots;
  for (const int64_t block : blocks) {
    for (uint32_t i = 0; i < shape_.block_tokens; ++i) {
      slots.push_back(block < 0 ? -1 : block * shape_.block_tokens + i);
    }
  }
  return slots;
}

absl::Status PagedWorker::UseSample(std::vector<std::byte> sample) {
  if (sample.empty() || sample.size() % shape_.block_bytes() != 0) {
    return InvalidArgument(
        "it has {} bytes, which is not whole blocks of {}; give its model's shape", sample.size(),
        shape_.block_bytes());
  }
  sample_ = std::move(sample);
  return absl::OkStatus();
}

void PagedWorker::Compose(size_t plane, std::span<const Key> keys, std::span<const int64_t> slots,
                          std::span<std::byte> image) const {
  std::memset(image.data(), kPoison, image.size());
  for (size_t token = 0; token < slots.size(); ++token) {
    if (slots[token] < 0) continue;
    uint64_t seed = 0;
    std::memcpy(&seed, keys[token * keys.size() / slots.size()].data(), sizeof seed);
    const size_t place = token % (slots.size() / keys.size());
    const auto row = image.subspan(slots[token] * shape_.row_bytes(), shape_.row_bytes());
    if (sample_.empty()) {
      FillWithNoise(row, Mix(seed + plane) + place);
      if (shape_.compressible && seed % 4 != 0) NarrowExponents(row);
    } else {
      const size_t tokens = sample_.size() / planes() / row.size();
      const size_t source = (seed % tokens * shape_.block_tokens + place) % tokens;
      std::memcpy(row.data(), &sample_[(plane * tokens + source) * row.size()], row.size());
    }
  }
}

absl::Status PagedWorker::ForEachPlane(const PlaneVisitor& visit) const {
  constexpr size_t kLargePlane = 1 << 20;
  const size_t threads =
      plane_bytes() < kLargePlane ? 1 : std::clamp(std::thread::hardware_concurrency(), 1U, 16U);
  std::vector<std::future<absl::Status>> results;
  results.reserve(threads);
  for (size_t first = 0; first < threads; ++first) {
    results.push_back(
        std::async(first == 0 ? std::launch::deferred : std::launch::async, [&, first] {
          std::vector<std::byte> image(plane_bytes());
          absl::Status status;
          for (size_t plane = first; plane < planes(); plane += threads)
            status.Update(visit(plane, image));
          return status;
        }));
  }
  absl::Status status;
  for (std::future<absl::Status>& result : results) status.Update(result.get());
  return status;
}

absl::Status PagedWorker::Fill(std::span<const Key> keys, std::span<const int64_t> slots,
                               std::span<const int64_t> window_slots) {
  return ForEachPlane([&](size_t plane, std::span<std::byte> image) {
    Compose(plane, keys, shape_.HasWindow(LayerOf(plane)) ? window_slots : slots, image);
    return memory_->Write(plane * plane_bytes(), image);
  });
}

absl::Status PagedWorker::Verify(std::span<const Key> keys, std::span<const int64_t> slots,
                                 std::span<const int64_t> window_slots) const {
  return ForEachPlane([&](size_t plane, std::span<std::byte> expected) -> absl::Status {
    Compose(plane, keys, shape_.HasWindow(LayerOf(plane)) ? window_slots : slots, expected);
    std::vector<std::byte> actual(std::min<size_t>(expected.size(), 4 << 20));
    for (size_t start = 0; start < expected.size(); start += actual.size()) {
      actual.resize(std::min(actual.size(), expected.size() - start));
      KVD_RETURN_IF_ERROR(memory_->Read(plane * plane_bytes() + start, actual));
      if (std::memcmp(&expected[start], actual.data(), actual.size()) == 0) continue;
      const size_t at =
          std::ranges::mismatch(expected.subspan(start), actual).in1 - expected.begin();
      return absl::DataLossError(
          fmt::format("wrong byte {} of block {} in the {} of layer {}", at % shape_.page_bytes(),
                      at / shape_.page_bytes(),
                      plane % shape_.planes_per_layer() == 0 ? "keys" : "values", LayerOf(plane)));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<SlotBuffer> PagedWorker::Upload(std::span<const int64_t> slots) {
  KVD_RETURN_IF_ERROR(slot_memory_->Write(0, std::as_bytes(slots)));
  return SlotBuffer{slot_buffer().data()};
}

std::span<const int64_t> PagedWorker::slot_buffer() const {
  return {reinterpret_cast<const int64_t*>(slot_memory_->bytes().data()),
          blocks_ * shape_.block_tokens};
}

}  // namespace kvdepot::harness
