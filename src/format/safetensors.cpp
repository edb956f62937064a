#include "format/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/json_limits.h"
#include "format/codecs.h"
#include "format/json_parser.h"
#include "format/limits.h"

namespace nybble {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr size_t kQuoted = 80;  // characters of a name that is too long to be one
constexpr int64_t kMostElements = int64_t{1} << 48;

/// Zero for an unknown type.
int64_t element_bits(const std::string& dtype) {
  static const std::map<std::string, int64_t> bits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6},     {"BOOL", 8},        {"U8", 8},
      {"I8", 8},      {"F8_E4M3", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E5M2", 8},
      {"F8_E8M0", 8}, {"U16", 16},    {"I16", 16},        {"F16", 16},        {"BF16", 16},
      {"U32", 32},    {"I32", 32},    {"F32", 32},        {"U64", 64},        {"I64", 64},
      {"F64", 64},    {"C64", 64}};
  const auto found = bits.find(dtype);
  return found == bits.end() ? 0 : found->second;
}

void check_name(const std::string& name, const std::string& file) {
  if (std::ssize(name) > kLongestTensorName) {
    fail(file, ": the name ", name.substr(0, kQuoted), "... has ", name.size(),
         " bytes, and the limit is ", kLongestTensorName);
  }
}

void check_header(const TensorHeader& tensor, const std::string& file) {
  require(element_bits(tensor.dtype) > 0, file, ": ", tensor.name, " has the unknown type ",
          std::string_view(tensor.dtype).substr(0, kQuoted));
  require(std::ssize(tensor.shape) <= kMostDimensions, file, ": ", tensor.name, " has ",
          tensor.shape.size(), " dimensions, and the limit is ", kMostDimensions);
  int64_t size = 1;
  for (const int64_t extent : tensor.shape) {
    if (extent < 0 || extent > kMostElements / size) {
      fail(file, ": ", tensor.name, " has an impossible shape, ", tensor.description());
    }
    size *= std::max<int64_t>(extent, 1);
  }
  if (tensor.size() * element_bits(tensor.dtype) % 8 != 0) {
    fail(file, ": ", tensor.name, " is ", tensor.description(), ", which ends within a byte");
  }
}

std::string_view header_text(const MappedFile& file) {
  const std::string path = file.path().string();
  require(file.size() > kLengthBytes, path, " is truncated: it has only ", file.size(), " bytes");
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  const std::string_view header =
      file.text().substr(kLengthBytes, std::min<uint64_t>(length, kMostHeaderBytes));
  const size_t first = header.find_first_not_of(" \t\r\n");
  require(first != std::string_view::npos && header[first] == '{', path,
          " is not a safetensors file");
  require(std::cmp_less_equal(length, kMostHeaderBytes), path,
          " is not a safetensors file: its header would have ", length, " bytes, and the limit is ",
          kMostHeaderBytes);
  require(std::cmp_less_equal(length, file.size() - kLengthBytes), path,
          " is truncated within its header: download it again");
  // The JSON parser would take one for the end.
  require(header.find('\0') == std::string_view::npos, path, " has a damaged header: a zero byte");
  return header;
}

void for_each_entry(std::string_view header, const std::string& path, const MemberVisitor& visit) {
  check_json(header, "the header of " + path);
  const std::string lead = path + " has a damaged header";
  for_each_member(header, lead, [&](const std::string& name, const Json& entry) {
    check_name(name, path);
    try {
      visit(name, entry);
    } catch (const Json::exception& error) {
      fail(lead, " at ", name, ": ", error.what());
    }
  });
}

/// The library would round a fraction.
std::vector<int64_t> whole_numbers(const Json& list, const std::string& what) {
  const auto is_whole = [](const Json& value) { return value.is_number_integer(); };
  require(list.is_array() && std::all_of(list.begin(), list.end(), is_whole), what,
          " is not a list of whole numbers");
  return list.get<std::vector<int64_t>>();
}

/// The tensors must cover the data exactly.
void check_coverage(const TensorMap& tensors, const MappedFile& file, const std::byte* data) {
  std::vector<const StoredTensor*> order;
  for (const auto& [name, tensor] : tensors) {
    order.push_back(&tensor);
  }
  std::ranges::sort(order, {},
                    [](const StoredTensor* each) { return std::pair(each->data, each->bytes()); });
  const std::string path = file.path().string();
  for (const StoredTensor* tensor : order) {
    require(tensor->data == data, path, " is damaged: ", tensor->name,
            tensor->data < data ? " overlaps another tensor" : " follows bytes of no tensor");
    data += tensor->bytes();
  }
  const int64_t extra = file.data() + file.size() - data;
  require(extra == 0, path, " is damaged: ", extra, " bytes follow its last tensor");
}

}  // namespace

int64_t TensorHeader::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

int64_t TensorHeader::bytes() const {
  return ceil_div(size() * element_bits(dtype), 8);
}

std::optional<Encoding> TensorHeader::float_encoding() const {
  if (dtype == "BF16") {
    return Encoding::bf16;
  }
  if (dtype == "F16") {
    return Encoding::f16;
  }
  return dtype == "F32" ? std::optional(Encoding::f32) : std::nullopt;
}

std::string TensorHeader::description() const {
  std::string text = dtype + " [";
  for (size_t i = 0; i < shape.size(); ++i) {
    text += str(i == 0 ? "" : ", ", shape[i]);
  }
  return text + "]";
}

HostMatrix StoredTensor::as_matrix() const {
  const std::optional<Encoding> encoding = float_encoding();
  if (!encoding) {
    fail(file->path().string(), ": ", name, " is ", description(), ", not BF16, F16 or F32");
  }
  const int64_t cols = shape.empty() ? 1 : shape.back();
  return {.encoding = *encoding,
          .shape = {cols == 0 ? 0 : size() / cols, cols},
          .data = data,
          .owner = file};
}

std::vector<float> StoredTensor::floats() const {
  return decode_matrix(as_matrix());
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : path_(path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view header = header_text(*file);
  const std::byte* data = file->data() + kLengthBytes + header.size();
  const int64_t available = file->data() + file->size() - data;
  const std::string place = path.string();

  for_each_entry(header, place, [&](const std::string& name, const Json& entry) {
    if (name == "__metadata__") {
      metadata_ = entry.is_null() ? Metadata() : entry.get<Metadata>();
      return;
    }
    StoredTensor tensor;
    tensor.name = name;
    entry.at("dtype").get_to(tensor.dtype);
    tensor.shape = whole_numbers(entry.at("shape"), place + ": the shape of " + name);
    check_header(tensor, place);
    const auto span = whole_numbers(entry.at("data_offsets"), place + ": the place of " + name);
    require(span.size() == 2, place, " is damaged: ", name, " needs two data_offsets");
    const int64_t begin = span.front();
    const int64_t end = span.back();
    if (begin < 0 || end < begin || end - begin != tensor.bytes()) {
      fail(place, " is damaged: ", name, " is ", tensor.description(), " but spans bytes ", begin,
           " to ", end);
    }
    require(end <= available, place, " is truncated: it ends ", end - available,
            " bytes before the end of ", name, "; download it again");
    tensor.data = data + begin;
    tensor.file = file;
    require(tensors_.emplace(name, std::move(tensor)).second, place, " lists ", name, " twice");
  });
  check_coverage(tensors_, *file, data);
}

const StoredTensor& SafetensorsFile::at(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    fail(path_.string(), " has no tensor ", name);
  }
  return found->second;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     const std::vector<TensorHeader>& tensors,
                                     const Metadata& metadata, Durability durability)
    : file_(path, durability), unwritten_(tensors.size()) {
  // Wider elements go first, so that every tensor is aligned for readers that map the file.
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t index) { return element_bits(tensors[index].dtype); });

  Metadata complete = metadata;
  complete.try_emplace("format", "pt");  // transformers 4 refuses files without it
  std::string header = "{\"__metadata__\":" + Json(complete).dump();
  std::set<std::string_view> names;
  const std::string place = path.string();
  for (const size_t index : order) {
    const TensorHeader& tensor = tensors[index];
    check_name(tensor.name, place);
    check_header(tensor, place);
    require(names.insert(tensor.name).second, place, " would list ", tensor.name, " twice");
    unwritten_[index] = {.offset = remaining_, .bytes = tensor.bytes()};
    const Json entry = {{"dtype", tensor.dtype},
                        {"shape", tensor.shape},
                        {"data_offsets", {remaining_, remaining_ + tensor.bytes()}}};
    header += str(",", Json(tensor.name).dump(), ":", entry.dump());
    remaining_ += tensor.bytes();
  }
  header += "}";
  const int64_t length = ceil_div(std::ssize(header), 8) * 8;
  header.resize(length, ' ');
  require(length <= kMostHeaderBytes, place, " would list too many tensors for one file");

  file_.write_at(0, &length, kLengthBytes);
  file_.write_at(kLengthBytes, header.data(), length);
  for (Extent& extent : unwritten_) {
    extent.offset += kLengthBytes + length;
  }
}

void SafetensorsWriter::append(const void* data, int64_t bytes) {
  require(bytes <= remaining_, file_.path(), " was given more bytes than its tensors hold");
  const auto* next = static_cast<const std::byte*>(data);
  while (bytes > 0) {
    Extent& extent = unwritten_[current_];
    const int64_t piece = std::min(bytes, extent.bytes);
    file_.write_at(extent.offset, next, piece);
    extent = {.offset = extent.offset + piece, .bytes = extent.bytes - piece};
    current_ += extent.bytes == 0 ? 1 : 0;
    next += piece;
    bytes -= piece;
    remaining_ -= piece;
  }
}

void SafetensorsWriter::commit() {
  require(remaining_ == 0, file_.path(), " lacks ", remaining_, " bytes of its tensors");
  file_.commit();
}

}  // namespace nybble
