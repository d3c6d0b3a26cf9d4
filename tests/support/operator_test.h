#pragma once

#include "client/cpp/admin.h"
#include "common/status.h"
#include "tests/support/daemon_test.h"
#include "tests/support/programs.h"

namespace kvdepot::test {

// A daemon's test that also plays its operator.
class OperatorTest : public DaemonTest {
 protected:
  Result Cli(Arguments arguments) const {
    arguments.insert(arguments.begin(), {"kvdepot", "--socket", socket()});
    return RunProgram(std::move(arguments));
  }
  Json CliJson(Arguments arguments) const {
    arguments.emplace_back("--json");
    return JsonOf(Cli(std::move(arguments)));
  }
  client::Admin Admin() const { return client::Admin({.socket = socket()}); }

  Worker NewWorkerOf(const std::string& tenant, const std::string& model = "pretend",
                     const ModelShape& shape = kSmallModel, size_t blocks = 64) {
    return NewWorker(shape, blocks, [&](ClientOptions& options) {
      options.tenant = tenant;
      options.name_space.model = model;
    });
  }
};

// 256 bytes a block, for tests that need many objects.
inline constexpr ModelShape kTinyModel{.layers = 1, .heads = 1, .head_size = 4};

}  // namespace kvdepot::test
