#include "kvdepot/kernels.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "client/python/native/module.h"
#include "common/status.h"

namespace kvdepot::python {
namespace {

using kernels::Element;
using Stream = std::optional<uintptr_t>;
using Array = std::pair<uintptr_t, size_t>;  // An address, and a number of elements.

// A tensor of any rank.
struct Strided {
  uintptr_t address;
  Element element;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

template <size_t kRank>
kernels::View<kRank> ViewOf(const char* name, const Strided& tensor) {
  if (tensor.sizes.size() != kRank || tensor.strides.size() != kRank) {
    RaiseIfError(InvalidArgument("{} has {} axes, but needs {}", name, tensor.sizes.size(), kRank));
  }
  kernels::View<kRank> view{.data = PointerTo<void>(tensor.address), .element = tensor.element};
  std::ranges::copy(tensor.sizes, view.sizes.begin());
  std::ranges::copy(tensor.strides, view.strides.begin());
  return view;
}

template <typename T>
std::span<const T> SpanOf(const Array& array) {
  return {PointerTo<const T>(array.first), array.second};
}

template <typename Arguments>
void Run(absl::Status (*kernel)(const Arguments&, kernels::Executor), const Arguments& arguments,
         Stream stream) {
  const auto executor =
      stream ? kernels::Executor::Stream(*StreamOf(stream)) : kernels::Executor::Cpu();
  RaiseIfError(WithoutGil([&] { return kernel(arguments, executor); }));
}

template <auto kKernel>
void CopyKv(const Strided& keys, const Strided& values, const Strided& key_cache,
            const Strided& value_cache, Array slots, Array key_scales, Array value_scales,
            Stream stream) {
  Run(kKernel,
      {.keys = ViewOf<3>("keys", keys),
       .values = ViewOf<3>("values", values),
       .key_cache = ViewOf<4>("key_cache", key_cache),
       .value_cache = ViewOf<4>("value_cache", value_cache),
       .slots = SpanOf<int64_t>(slots),
       .key_scales = SpanOf<float>(key_scales),
       .value_scales = SpanOf<float>(value_scales)},
      stream);
}

template <auto kKernel>
void CopyMla(const Strided& latent, const Strided& rotary, const Strided& cache, Array slots,
             Array scale, Stream stream) {
  Run(kKernel,
      {.latent = ViewOf<2>("latent", latent),
       .rotary = ViewOf<2>("rotary", rotary),
       .cache = ViewOf<3>("cache", cache),
       .slots = SpanOf<int64_t>(slots),
       .scale = SpanOf<float>(scale)},
      stream);
}

using State = std::pair<Strided, Strided>;

void Merge(const State& first, const State& second, const State& out, Stream stream) {
  Run(kernels::MergeAttentionStates,
      {.first = {ViewOf<3>("first.values", first.first),
                 ViewOf<2>("first.log_sum_exp", first.second)},
       .second = {ViewOf<3>("second.values", second.first),
                  ViewOf<2>("second.log_sum_exp", second.second)},
       .values = ViewOf<3>("out.values", out.first),
       .log_sum_exp = ViewOf<2>("out.log_sum_exp", out.second)},
      stream);
}

}  // namespace

void BindKernels(nb::module_& module) {
  // The names are torch's.
  nb::enum_<Element>(module, "Element")
      .value("float32", Element::kFloat32)
      .value("float16", Element::kFloat16)
      .value("bfloat16", Element::kBFloat16)
      .value("float8_e4m3fn", Element::kFloat8E4M3)
      .value("float8_e5m2", Element::kFloat8E5M2);
  nb::class_<Strided>(module, "Strided")
      .def(nb::init<uintptr_t, Element, std::vector<int64_t>, std::vector<int64_t>>());

  module.def("scatter_kv", CopyKv<kernels::ScatterKv>);
  module.def("gather_kv", CopyKv<kernels::GatherKv>);
  module.def("scatter_mla", CopyMla<kernels::ScatterMla>);
  module.def("gather_mla", CopyMla<kernels::GatherMla>);
  module.def("merge_attn_states", Merge);
}

}  // namespace kvdepot::python
