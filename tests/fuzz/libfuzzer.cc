// kvdepot-fuzz --target=NAME [OPTION...] [FOLDER or FILE...], with libFuzzer's options.

#include <absl/synchronization/mutex.h>
#include <google/protobuf/message.h>
#include <spdlog/spdlog.h>

#include <span>

#include "tests/fuzz/mutator.h"
#include "tests/fuzz/target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

kvdepot::fuzz::Target chosen{};

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (const std::string_view argument : std::span(*argv, *argc)) {
    for (const kvdepot::fuzz::Target& target : kvdepot::fuzz::AllTargets()) {
      if (argument == "--target=" + std::string(target.name)) chosen = target;
    }
  }
  kvdepot::fuzz::Require(chosen.run != nullptr, "--target=NAME names one", __FILE__, __LINE__);
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  google::protobuf::SetLogHandler(nullptr);
  spdlog::set_level(spdlog::level::off);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen.run({reinterpret_cast<const char*>(data), size});
  return 0;
}

// Most changes to a message's bytes only break its framing, so most are made to its fields instead.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  if (chosen.message_type != nullptr && size > 0 && seed % 8 != 0) {
    const std::unique_ptr<google::protobuf::Message> message(chosen.message_type(data[0]).New());
    if (message->ParseFromArray(data + 1, static_cast<int>(size - 1))) {
      kvdepot::fuzz::MutateField(*message, seed, LLVMFuzzerMutate);
      if (message->SerializeToArray(data + 1, static_cast<int>(max_size - 1))) {
        return 1 + message->ByteSizeLong();
      }
    }
  }
  return LLVMFuzzerMutate(data, size, max_size);
}
