#include "compress/derived.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <span>

#include "core/error.h"
#include "core/random.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

/// Raise it when the state's layout changes, or when the same job would give other bytes.
constexpr int kStateVersion = 1;

constexpr int64_t kCopyBytes = int64_t{64} << 20;

bool is_within(const fs::path& inner, const fs::path& outer) {
  for (fs::path place = fs::weakly_canonical(fs::absolute(inner));; place = place.parent_path()) {
    std::error_code absent;
    if (fs::equivalent(place, outer, absent)) {
      return true;
    }
    if (place == place.parent_path()) {
      return false;
    }
  }
}

fs::path outside_of(const fs::path& source, const fs::path& out) {
  std::error_code absent;
  require(!fs::equivalent(source, out, absent), out.string(),
          " is the source: choose a new or empty folder");
  require(!is_within(out, source), out.string(), " is inside the source, ", source.string(),
          ": choose a folder outside it");
  return out;
}

/// A download leaves a checkpoint's code behind. A loader that trusts remote code would fail to
/// find it, where it can use its own.
void drop_absent_code(Json& config, const fs::path& folder) {
  const auto is_absent = [&](const Json& entry) {
    const std::string name = entry.is_string() ? entry.get<std::string>() : "";
    const bool local = !name.empty() && name.find("--") == std::string::npos;
    return local && !is_present(folder / (name.substr(0, name.find('.')) + ".py"));
  };
  const Json classes = config.value("auto_map", Json::object());
  if (std::any_of(classes.begin(), classes.end(), is_absent)) {
    config.erase("auto_map");
  }
}

/// Tells a file from another, and from itself after a change, without reading it.
std::string stamp(const fs::path& file) {
  std::error_code absent;
  if (!fs::is_regular_file(file, absent)) {
    return "";
  }
  return str(fs::canonical(file).string(), " ", fs::file_size(file), " ",
             fs::last_write_time(file).time_since_epoch().count(), "\n");
}

std::string describe_job(const Checkpoint& source, const DerivedOptions& options) {
  std::set<std::string> stamps = {stamp(source.folder() / "config.json")};
  for (const std::string& file : source.files()) {
    stamps.insert(stamp(source.folder() / file));
  }
  for (const fs::path& input : options.inputs) {
    stamps.insert(stamp(input));
    std::error_code not_a_folder;
    for (const auto& entry : fs::directory_iterator(input, not_a_folder)) {
      stamps.insert(stamp(entry.path()));
    }
  }
  std::string text = str("version ", kStateVersion, "\n", options.job, "\n");
  for (const std::string& line : stamps) {
    text += line;
  }
  return text;
}

std::string describe_plan(const std::vector<WriteStep>& steps, const ShardOptions& shards) {
  uint64_t hash = 0;
  for (const WriteStep& step : steps) {
    hash = named_seed(hash, "step");
    for (const TensorHeader& tensor : step.outputs) {
      hash = named_seed(hash, tensor.name + tensor.description());
    }
  }
  return str(hash, " ", shards.shard_bytes, "\n");
}

/// Figures are stored as doubles, each step's after their count, so that every bit comes back.
void save_figures(const fs::path& file, std::span<const Figures> steps) {
  Figures flat;
  for (const Figures& figures : steps) {
    flat.push_back(static_cast<double>(figures.size()));
    flat.insert(flat.end(), figures.begin(), figures.end());
  }
  write_text(file, {reinterpret_cast<const char*>(flat.data()), flat.size() * sizeof(double)});
}

void load_figures(const fs::path& path, std::span<Figures> steps) {
  const MappedFile file(path);
  Figures flat(file.size() / sizeof(double));
  std::memcpy(flat.data(), file.data(), flat.size() * sizeof(double));
  auto next = flat.begin();
  for (Figures& figures : steps) {
    require(next != flat.end() && *next >= 0 && *next < static_cast<double>(flat.end() - next),
            path.string(), " is damaged: delete the output folder, and run again");
    const auto count = static_cast<int64_t>(*next++);
    figures.assign(next, next + count);
    next += count;
  }
}

int64_t input_bytes(std::span<const WriteStep> steps) {
  int64_t bytes = 0;
  for (const WriteStep& step : steps) {
    for (const StoredTensor* tensor : step.inputs) {
      bytes += tensor->bytes();
    }
  }
  return bytes;
}

/// Asks the disk for the start of a step's inputs. Threads that fault on them would ask piecemeal.
void read_ahead(const WriteStep& step) {
  constexpr int64_t kRequestBytes = int64_t{1} << 20;  // the kernel cuts longer requests short
  const int64_t page = ::sysconf(_SC_PAGESIZE);
  for (const StoredTensor* tensor : step.inputs) {
    const int64_t skew = (tensor->data - tensor->file->data()) % page;
    const int64_t bytes = skew + std::min(tensor->bytes(), kCopyBytes);
    auto* first = const_cast<std::byte*>(tensor->data - skew);
    for (int64_t done = 0; done < bytes; done += kRequestBytes) {
      ::madvise(first + done, std::min(kRequestBytes, bytes - done), MADV_WILLNEED);
    }
  }
}

bool is_shard(const fs::path& file) {
  return file.filename().string().starts_with("model") && file.extension() == ".safetensors";
}

}  // namespace

WriteStep copy_step(const StoredTensor& tensor, const std::string& name) {
  const auto copy = [&tensor](ShardWriter& writer) {
    for (int64_t done = 0; done < tensor.bytes(); done += kCopyBytes) {
      const int64_t piece = std::min(kCopyBytes, tensor.bytes() - done);
      writer.append(tensor.data + done, piece);
      tensor.file->release(tensor.data + done, piece);
    }
    return Figures();
  };
  return {.outputs = {{name.empty() ? tensor.name : name, tensor.dtype, tensor.shape}},
          .inputs = {&tensor},
          .write = copy};
}

DerivedCheckpoint::DerivedCheckpoint(const Checkpoint& source, const fs::path& out,
                                     DerivedOptions options)
    : source_(source),
      options_(std::move(options)),
      others_(list_other_files(source)),
      config_(std::make_unique<Json>(read_json(source.folder() / "config.json"))),
      folder_(outside_of(source.folder(), out), describe_job(source, options_)) {
  keep_only_weights();
  make_folder(scratch());
}

DerivedCheckpoint::~DerivedCheckpoint() {
  std::error_code absent;
  bool resumable = !fs::is_empty(scratch(), absent) && !absent;
  for (const auto& entry : fs::directory_iterator(staging(), absent)) {
    resumable = resumable || is_shard(entry.path());
  }
  if (resumable) {
    folder_.keep();
  }
}

void DerivedCheckpoint::keep_only_weights() const {
  for (const auto& entry : fs::directory_iterator(staging())) {
    if (!is_shard(entry.path())) {
      fs::remove_all(entry.path());
    }
  }
}

void DerivedCheckpoint::discard_weights() const {
  for (const auto& entry : fs::directory_iterator(staging())) {
    if (is_shard(entry.path())) {
      fs::remove(entry.path());
    }
  }
}

void DerivedCheckpoint::require_space(int64_t output_bytes) const {
  for (const auto& entry : fs::directory_iterator(staging())) {
    output_bytes -= is_shard(entry.path()) ? static_cast<int64_t>(entry.file_size()) : 0;
  }
  for (const std::string& name : others_.companions) {
    std::error_code not_a_file;
    const uintmax_t bytes = fs::file_size(source_.folder() / name, not_a_file);
    output_bytes += not_a_file ? 0 : static_cast<int64_t>(bytes);
  }
  require_disk_space(folder_.destination(), output_bytes);
}

fs::path DerivedCheckpoint::scratch() const {
  return folder_.state() / "scratch";
}

void DerivedCheckpoint::omit(const std::string& name) {
  std::erase(others_.companions, name);
}

std::vector<Figures> DerivedCheckpoint::write(const std::vector<WriteStep>& steps) {
  const std::string plan = describe_plan(steps, options_.shards);
  if (!holds_text(folder_.state() / "plan", plan)) {
    discard_weights();
    write_text(folder_.state() / "plan", plan);
  }
  std::vector<std::vector<TensorHeader>> outputs;
  outputs.reserve(steps.size());
  for (const WriteStep& step : steps) {
    outputs.push_back(step.outputs);
    for (const TensorHeader& tensor : step.outputs) {
      output_bytes_ += tensor.bytes();
    }
  }
  require_space(output_bytes_);

  ShardWriter writer(staging(), outputs, options_.shards, Unfinished::resumed);
  files_ = writer.shard_count();
  resumed_files_ = writer.finished_shards();
  std::vector<Figures> figures(steps.size());
  const int64_t total = input_bytes(steps);
  int64_t done = 0;
  for (int64_t shard = 0; shard < files_; ++shard) {
    const auto [first, count] = writer.modules_of(shard);
    const fs::path saved = folder_.state() / str("figures-", shard);
    if (shard < resumed_files_) {
      load_figures(saved, std::span(figures).subspan(first, count));
      done += input_bytes(std::span(steps).subspan(first, count));
      continue;
    }
    for (size_t index = first; index < first + count; ++index) {
      if (index + 1 < steps.size()) {
        read_ahead(steps[index + 1]);
      }
      figures[index] = steps[index].write(writer);
      for (const StoredTensor* tensor : steps[index].inputs) {
        tensor->release();
        done += tensor->bytes();
      }
      if (options_.on_progress) {
        options_.on_progress(done, total);
      }
    }
    save_figures(saved, std::span(figures).subspan(first, count));
    writer.finish_shard();
  }
  writer.commit();
  return figures;
}

Json DerivedCheckpoint::commit() {
  require(files_ > 0, "the weights of ", folder_.destination().string(), " were never written");
  std::erase_if(others_.companions,
                [&](const std::string& name) { return is_present(staging() / name); });
  copy_files(source_.folder(), others_.companions, staging());
  drop_absent_code(*config_, staging());
  write_json(staging() / "config.json", *config_);
  folder_.commit();

  int64_t source_bytes = 0;
  for (const auto& [name, tensor] : source_.tensors()) {
    source_bytes += tensor.bytes();
  }
  return {{"source_bytes", source_bytes},
          {"output_bytes", output_bytes_},
          {"files", files_},
          {"resumed_files", resumed_files_},
          {"copied_files", others_.companions},
          {"skipped_files", others_.unrelated}};
}

}  // namespace nybble
