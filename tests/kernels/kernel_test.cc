#include "tests/kernels/kernel_test.h"

#include <map>

namespace kvdepot::test {
namespace {

constexpr size_t kMargin = 256;

// The value of each code without its sign, in ascending order, up to the largest finite one.
std::vector<double> Magnitudes(int fraction_bits, int bias, double largest) {
  std::vector<double> values = {0};
  for (int code = 1; values.back() < largest; ++code) {
    const int exponent = code >> fraction_bits;
    const double fraction = std::ldexp(code % (1 << fraction_bits), -fraction_bits);
    values.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                   : std::ldexp(1 + fraction, exponent - bias));
  }
  return values;
}

const std::vector<double>& MagnitudesOf(Element element) {
  static const std::map<Element, std::vector<double>> kTables = {
      {Element::kFloat16, Magnitudes(10, 15, 65504)},
      {Element::kBFloat16, Magnitudes(7, 127, 0x1.FEp127)},
      {Element::kFloat8E4M3, Magnitudes(3, 7, 448)},
      {Element::kFloat8E5M2, Magnitudes(2, 15, 57344)}};
  return kTables.at(element);
}

uint32_t SignOf(Element element) { return 1U << (8 * BytesOf(element) - 1); }

uint32_t NearestCode(Element element, double magnitude) {
  const std::vector<double>& table = MagnitudesOf(element);
  const auto above =
      static_cast<uint32_t>(std::ranges::lower_bound(table, magnitude) - table.begin());
  if (above == 0) return 0;
  if (above == table.size() && IsFloat8(element)) return above - 1;
  // Past the table comes infinity, which rounds as if it were the next step.
  const double upper =
      above < table.size() ? table[above] : 2 * table[above - 1] - table[above - 2];
  const double middle = (table[above - 1] + upper) / 2;
  return magnitude > middle || (magnitude == middle && above % 2 == 0) ? above : above - 1;
}

}  // namespace

double Decode(Element element, const std::byte* from) {
  uint32_t code = 0;
  std::memcpy(&code, from, BytesOf(element));
  if (element == Element::kFloat32) return std::bit_cast<float>(code);
  const std::vector<double>& table = MagnitudesOf(element);
  const uint32_t index = code % SignOf(element);
  double magnitude = index == table.size() && element != Element::kFloat8E4M3 ? INFINITY : NAN;
  if (index < table.size()) magnitude = table[index];
  return code == index ? magnitude : -magnitude;
}

void Encode(Element element, float value, std::byte* to) {
  auto code = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) {
    code = SignOf(element) - 1;
  } else if (element != Element::kFloat32) {
    code = NearestCode(element, std::fabs(value)) + (std::signbit(value) ? SignOf(element) : 0);
  }
  std::memcpy(to, &code, BytesOf(element));
}

Arena::Arena(Backend backend, size_t bytes, uint64_t seed)
    : memory_(Must(harness::WorkerMemory::Create(backend, bytes))) {
  Reset(seed);
}

void Arena::Reset(uint64_t seed) {
  random_.seed(seed);
  image_.assign(kMargin, std::byte{0xA5});
}

std::byte* Arena::Take(size_t bytes) {
  const size_t start = image_.size();
  image_.resize(start + (bytes / kMargin + 2) * kMargin);
  if (image_.size() > memory_->bytes().size()) throw std::length_error("the arena is too small");
  harness::FillWithNoise(std::span(image_).subspan(start), random_());
  return memory_->bytes().data() + start;
}

Bytes Arena::Download() const {
  Bytes bytes(image_.size());
  Must(memory_->Read(0, bytes));
  return bytes;
}

}  // namespace kvdepot::test
