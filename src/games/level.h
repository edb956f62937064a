#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace nybble::platformer {

/// A tile's place. Heights count up from the bottom row, which is 0.
struct Cell {
  int column = 0;
  int height = 0;

  bool operator==(const Cell&) const = default;
};

/// A grid of tiles with a start and a flag, in the text format of the Video Game Level Corpus:
/// one character a tile, top row first.
///
///   - o            air (coins count for nothing)     E   an enemy
///   X S ? Q B b    solid                             P   the start (our addition)
///   < > [ ]        a pipe, also solid                F   the flag (our addition)
///
/// Without a P, the start is the lowest floor near the left end. Without an F, the flag stands on
/// a lone block near the right end, or else on the lowest floor there.
class Level {
 public:
  /// `name` stands for the text in messages.
  static Level parse(std::string_view text, std::string_view name = "level");
  static Level read(const std::filesystem::path& file);

  int columns() const { return static_cast<int>(rows_.front().size()); }
  int rows() const { return static_cast<int>(rows_.size()); }
  Cell start() const { return start_; }
  Cell flag() const { return flag_; }

  /// From left to right.
  const std::vector<Cell>& enemies() const { return enemies_; }

  /// There are walls to the left and right of the grid, and air above and below it.
  bool solid(int column, int height) const {
    if (column < 0 || column >= columns()) {
      return true;
    }
    return height >= 0 && height < rows() && ((solid_[column] >> height) & 1U) != 0;
  }

  bool pipe(int column, int height) const;

  /// The grid with its start and flag marked; parsing it gives this level again.
  std::string text() const;

 private:
  Level() = default;

  char tile(int column, int height) const;

  std::vector<std::string> rows_;  ///< by height; terrain and enemies only
  std::vector<uint64_t> solid_;    ///< by column, one bit a height
  std::vector<Cell> enemies_;
  Cell start_;
  Cell flag_;
};

}  // namespace nybble::platformer
