#include "train/top_logits.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <fstream>

#include "comm/joint_work.h"
#include "core/random.h"
#include "engine/sweep.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr int32_t kVersion = 1;

/// Added to both masses of the omitted tokens. They are differences from one, so near zero they
/// hold only rounding errors.
constexpr double kLeastRest = 1e-5;

struct Header {
  std::array<char, 16> magic = std::to_array(
      {'n', 'y', 'b', 'b', 'l', 'e', ' ', 't', 'o', 'p', 'l', 'o', 'g', 'i', 't', 's'});
  int32_t version = kVersion;
  int32_t top_k = 0;
  int64_t vocabulary = 0;
  uint64_t data_digest = 0;
  uint64_t teacher_id = 0;

  bool operator==(const Header&) const = default;
};

static_assert(sizeof(Header) == 48 && std::endian::native == std::endian::little);

/// A target's row is its own log-probability, the top tokens, and theirs, as 32-bit words.
using Words = std::vector<int32_t>;

int64_t row_words(int64_t top_k) {
  return 1 + 2 * top_k;
}

uint64_t digest_of(std::span<const int32_t> words, uint64_t seed) {
  for (const int32_t word : words) {
    seed = random_bits(seed, static_cast<uint32_t>(word));
  }
  return random_bits(seed, words.size());
}

uint64_t digest_of(const Example& example) {
  return digest_of(example.targets, digest_of(example.tokens, 0));
}

uint64_t digest_of(std::span<const Example> examples) {
  uint64_t digest = 0;
  for (const Example& example : examples) {
    digest = random_bits(digest, digest_of(example));
  }
  return digest;
}

/// A record is a checksum and an example's rows. An example with no target has none.
int64_t record_bytes(const Example& example, int64_t top_k) {
  const int64_t rows = std::ssize(example.targets);
  return rows == 0 ? 0 : int64_t{sizeof(uint64_t)} + 4 * rows * row_words(top_k);
}

/// Nothing if the record is cut short or damaged.
std::optional<Words> read_record(const MappedFile& file, int64_t offset, const Example& example,
                                 int64_t top_k) {
  const int64_t bytes = record_bytes(example, top_k);
  if (offset + bytes > file.size()) {
    return std::nullopt;
  }
  uint64_t checksum = 0;
  Words rows(example.targets.size() * row_words(top_k));
  std::memcpy(&checksum, file.data() + offset, sizeof(checksum));
  std::memcpy(rows.data(), file.data() + offset + sizeof(checksum), 4 * rows.size());
  file.release(file.data() + offset, bytes);
  return checksum == digest_of(rows, digest_of(example)) ? std::optional(rows) : std::nullopt;
}

std::optional<Header> read_header(const MappedFile& file) {
  Header header;
  if (file.size() < int64_t{sizeof(Header)}) {
    return std::nullopt;
  }
  std::memcpy(&header, file.data(), sizeof(Header));
  return header.magic == Header().magic ? std::optional(header) : std::nullopt;
}

/// Several tokens' log-probabilities in each row of logits.
struct Picks {
  Picks(Backend& backend, const Tensor& logits, const std::vector<Token>& tokens)
      : input{logits, backend.upload(tokens).with_cols(std::ssize(tokens) / logits.rows()),
              backend.upload(std::vector(logits.rows(), 1.0F))},
        log_sum_exp(backend.empty(DType::f32, {1, logits.rows()})) {
    const Tensor picked = backend.empty(DType::f32, input.tokens.shape());
    backend.pick_logprobs(input, picked, log_sum_exp);
    logprobs = backend.download<float>(picked);
  }

  ScoredLogits input;
  Tensor log_sum_exp;
  std::vector<float> logprobs;
};

Words rows_of(const AdaptedModel& teacher, const Pack& pack, const Tensor& states, int64_t top_k) {
  Backend& backend = teacher.model->backend();
  Words rows;
  for (const auto [begin, count] : head_chunks(*teacher.model, states.rows())) {
    const CandidateLogits chunk{&backend, teacher.logits(states.row_range(begin, count)),
                                std::span(pack.targets).subspan(begin, count)};
    const std::vector<float> own = chunk.logprobs();
    const std::vector<Token> tokens = chunk.likeliest(top_k);
    const Picks picks(backend, chunk.logits, tokens);
    for (int64_t row = 0; row < count; ++row) {
      rows.push_back(std::bit_cast<int32_t>(own[row]));
      std::ranges::copy(std::span(tokens).subspan(row * top_k, top_k), std::back_inserter(rows));
      std::ranges::transform(std::span(picks.logprobs).subspan(row * top_k, top_k),
                             std::back_inserter(rows), std::bit_cast<int32_t, float>);
    }
  }
  return rows;
}

/// What an earlier pass left sound.
struct Progress {
  size_t examples = 0;
  int64_t bytes = 0;  ///< zero: not even the header
};

Progress earlier_progress(const fs::path& partial, const Header& header,
                          std::span<const Example> examples) {
  if (!fs::is_regular_file(partial) || fs::is_empty(partial)) {
    return {};
  }
  const MappedFile file(partial);
  if (read_header(file) != header) {
    return {};
  }
  Progress progress{.bytes = sizeof(Header)};
  for (const Example& example : examples) {
    if (!example.targets.empty() && !read_record(file, progress.bytes, example, header.top_k)) {
      break;
    }
    progress = {progress.examples + 1, progress.bytes + record_bytes(example, header.top_k)};
  }
  return progress;
}

int64_t count_targets(std::span<const Example> examples) {
  int64_t count = 0;
  for (const Example& example : examples) {
    count += std::ssize(example.targets);
  }
  return count;
}

int64_t file_bytes(std::span<const Example> examples, int64_t top_k) {
  int64_t bytes = sizeof(Header);
  for (const Example& example : examples) {
    bytes += record_bytes(example, top_k);
  }
  return bytes;
}

/// Goes on with the file's ".partial" from its last sound record, or begins one.
class Writer {
 public:
  Writer(fs::path file, const Header& header, std::span<const Example> examples)
      : file_(std::move(file)),
        partial_(fs::absolute(file_.string() + ".partial")),
        examples_(examples),
        top_k_(header.top_k) {
    require(!is_present(file_), file_.string(), " exists already");
    make_folder(partial_.parent_path());
    const Progress earlier = earlier_progress(partial_, header, examples);
    require_disk_space(partial_.parent_path(), file_bytes(examples, top_k_) - earlier.bytes);
    out_.open(partial_, std::ios::binary | std::ios::app);
    append(&header, 0);
    fs::resize_file(partial_, earlier.bytes);
    append(&header, earlier.bytes == 0 ? sizeof(header) : 0);
    written_ = earlier.examples;
  }

  /// The number of examples.
  size_t written() const { return written_; }

  /// Takes all the rows of the next few examples.
  void add(std::span<const int32_t> rows) {
    for (size_t own = 0; own < rows.size(); own += row_words(top_k_)) {
      require(std::isfinite(std::bit_cast<float>(rows[own])),
              "the teacher's logits are not finite: its weights or its adapter's are damaged");
    }
    for (; !rows.empty(); ++written_) {
      const Example& example = examples_[written_];
      const auto record = rows.first(example.targets.size() * row_words(top_k_));
      if (!record.empty()) {
        const uint64_t checksum = digest_of(record, digest_of(example));
        append(&checksum, sizeof(checksum));
        append(record.data(), record.size_bytes());
      }
      rows = rows.subspan(record.size());
    }
  }

  void commit() {
    out_.close();
    fs::rename(partial_, file_);
  }

 private:
  void append(const void* data, size_t bytes) {
    out_.write(static_cast<const char*>(data), static_cast<std::streamsize>(bytes)).flush();
    require(out_.good(), "cannot write ", partial_.string(), ": ",
            std::generic_category().message(errno));
  }

  fs::path file_;
  fs::path partial_;
  std::span<const Example> examples_;
  int64_t top_k_;
  std::ofstream out_;
  size_t written_ = 0;
};

/// KL(p ‖ q) over the listed tokens and the rest, from log-probabilities. `dq` receives its
/// derivatives by q's, times `weight`.
float coarse_divergence(std::span<const int32_t> p, std::span<const float> q, float weight,
                        std::span<float> dq) {
  double kl = 0;
  double p_rest = 1;
  double q_rest = 1;
  for (size_t i = 0; i < p.size(); ++i) {
    const double log_p = std::bit_cast<float>(p[i]);
    kl += std::exp(log_p) * (log_p - q[i]);
    p_rest -= std::exp(log_p);
    q_rest -= std::exp(double{q[i]});
  }
  p_rest = std::max(p_rest, 0.0) + kLeastRest;
  const double ratio = p_rest / (std::max(q_rest, 0.0) + kLeastRest);
  for (size_t i = 0; i < p.size(); ++i) {
    const double own = std::exp(double{std::bit_cast<float>(p[i])});
    dq[i] = static_cast<float>(weight * (ratio * std::exp(double{q[i]}) - own));
  }
  return static_cast<float>(kl + p_rest * std::log(ratio));
}

Divergences compare_rows(std::span<const int32_t> rows, int64_t top_k,
                         const CandidateLogits& student) {
  Backend& backend = *student.backend;
  const auto row_of = [&](int64_t row) {
    return rows.subspan(row * row_words(top_k), row_words(top_k));
  };
  const int64_t count = student.logits.rows();
  std::vector<Token> tokens;
  for (int64_t row = 0; row < count; ++row) {
    std::ranges::copy(row_of(row).subspan(1, top_k), std::back_inserter(tokens));
  }
  const Picks picks(backend, student.logits, tokens);
  const std::vector<Token> best = student.likeliest(1);

  Divergences figures{.logprobs = student.logprobs()};
  std::vector<float> derivatives(tokens.size());
  for (int64_t row = 0; row < count; ++row) {
    figures.kl.push_back(coarse_divergence(
        row_of(row).last(top_k), std::span(picks.logprobs).subspan(row * top_k, top_k),
        student.weight, std::span(derivatives).subspan(row * top_k, top_k)));
    figures.reference_logprobs.push_back(std::bit_cast<float>(row_of(row).front()));
    figures.agreements.push_back(best[row] == tokens[row * top_k] ? 1 : 0);
  }
  if (student.gradient) {
    backend.pick_logprobs_gradient(picks.input, picks.log_sum_exp,
                                   backend.upload(derivatives).with_cols(top_k), student.gradient);
  }
  return figures;
}

}  // namespace

void write_top_logits(const AdaptedModel& teacher, std::span<const Example> examples,
                      const fs::path& file, const TopLogitsOptions& options) {
  require(options.top_k >= 1 && options.top_k <= kMostTopTokens, "top_k must be from 1 to ",
          kMostTopTokens, ", not ", options.top_k);
  const Model& model = *teacher.model;
  check_examples(model, examples);
  const int64_t vocabulary = model.config().vocabulary;
  const Header header{.top_k = static_cast<int32_t>(std::min(options.top_k, vocabulary)),
                      .vocabulary = vocabulary,
                      .data_digest = digest_of(examples),
                      .teacher_id = options.teacher_id};

  std::unique_ptr<Writer> writer;
  const auto on_first_rank = [&](const std::function<void()>& step) {
    JointWork work(model.ranks());
    if (model.ranks().rank() == 0) {
      work.attempt(step);
    }
    work.finish();
  };
  on_first_rank([&] { writer = std::make_unique<Writer>(file, header, examples); });
  const size_t written =
      model.ranks().all_gather_values(std::vector{writer ? writer->written() : 0})[0];

  // Replicas take the packs in turn, so their rows arrive in the file's order.
  const Communicator& replicas = model.shard().replicas;
  std::vector<Pack> all = pack_examples(examples.subspan(written), options.batch_tokens);
  all.resize(ceil_div(std::ssize(all), replicas.size()) * replicas.size());
  std::vector<Pack> packs;
  for (size_t index = replicas.rank(); index < all.size(); index += replicas.size()) {
    packs.push_back(std::move(all[index]));
  }

  const int64_t total = count_targets(examples);
  int64_t done = count_targets(examples.first(written));
  const auto write_pack = [&](size_t number, const Var& states) {
    const Words rows =
        replicas.all_gather_values(rows_of(teacher, packs[number], states.value, header.top_k));
    on_first_rank([&] { writer->add(rows); });
    done += std::ssize(rows) / row_words(header.top_k);
    if (options.on_progress) {
      options.on_progress(done, total);
    }
  };
  run_packs(model, packs, options.batch_tokens, teacher.adapter, nullptr, write_pack);
  on_first_rank([&] { writer->commit(); });
}

CachedTeacher::CachedTeacher(const fs::path& file, std::span<const Example> examples,
                             int64_t vocabulary, std::optional<uint64_t> teacher_id)
    : file_(file), vocabulary_(vocabulary) {
  const std::string name = file.string();
  const std::optional<Header> header = read_header(file_);
  require(header.has_value(), name, " is not a file of a teacher's top logits");
  require(header->version == kVersion, name, " is of version ", header->version,
          ", and this nybble reads version ", kVersion);
  require(header->vocabulary == vocabulary, name, " is of a vocabulary of ", header->vocabulary,
          " tokens, and the student's has ", vocabulary);
  require(header->data_digest == digest_of(examples), name, " was written for other data: the ",
          "rows, the held-out rows, the tokenizer and the length limit must be the same");
  require(teacher_id.value_or(header->teacher_id) == header->teacher_id, name,
          " was written by another teacher");
  top_k_ = header->top_k;
  teacher_id_ = header->teacher_id;
  require(top_k_ >= 1 && top_k_ <= vocabulary && file_.size() == file_bytes(examples, top_k_), name,
          " is cut short or damaged: delete it, and run the teacher again");
  int64_t offset = sizeof(Header);
  for (const Example& example : examples) {
    offsets_.emplace(digest_of(example), offset);
    offset += record_bytes(example, top_k_);
  }
}

void CachedTeacher::check(const Model& student, std::span<const Example> examples) const {
  require(student.config().vocabulary == vocabulary_, file_.path().string(),
          " is of a vocabulary of ", vocabulary_, " tokens, and the student's has ",
          student.config().vocabulary);
  for (size_t index = 0; index < examples.size(); ++index) {
    require(offsets_.contains(digest_of(examples[index])), file_.path().string(),
            " does not hold sequence ", index + 1);
  }
}

std::vector<Teacher::Judge> CachedTeacher::prepare(std::span<const Example> examples,
                                                   std::span<const Pack> packs,
                                                   int64_t /*batch_tokens*/) const {
  std::vector<Judge> judges;
  judges.reserve(packs.size());
  for (const Pack& pack : packs) {
    judges.push_back(judge(examples, pack));
  }
  return judges;
}

Teacher::Judge CachedTeacher::judge(std::span<const Example> examples, const Pack& pack) const {
  Words rows;
  for (const size_t index : pack.members) {
    const std::optional<Words> record =
        read_record(file_, offsets_.at(digest_of(examples[index])), examples[index], top_k_);
    require(record.has_value(), file_.path().string(),
            " is damaged: delete it, and run the teacher again");
    rows.insert(rows.end(), record->begin(), record->end());
  }
  return [this, rows = std::move(rows)](int64_t first, const CandidateLogits& student) {
    return compare_rows(std::span(rows).subspan(first * row_words(top_k_)), top_k_, student);
  };
}

}  // namespace nybble
