#include "games/course.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "core/random.h"

namespace nybble::platformer {
namespace {

constexpr int kRows = 14;
constexpr int kRunUp = 6;
constexpr int kFinaleColumns = 16;  // the most that the last staircase and the flag take
constexpr int kLowBlocks = 4;       // heights of the rows of blocks
constexpr int kHighBlocks = 8;
constexpr int kRoof = 11;
constexpr int kHighestTree = 9;

/// Appends pieces from left to right. A column is a string of tiles, bottom first.
class Course {
 public:
  explicit Course(uint64_t seed) : random_(seed) {}

  std::string lay_out(int length) {
    using Piece = void (Course::*)();
    static constexpr std::array<Piece, 10> kCountry = {
        &Course::pit,     &Course::pit,    &Course::pipes,  &Course::pipes,  &Course::enemies,
        &Course::enemies, &Course::blocks, &Course::blocks, &Course::stairs, &Course::pillars};
    static constexpr std::array<Piece, 9> kCave = {
        &Course::pit,      &Course::pipes,    &Course::enemies, &Course::blocks, &Course::overhang,
        &Course::overhang, &Course::terraces, &Course::pillars, &Course::lifts};
    static constexpr std::array<Piece, 5> kTreetops = {
        &Course::trees, &Course::trees, &Course::trees, &Course::lifts, &Course::enemies};
    const std::array<std::span<const Piece>, 3> themes = {kCountry, kCave, kTreetops};
    const std::span<const Piece> pieces = themes.at(draw(0, 2));

    ground(kRunUp);
    put(1, 1, 'P');
    for (int misfits = 0; misfits < 4;) {
      const std::vector<std::string> before = columns_;
      (this->*pieces[draw(0, static_cast<int>(pieces.size()) - 1)])();
      ground(one_in(4) ? draw(1, 2) : draw(3, 8));
      if (end() > length - kFinaleColumns) {
        columns_ = before;
        ++misfits;
      }
    }
    if (pieces.data() == kCave.data()) {
      fill(kRunUp, end(), kRoof, 'S');
    }
    finale(length);
    return text();
  }

 private:
  int draw(int low, int high) { return random_.between(low, high); }
  bool one_in(int chances) { return draw(1, chances) == 1; }
  int end() const { return static_cast<int>(columns_.size()); }

  void put(int column, int height, char tile) { columns_.at(column).at(height) = tile; }

  void fill(int from, int to, int height, char tile) {
    for (int column = from; column < to; ++column) {
      put(column, height, tile);
    }
  }

  /// Columns whose lowest `tiles` are solid.
  void stack(int width, int tiles) {
    columns_.insert(columns_.end(), width,
                    std::string(tiles, 'X') + std::string(kRows - tiles, '-'));
  }
  void air(int width) { stack(width, 0); }
  void ground(int width, int rise = 0) { stack(width, 1 + rise); }

  /// Up to `count` enemies, side by side or a tile apart, that end at the last column.
  void crowd(int count, int width, int height) {
    for (int column = end() - 1; count > 0 && column >= end() - width; --count) {
      put(column, height, 'E');
      column -= draw(1, 2);
    }
  }

  void pit() {
    air(one_in(5) ? draw(4, 6) : draw(1, 3));
    if (one_in(5)) {
      fill(end() - 1, end(), kHighBlocks, 'S');
    }
  }

  void enemies() {
    const int width = draw(5, 9);
    ground(width);
    crowd(one_in(2) ? 2 : draw(1, 4), width - 2, 1);
  }

  /// One to three, with enemies pacing between them or standing on top.
  void pipes() {
    for (int left = draw(1, 3); left > 0; --left) {
      const int height = draw(2, 4);
      ground(2);
      for (int row = 1; row <= height; ++row) {
        put(end() - 2, row, row == height ? '<' : '[');
        put(end() - 1, row, row == height ? '>' : ']');
      }
      crowd(one_in(3) ? 1 : 0, 1, height + 1);
      if (left > 1) {
        const int width = draw(3, 9);
        ground(width);
        crowd(draw(0, 2), width, 1);
      }
    }
  }

  /// A row overhead or a few single blocks, perhaps with a second storey, and enemies below.
  void blocks() {
    const int width = draw(1, 8);
    const int stride = one_in(4) ? 3 : 1;
    ground(width);
    for (int column = end() - width; column < end(); column += stride) {
      put(column, kLowBlocks, one_in(3) ? '?' : 'S');
    }
    if (one_in(3)) {
      fill(end() - draw(1, width), end(), kHighBlocks, 'S');
      crowd(draw(0, 2), width, kHighBlocks + 1);
    }
    const int beyond = draw(0, 4);
    ground(beyond);
    crowd(draw(0, 2), width + beyond, 1);
  }

  /// Up, then a sheer drop, or a slot or a pit and down again.
  void stairs() {
    const int height = draw(3, 5);
    climb(height);
    ground(draw(0, 1), height);
    if (one_in(4)) {
      return;
    }
    const int floor = draw(0, 1);
    stack(draw(2, 3), floor);
    for (int rise = height; rise > 0; --rise) {
      ground(1, rise);
    }
  }

  void climb(int height) {
    for (int rise = 1; rise <= height; ++rise) {
      ground(1, rise);
    }
  }

  /// Narrow walls, between pits or slots.
  void pillars() {
    for (int left = draw(1, 3); left > 0; --left) {
      const int floor = draw(0, 1);
      stack(draw(1, 3), floor);
      const int rise = draw(1, 4);
      ground(draw(1, 3), rise);
    }
    air(draw(0, 3));
  }

  /// Wide steps, some with an enemy on them or in a notch after them.
  void terraces() {
    const int height = draw(2, 4);
    for (int rise = 1; rise <= height; ++rise) {
      ground(rise == height ? draw(2, 4) : 2, rise);
      crowd(one_in(4) ? 1 : 0, 1, rise + 1);
    }
    if (one_in(2)) {
      ground(2);
      crowd(1, 2, 1);
      const int rise = draw(2, 3);
      ground(draw(2, 4), rise);
    }
  }

  /// Rock that hangs low enough to spoil a jump.
  void overhang() {
    for (int left = draw(1, 2); left > 0; --left) {
      const int width = draw(2, 6);
      const int bottom = draw(2, 5);
      const int top = one_in(2) ? kRoof : bottom + draw(1, 3);
      ground(width);
      for (int height = bottom; height < top; ++height) {
        fill(end() - width, end(), height, 'S');
      }
      const int beyond = draw(0, 5);
      ground(beyond);
      crowd(draw(0, 2), beyond, 1);
    }
  }

  void platform(int width, int height) {
    air(width);
    fill(end() - width, end(), height, 'X');
  }

  /// A wide pit with platforms where lifts would be; ours do not move.
  void lifts() {
    const int first = draw(0, 4);
    climb(first);
    ground(2, first);
    for (int left = draw(1, 2), height = first; left > 0; --left) {
      air(draw(1, 4));
      height = std::clamp(height + draw(-3, 2), 0, kHighestTree);
      platform(3, height);
    }
    air(draw(1, 4));
  }

  /// Platforms over nothing, some with a second one above or below.
  void trees() {
    int height = 0;
    for (int left = draw(3, 7); left > 0; --left) {
      const int rise =
          std::clamp(height + draw(-6, 5), 0, std::min(height + 4, kHighestTree)) - height;
      air(draw(rise == 0 ? 1 : 0, rise > 2 ? 3 : (rise < 0 ? 6 : 5)));
      height += rise;
      const int width = one_in(2) ? draw(3, 4) : draw(4, 8);
      platform(width, height);
      crowd(width > 4 ? draw(0, 2) : 0, width, height + 1);
      const int other = height + (one_in(2) ? 4 : -draw(3, 6));
      if (one_in(3) && other >= 0 && other <= kHighestTree) {
        const int from = end() - width + draw(0, 2);
        fill(from, std::min(from + draw(3, 5), end()), other, 'X');
        crowd(other > height && from + 3 >= end() ? draw(0, 1) : 0, 1, other + 1);
      }
    }
    air(draw(1, 5));
  }

  /// A staircase of single or double steps, and the flag on a plinth.
  void finale(int length) {
    const int slack = length - kFinaleColumns - end();
    ground(slack / 2);
    if (one_in(3)) {
      for (const int rise : {4, 6, 8}) {
        ground(2, rise);
      }
    } else {
      const int height = draw(5, 8);
      climb(height);
      ground(1, height);
    }
    ground(length - end());
    put(length - 3, 1, 'X');
    put(length - 3, 2, 'F');
  }

  std::string text() const {
    std::string text;
    for (int height = kRows - 1; height >= 0; --height) {
      for (const std::string& column : columns_) {
        text += column[height];
      }
      text += '\n';
    }
    return text;
  }

  Random random_;
  std::vector<std::string> columns_;
};

}  // namespace

std::string lay_out_course(uint64_t seed, int length) {
  return Course(seed).lay_out(length);
}

}  // namespace nybble::platformer
