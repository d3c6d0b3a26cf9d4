// What the tests of the kernel library share: memory on either back end, and number formats worked
// out from their definitions, without the library's code.

#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "kvdepot/kernels.h"
#include "tests/support/daemon_test.h"

namespace kvdepot::test {

using kernels::Element;
using kernels::View;
using Bytes = std::vector<std::byte>;

inline constexpr std::array kWideElements = {Element::kFloat32, Element::kFloat16,
                                             Element::kBFloat16};
inline constexpr std::array kFloat8Elements = {Element::kFloat8E4M3, Element::kFloat8E5M2};

// The value of an element's bits.
double Decode(Element element, const std::byte* from);
// The nearest element, by a search among all of them. FP8 saturates.
void Encode(Element element, float value, std::byte* to);

// One buffer for all of a test's tensors, with an image of it on the host.
class Arena {
 public:
  Arena(Backend backend, size_t bytes, uint64_t seed);

  // A tensor with its axes in memory in the given order, outermost first. If `ragged`, it is padded
  // at random, and starts at any multiple of its element.
  template <size_t kRank>
  View<kRank> Add(Element element, std::array<int64_t, kRank> sizes,
                  std::array<size_t, kRank> order, bool ragged) {
    View<kRank> view{.element = element, .sizes = sizes};
    int64_t extent = ragged && Below(8) == 0 ? 2 : 1;
    for (size_t i = kRank; i-- > 0;) {
      view.strides[order[i]] = extent;
      extent = extent * sizes[order[i]] + (ragged ? Below(3) * Below(9) : 0);
    }
    view.data = Take((extent + 8) * BytesOf(element)) + (ragged ? Below(8) * BytesOf(element) : 0);
    return view;
  }

  template <typename T>
  std::span<const T> Add(const std::vector<T>& values) {
    std::byte* const data = Take(values.size() * sizeof(T));
    std::ranges::copy(std::as_bytes(std::span(values)), ImageOf(data));
    return {reinterpret_cast<const T*>(data), values.size()};
  }

  // An element's place in the image.
  template <size_t kRank>
  std::byte* At(const View<kRank>& view, const std::array<int64_t, kRank>& index) {
    std::byte* at = ImageOf(view.data);
    for (size_t axis = 0; axis < kRank; ++axis)
      at += index[axis] * view.strides[axis] * BytesOf(view.element);
    return at;
  }

  // Both cover what has been handed out, and a margin.
  void Upload() { Must(memory_->Write(0, image_)); }
  Bytes Download() const;
  Bytes& image() { return image_; }

  int64_t Below(int64_t end) { return static_cast<int64_t>(random_() % end); }
  std::mt19937_64& random() { return random_; }

  void Reset(uint64_t seed);

 private:
  std::byte* Take(size_t bytes);
  std::byte* ImageOf(void* data) {
    return image_.data() + (static_cast<std::byte*>(data) - memory_->bytes().data());
  }

  std::unique_ptr<harness::WorkerMemory> memory_;
  Bytes image_;
  std::mt19937_64 random_;
};

class KernelTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    if (backend() == Backend::kCuda) {
      SKIP_WITHOUT_GPU();
    }
  }

  static Backend backend() { return GetParam().backend; }
  // The default stream, which the arena's copies follow.
  static kernels::Executor executor() {
    return backend() == Backend::kCuda ? kernels::Executor::Stream(nullptr)
                                       : kernels::Executor::Cpu();
  }
};

}  // namespace kvdepot::test
