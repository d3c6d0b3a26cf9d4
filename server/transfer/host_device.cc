#include <atomic>
#include <cstring>

#include "common/thread_pool.h"
#include "kernels/paged_copy_cpu.h"
#include "server/transfer/device.h"

namespace kvdepot::transfer {
namespace {

// Gives each piece to one of its threads.
class HostCopier final : public Copier {
 public:
  HostCopier(Direction direction, size_t threads)
      : direction_(direction), depth_(4 * threads), threads_("host-copy", threads) {}

  size_t depth() const override { return depth_; }
  uint64_t piece_bytes() const override { return 4 * kMiB; }
  bool must_be_polled() const override { return false; }

  void Start(Piece& piece, const Wake& wake) override {
    threads_.Post([this, &piece, &wake, &ended = flights_.emplace_back()] {
      Copy(piece);
      ended = true;
      wake();
    });
  }

  bool OldestHasEnded() override { return flights_.front(); }

  absl::Status FinishOldest() override {
    flights_.pop_front();
    return absl::OkStatus();
  }

 private:
  void Copy(Piece& piece) const {
    for (Part& part : piece.parts) {
      if (part.route == Route::kHostPool && !part.coded) {
        CopyDirectly(part);
        continue;
      }
      for (size_t object = 0; object < part.objects.size(); ++object) CopyWhole(part, object);
    }
  }

  // Copies in this copier's direction.
  void Move(kernels::StreamingWriter& writer, std::byte* near, memory::Extent host) const {
    if (direction_ == Direction::kScatter) {
      writer.Copy(near, host.data(), host.size());
    } else {
      writer.Copy(host.data(), near, host.size());
    }
  }

  void CopyDirectly(const Part& part) const {
    kernels::StreamingWriter writer;
    for (size_t object = 0; object < part.objects.size(); ++object) {
      ForEachSpan(part, object, part.first_layer, part.layers,
                  [&](std::byte* worker, memory::Extent host) { Move(writer, worker, host); });
    }
  }

  // The kernels' twins need an object in one extent: its GPU copy, its own, or one for the purpose.
  void CopyWhole(Part& part, size_t number) const {
    const Part::Object& object = part.objects[number];
    const uint64_t offset = part.first_layer * part.layer_bytes;
    const uint64_t bytes = part.layers * part.layer_bytes;
    const bool in_host_pool = part.route == Route::kHostPool;
    std::byte* whole = in_host_pool ? object.host->contiguous_start() : object.gpu_copy;
    // Whether its bytes must also move between `whole` and the host pool.
    const bool crosses = in_host_pool ? whole == nullptr : part.route != Route::kGpuCache;
    std::vector<std::byte> staging;
    if (whole == nullptr) {
      staging.resize(offset + bytes);
      whole = staging.data();
    }
    const auto cross = [&] {
      if (!crosses) return;
      kernels::StreamingWriter writer;
      std::byte* near = whole + offset;
      object.host->ForEachExtent(offset, bytes, [&](memory::Extent host) {
        Move(writer, std::exchange(near, near + host.size()), host);
      });
    };
    if (direction_ == Direction::kScatter) cross();
    if (part.route != Route::kWriteBack) RunTwin(part, number, whole);
    if (direction_ == Direction::kGather) cross();
  }

  void RunTwin(Part& part, size_t object, std::byte* whole) const {
    const layout::Geometry& geometry = *part.geometry;
    const kernels::PagedCopy copy{
        geometry.StripsOf(part.first_layer, part.layers),
        geometry.RowsOf(&part.slots[object * geometry.rows_per_object], 1, 0), whole};
    if (part.coded) {
      kernels::RunCodedCopy(direction_, geometry.Coded(copy, part.first_layer, part.layers,
                                                       &part.objects[object].overflowed));
    } else {
      kernels::RunPagedCopy(direction_, copy);
    }
  }

  const Direction direction_;
  const size_t depth_;
  std::deque<std::atomic<bool>> flights_;  // Whether each has ended.
  ThreadPool threads_;
};

class HostDevice final : public Device {
 public:
  using Device::Device;

  absl::StatusOr<memory::Region> Import(const memory::Export& exported) override {
    return memory::MapMemfd(std::get<memory::MemfdExport>(exported));
  }

  absl::Status Read(const std::byte* from, std::span<std::byte> to) override {
    std::memcpy(to.data(), from, to.size());
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Device> OpenHost(const Options& options) {
  Device::Parts parts{
      .info = {.name = "host"},
      .thread_name = "executor-host",
      .copiers = {.loads = std::make_unique<HostCopier>(Direction::kScatter, options.cpu_threads),
                  .stores = std::make_unique<HostCopier>(Direction::kGather, options.cpu_threads)}};
  if (options.path == Path::kStaged && options.gpu_cache_bytes > 0) {
    // A GPU's worth would not be in the host's budget.
    const auto cache =
        std::make_shared<std::vector<std::byte>>(std::min(options.gpu_cache_bytes, 256 * kMiB));
    parts.resources = cache;
    parts.cache = *cache;
    parts.copiers.write_backs = std::make_unique<HostCopier>(Direction::kGather, 1);
  }
  return std::make_unique<HostDevice>(std::move(parts));
}

}  // namespace kvdepot::transfer
