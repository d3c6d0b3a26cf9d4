#include <spdlog/spdlog.h>

#include "tests/support/child_worker.h"
#include "tests/tiers/child_writer.h"

int main(int argc, char** argv) {
  const std::span arguments(argv, argc);
  if (argc == 5 && std::string_view(arguments[1]) == "--child-worker") {
    return kvdepot::test::RunChildWorker(arguments.subspan(2));
  }
  if (argc == 5 && std::string_view(arguments[1]) == "--child-writer") {
    return kvdepot::test::stores::RunChildWriter(arguments.subspan(2));
  }
  spdlog::default_logger();  // ThreadSanitizer cannot see the guard of its lazy construction.
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
