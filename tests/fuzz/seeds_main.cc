// kvdepot-fuzz-seeds: runs every target on its seeds, or writes them under the folder it is given.

#include <spdlog/spdlog.h>

#include <filesystem>
#include <fstream>

#include "tests/fuzz/target.h"

int main(int argc, char** argv) try {
  spdlog::set_level(spdlog::level::off);
  for (const kvdepot::fuzz::Target& target : kvdepot::fuzz::AllTargets()) {
    const std::vector<std::string> seeds = target.seeds();
    for (size_t i = 0; i < seeds.size(); ++i) {
      if (argc > 1) {
        const auto folder = std::filesystem::path(argv[1]) / target.name;
        create_directories(folder);
        KVD_REQUIRE(!(std::ofstream(folder / std::to_string(i)) << seeds[i] << std::flush).fail());
      } else {
        std::cout << target.name << ' ' << i << '\n' << std::flush;
        KVD_REQUIRE(target.run(seeds[i]));
      }
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
