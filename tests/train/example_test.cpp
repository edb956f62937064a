#include <cstdlib>
#include <fstream>
#include <string>

#include "tiny_model.h"

namespace nybble {
namespace {

TEST(Example, TheProgramMemorizesItsTokens) {
  const tiny::Folder folder;
  tiny::write_model(folder / "model", tiny::kGlm);
  const std::string command = str(std::filesystem::path(MEMORIZE), " ", folder / "model", " ",
                                  folder / "adapter", " 3 14 15 92 > ", folder / "output");
  ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
  std::string output;
  std::getline(std::ifstream(folder / "output"), output);
  EXPECT_EQ(output, "Continued with 14 15 92");
  EXPECT_TRUE(exists(folder / "adapter" / "adapter_config.json"));
}

}  // namespace
}  // namespace nybble
