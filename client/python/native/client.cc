#include "kvdepot/client.h"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "client/python/native/module.h"

namespace kvdepot::python {
namespace {

using Milliseconds = std::chrono::milliseconds;
using Numbers = std::vector<int64_t>;
using Lookup = std::shared_future<Hit>;

struct SlotList {
  Numbers slots;
};

// Block ids, slots, or the address of a slot buffer.
using Place = std::variant<Numbers, SlotList, uintptr_t>;

std::vector<Addresses> AddressesOf(const std::vector<Place>& places) {
  std::vector<Addresses> addresses;
  for (const Place& place : places) {
    if (const auto* blocks = std::get_if<Numbers>(&place)) {
      addresses.emplace_back(Blocks{*blocks});
    } else if (const auto* list = std::get_if<SlotList>(&place)) {
      addresses.emplace_back(Slots{list->slots});
    } else {
      addresses.emplace_back(SlotBuffer{PointerTo<int64_t>(std::get<uintptr_t>(place))});
    }
  }
  return addresses;
}

std::string TextOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// A client that can be closed while other threads are calling it. Its methods need the GIL.
class ClosableClient {
 public:
  explicit ClosableClient(const ClientOptions& options) {
    auto created = WithoutGil([&] { return Client::Create(options); });
    RaiseIfError(created.status());
    client_ = *std::move(created);
  }

  void Close() {
    std::shared_ptr<Client> last = std::move(client_);
    WithoutGil([&] { last.reset(); });
  }

  // Runs work(client) without the GIL.
  template <typename Work>
  auto Use(Work work) const {
    if (!client_) RaiseIfError(absl::FailedPreconditionError("the client is closed; make another"));
    std::shared_ptr<Client> held = client_;
    return WithoutGil([&] { return work(*std::exchange(held, nullptr)); });
  }

 private:
  std::shared_ptr<Client> client_;
};

Operation Load(const ClosableClient& self, const std::vector<nb::bytes>& key_list,
               const std::vector<Place>& places, uint64_t lease, bool keep_lease, bool by_layer,
               std::optional<uintptr_t> after, Milliseconds timeout) {
  const std::vector<Key> keys = KeysOf(key_list);
  return self.Use([&](Client& client) {
    return client.Load({.keys = keys,
                        .addresses = AddressesOf(places),
                        .lease = lease,
                        .keep_lease = keep_lease,
                        .by_layer = by_layer,
                        .after = StreamOf(after),
                        .timeout = timeout});
  });
}

Operation Store(const ClosableClient& self, const std::vector<nb::bytes>& key_list,
                const std::vector<Place>& places, uint32_t first_chunk, uint32_t keys_from,
                bool ends_request, const std::vector<Operation>& depends_on,
                std::optional<uintptr_t> after, Milliseconds timeout, const nb::bytes& salt_bytes) {
  const std::vector<Key> keys = KeysOf(key_list);
  const std::string salt = TextOf(salt_bytes);
  return self.Use([&](Client& client) {
    return client.Store({.keys = keys,
                         .first_chunk = first_chunk,
                         .addresses = AddressesOf(places),
                         .ends_request = ends_request,
                         .depends_on = depends_on,
                         .after = StreamOf(after),
                         .timeout = timeout,
                         .keys_from = keys_from,
                         .salt = salt});
  });
}

Lookup StartLookup(const ClosableClient& self, const std::vector<nb::bytes>& key_list,
                   bool second_try, double prefill_tokens_per_second, const nb::bytes& session,
                   uint32_t prefills, const nb::bytes& salt, const nb::bytes& request_id,
                   uint32_t first_chunk, const std::vector<nb::bytes>& parent,
                   const nb::bytes& prompt_id, LookupRanks ranks) {
  const std::vector<Key> keys = KeysOf(key_list);
  LookupOptions options{second_try,        prefill_tokens_per_second,
                        TextOf(session),   prefills,
                        TextOf(salt),      TextOf(request_id),
                        first_chunk,       std::nullopt,
                        TextOf(prompt_id), ranks};
  for (const Key& key : KeysOf(parent)) options.parent = key;
  return self.Use([&](Client& client) { return client.Lookup(keys, options).share(); });
}

void BindLayout(nb::module_& module) {
  nb::enum_<AxisRole>(module, "AxisRole")
      .value("kv", AxisRole::kKeyValue)
      .value("page", AxisRole::kPage)
      .value("slot", AxisRole::kSlot)
      .value("head", AxisRole::kHead)
      .value("channel", AxisRole::kChannel);
  nb::class_<Axis>(module, "Axis").def(nb::init<AxisRole, uint64_t, uint64_t>());
  nb::class_<Tensor>(module, "Tensor")
      .def("__init__", [](Tensor* self, uintptr_t address, std::vector<Axis> axes) {
        new (self) Tensor{PointerTo<void>(address), std::move(axes)};
      });
  nb::class_<DataType>(module, "DataType").def(nb::init<std::string, uint32_t>());
  nb::class_<Heads>(module, "Heads").def(nb::init<uint32_t, uint32_t>());
  using Optional = std::optional<uint32_t>;
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<std::string, DataType, std::vector<Tensor>, Optional, bool, uint32_t, uint32_t,
                    Optional, std::optional<Heads>>());
  nb::class_<EngineGroup>(module, "EngineGroup")
      .def(nb::init<std::vector<uint32_t>, uint32_t, Optional>());
  nb::class_<Layout>(module, "Layout")
      .def(nb::init<std::vector<Layer>, std::vector<EngineGroup>>());
}

void BindOptions(nb::module_& module) {
  nb::class_<SharedMemory>(module, "SharedMemory")
      .def("__init__",
           [](SharedMemory* self, size_t bytes) {
             const absl::StatusOr<SharedMemory> memory = SharedMemory::Create(bytes);
             RaiseIfError(memory.status());
             new (self) SharedMemory(*memory);
           })
      .def_prop_ro("address", [](const SharedMemory& self) {
        return reinterpret_cast<uintptr_t>(self.bytes().data());
      });
  nb::class_<Namespace>(module, "Namespace")
      .def(nb::init<std::string, std::string, uint32_t, std::map<std::string, std::string>>());
  nb::class_<ClientOptions>(module, "ClientOptions")
      .def(nb::init<>())
      .def_rw("socket", &ClientOptions::socket)
      .def_rw("namespace", &ClientOptions::name_space)
      .def_rw("tenant", &ClientOptions::tenant)
      .def_rw("token", &ClientOptions::token)
      .def_rw("instance", &ClientOptions::instance)
      .def_rw("rank", &ClientOptions::rank)
      .def_rw("instance_ranks", &ClientOptions::instance_ranks)
      .def_rw("chunk_tokens", &ClientOptions::chunk_tokens)
      .def_rw("layout", &ClientOptions::layout)
      .def_rw("host_memory", &ClientOptions::host_memory)
      .def_rw("lookup_timeout", &ClientOptions::lookup_timeout)
      .def_rw("fetch_timeout", &ClientOptions::fetch_timeout)
      .def_rw("reserve_gpu", &ClientOptions::reserve_gpu)
      .def_rw("display_name", &ClientOptions::display_name)
      .def_rw("key_options", &ClientOptions::key_options)
      .def("add_slot_buffer", [](ClientOptions& self, uintptr_t address, size_t slots) {
        self.slot_buffers.emplace_back(PointerTo<int64_t>(address), slots);
      });
}

void BindResults(nb::module_& module) {
  nb::enum_<LookupRanks>(module, "LookupRanks")
      .value("all", LookupRanks::kAll)
      .value("local", LookupRanks::kLocal)
      .value("own", LookupRanks::kOwn);
  nb::class_<Lookup>(module, "Lookup")
      .def(
          "wait_for",
          [](const Lookup& self, std::chrono::nanoseconds time) {
            return self.wait_for(time) == std::future_status::ready;
          },
          ReleaseGil())
      .def("result", [](const Lookup& self) {
        const Hit hit = WithoutGil([&] { return self.get(); });
        return nb::make_tuple(hit.chunks, hit.lease, ErrorOf(hit.status), hit.shared_chunks,
                              hit.disk_chunks, hit.cluster_chunks, hit.lengths, hit.remote_ranks,
                              nb::bytes(hit.places.data(), hit.places.size()));
      });
  nb::class_<Operation>(module, "Operation")
      .def("wait_for", &Operation::WaitFor, ReleaseGil())
      .def("layer_wait_ends_within", &Operation::LayerWaitEndsWithin, ReleaseGil())
      .def("enqueue_wait_for_layer",
           [](const Operation& self, uint32_t layer, uintptr_t stream) {
             RaiseIfError(WithoutGil(
                 [&] { return self.EnqueueWaitForLayer(layer, PointerTo<CUstream_st>(stream)); }));
           })
      .def("slot_buffers_free", &Operation::slot_buffers_free)
      .def(
          "cancel",
          [](const Operation& self) {
            const ChunkRange in_doubt = self.Cancel();
            return std::pair(in_doubt.first, in_doubt.end);
          },
          ReleaseGil())
      .def("result", [](const Operation& self) {
        const Outcome outcome = WithoutGil([&] { return self.Wait(); });
        return nb::make_tuple(ErrorOf(outcome.status), outcome.bytes, outcome.unfilled_chunks,
                              outcome.stored_objects, outcome.present_objects,
                              outcome.skipped_objects, outcome.shed_objects);
      });
}

}  // namespace

void BindClient(nb::module_& module) {
  BindLayout(module);
  BindOptions(module);
  BindResults(module);
  nb::class_<SlotList>(module, "SlotList").def(nb::init<Numbers>());
  nb::class_<ClosableClient>(module, "Client")
      .def(nb::init<const ClientOptions&>())
      .def("close", &ClosableClient::Close)
      .def("chunk_tokens",
           [](const ClosableClient& self) { return self.Use(std::mem_fn(&Client::chunk_tokens)); })
      .def("wait_until_attached",
           [](const ClosableClient& self, Milliseconds timeout) {
             RaiseIfError(
                 self.Use([&](Client& client) { return client.WaitUntilAttached(timeout); }));
           })
      .def("attach_wait_ends_within",
           [](const ClosableClient& self, Milliseconds time) {
             return self.Use([&](Client& client) { return client.AttachWaitEndsWithin(time); });
           })
      .def("daemon_info",
           [](const ClosableClient& self) -> nb::object {
             const std::optional<DaemonInfo> info = self.Use(std::mem_fn(&Client::daemon_info));
             if (!info) return nb::none();
             return nb::make_tuple(info->host_pool_bytes, info->gpu_bytes, info->codec,
                                   info->has_lower_tiers);
           })
      .def("lookup", StartLookup)
      .def("retain",
           [](const ClosableClient& self, const nb::bytes& name_bytes,
              const std::vector<nb::bytes>& key_list, Milliseconds time) {
             const std::string name = TextOf(name_bytes);
             const std::vector<Key> keys = KeysOf(key_list);
             return self.Use(
                 [&](Client& client) { return client.Retain(name, keys, time).share(); });
           })
      .def("release_retained",
           [](const ClosableClient& self, const nb::bytes& name_bytes) {
             const std::string name = TextOf(name_bytes);
             return self.Use([&](Client& client) { return client.ReleaseRetained(name).share(); });
           })
      .def("prefetch",
           [](const ClosableClient& self, const std::vector<nb::bytes>& key_list,
              const nb::bytes& salt_bytes) {
             const std::string salt = TextOf(salt_bytes);
             const std::vector<Key> keys = KeysOf(key_list);
             return self.Use([&](Client& client) { return client.Prefetch(keys, salt).share(); });
           })
      .def("locate",
           [](const ClosableClient& self, const std::vector<nb::bytes>& key_list,
              const std::vector<nb::bytes>& salt_list) {
             std::vector<std::string> salts(salt_list.size());
             std::ranges::transform(salt_list, salts.begin(), TextOf);
             const std::vector<Key> keys = KeysOf(key_list);
             return self.Use([&](Client& client) { return client.Locate(keys, salts).share(); });
           })
      .def("release",
           [](const ClosableClient& self, uint64_t lease) {
             self.Use([&](Client& client) { client.Release(lease); });
           })
      .def("load", Load)
      .def("store", Store);
}

}  // namespace kvdepot::python
