#include "games/level.h"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>
#include <system_error>
#include <utility>

#include "core/encoding.h"
#include "core/error.h"

namespace nybble::platformer {
namespace {

constexpr std::string_view kSolidTiles = "XS?QBb<>[]";
constexpr std::string_view kPipeTiles = "<>[]";
constexpr std::string_view kOpenTiles = "-oEPF";
constexpr size_t kMostRows = 64;        // a column's tiles fit one word
constexpr size_t kMostColumns = 10000;  // positions and the clock fit an int with room to spare
constexpr size_t kMostBytes = 4 << 20;  // holds the largest level in any encoding
constexpr int kEndColumns = 8;          // how many floors at each end compete for a marker

bool among(std::string_view tiles, char tile) {
  return tiles.find(tile) != std::string_view::npos;
}

std::string shown(char tile) {
  const auto byte = static_cast<unsigned char>(tile);
  if (std::isprint(byte) != 0) {
    return str('\'', tile, '\'');
  }
  if (tile == '\t') {
    return "a tab";
  }
  return byte < 0x80 ? "a control character" : "a character outside ASCII";
}

struct Line {
  size_t number;  ///< in the file, from 1
  std::string tiles;
};

/// With any line ends, and without the blank lines or the spaces at the ends of the others.
std::vector<Line> split_lines(std::string_view text) {
  const char end = text.find('\n') == std::string_view::npos ? '\r' : '\n';
  std::vector<Line> lines;
  std::istringstream stream{std::string(text)};
  size_t number = 1;
  for (std::string line; std::getline(stream, line, end); ++number) {
    line.erase(line.find_last_not_of(" \t\r") + 1);
    if (!line.empty()) {
      lines.push_back({number, line});
    }
  }
  return lines;
}

/// The lines of a rectangular grid of known tiles, top first.
std::vector<Line> checked_lines(std::string_view text, std::string_view name) {
  require(text.size() <= kMostBytes, name, " has more than ", kMostBytes,
          " bytes, and a level has at most ", kMostRows, " lines of ", kMostColumns, " tiles");
  std::vector<Line> lines = split_lines(as_utf8(text, name));
  require(!lines.empty(), name, " is empty: a level is a grid of text, one character a tile");

  const size_t width = lines.front().tiles.size();
  for (const auto& [number, tiles] : lines) {
    for (size_t column = 0; column < tiles.size(); ++column) {
      if (!among(kSolidTiles, tiles[column]) && !among(kOpenTiles, tiles[column])) {
        fail(name, ", line ", number, ", column ", column + 1, ": ", shown(tiles[column]),
             " is not a tile; the tiles are ", kOpenTiles, kSolidTiles);
      }
    }
    require(tiles.size() == width, name, ", line ", number, ", column ",
            std::min(tiles.size(), width) + 1, ": this line has ", tiles.size(),
            " tiles, but line ", lines.front().number, " has ", width);
  }
  require(lines.size() <= kMostRows && width <= kMostColumns, name, " has ", lines.size(),
          " lines of ", width, " tiles; the most is ", kMostRows, " lines of ", kMostColumns);
  return lines;
}

/// Finds the one `marker`, if there is one, and leaves air in its place.
std::optional<Cell> take_marker(std::vector<Line>& lines, char marker, std::string_view name) {
  std::optional<Cell> found;
  for (size_t row = 0; row < lines.size(); ++row) {
    auto& [number, line] = lines[row];
    for (size_t at = line.find(marker); at != std::string::npos; at = line.find(marker)) {
      require(!found, name, ", line ", number, ", column ", at + 1, ": a second ", shown(marker),
              "; a level has at most one");
      found = Cell{static_cast<int>(at), static_cast<int>(lines.size() - 1 - row)};
      line[at] = '-';
    }
  }
  return found;
}

/// Whether the air around a tile is a closed pocket a few columns wide, such as a window in a wall.
bool walled_in(const Level& level, Cell cell) {
  std::set<std::pair<int, int>> seen;
  int left = cell.column;
  int right = cell.column;
  for (std::vector<Cell> open = {cell}; !open.empty();) {
    const auto [column, height] = open.back();
    open.pop_back();
    if (height < 0 || level.solid(column, height) || !seen.emplace(column, height).second) {
      continue;
    }
    left = std::min(left, column);
    right = std::max(right, column);
    if (height == level.rows() || right - left >= kEndColumns) {
      return false;
    }
    for (const int step : {-1, 1}) {
      open.push_back({column + step, height});
      open.push_back({column, height + step});
    }
  }
  return right - left + 1 < level.columns();
}

/// The lowest open tile that rests on a solid one and is not walled in.
std::optional<Cell> lowest_floor(const Level& level, int column) {
  for (int height = 1; height < level.rows(); ++height) {
    if (level.solid(column, height - 1) && !level.solid(column, height) &&
        !walled_in(level, {column, height})) {
      return Cell{column, height};
    }
  }
  return std::nullopt;
}

/// The lowest of the first few floors met on going from column `from` in steps of `step`.
Cell floor_near_end(const Level& level, int from, int step, std::string_view name) {
  std::optional<Cell> best;
  int seen = 0;
  for (int at = from; at >= 0 && at < level.columns() && seen < kEndColumns; at += step) {
    const std::optional<Cell> floor = lowest_floor(level, at);
    seen += floor ? 1 : 0;
    if (floor && (!best || floor->height < best->height)) {
      best = floor;
    }
  }
  if (!best) {
    fail(name, " has nowhere to stand: it needs a solid tile, such as X, with open air above it");
  }
  return *best;
}

/// Transcribed levels mark no flag, but often have its plinth: a last low block on level ground.
Cell infer_flag(const Level& level, std::string_view name) {
  const Cell end = floor_near_end(level, level.columns() - 1, -1, name);
  const auto rise = [&](int column) {
    const std::optional<Cell> floor = column >= 0 ? lowest_floor(level, column) : std::nullopt;
    return floor ? floor->height - end.height : -1;
  };
  int column = end.column;
  while (column > end.column - kEndColumns && rise(column) == 0) {
    --column;
  }
  const bool plinth = rise(column) == 1 && !level.pipe(column, end.height) &&
                      (rise(column - 1) == 0 || (rise(column - 1) == 1 && rise(column - 2) == 0));
  return plinth && column > level.columns() / 2 ? Cell{column, end.height + 1} : end;
}

}  // namespace

Level Level::parse(std::string_view text, std::string_view name) {
  std::vector<Line> lines = checked_lines(text, name);
  const std::optional<Cell> start = take_marker(lines, 'P', name);
  const std::optional<Cell> flag = take_marker(lines, 'F', name);

  Level level;
  for (auto line = lines.rbegin(); line != lines.rend(); ++line) {
    level.rows_.push_back(line->tiles);
  }
  level.solid_.resize(level.columns());
  for (int column = 0; column < level.columns(); ++column) {
    for (int height = 0; height < level.rows(); ++height) {
      if (among(kSolidTiles, level.tile(column, height))) {
        level.solid_[column] |= uint64_t{1} << height;
      }
    }
  }
  level.start_ = start ? *start : floor_near_end(level, 0, 1, name);
  level.flag_ = flag ? *flag : infer_flag(level, name);
  require(level.flag_.column > level.start_.column + 1, name, ": the start is in column ",
          level.start_.column + 1, ", and the flag must be at least two columns to its right");

  for (const Cell marker : {level.start_, level.flag_}) {  // either displaces an enemy
    level.rows_[marker.height][marker.column] = '-';
  }
  for (int column = 0; column < level.columns(); ++column) {
    for (int height = 0; height < level.rows(); ++height) {
      if (level.tile(column, height) == 'E') {
        level.enemies_.push_back({column, height});
      }
    }
  }
  return level;
}

Level Level::read(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  const int cause = stream.is_open() ? EISDIR : errno;
  require(stream.is_open() && !std::filesystem::is_directory(file), "cannot read the level file ",
          file.string(), ": ", std::generic_category().message(cause));
  std::string text(kMostBytes + 1, '\0');  // it may be a pipe, or have no end
  text.resize(stream.read(text.data(), std::ssize(text)).gcount());
  return parse(text, file.string());
}

bool Level::pipe(int column, int height) const {
  return among(kPipeTiles, tile(column, height));
}

std::string Level::text() const {
  std::vector<std::string> rows = rows_;
  rows[start_.height][start_.column] = 'P';
  rows[flag_.height][flag_.column] = 'F';
  std::string text;
  for (int height = this->rows() - 1; height >= 0; --height) {
    text += rows[height] + '\n';
  }
  return text;
}

char Level::tile(int column, int height) const {
  const bool inside = column >= 0 && column < columns() && height >= 0 && height < rows();
  return inside ? rows_[height][column] : '-';
}

}  // namespace nybble::platformer
