#include "format/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLfsPointer = "version https://git-lfs";
[[maybe_unused]] constexpr int64_t kLargeWrite = int64_t{1} << 19;

[[noreturn]] void fail_to(std::string_view action, const fs::path& path, int code) {
  fail("cannot ", action, " ", path.string(), ": ", std::generic_category().message(code));
}

}  // namespace

MappedFile::MappedFile(fs::path path) : path_(std::move(path)) {
  struct stat status = {};
  if (::stat(path_.c_str(), &status) != 0) {
    const int code = errno;
    require(!is_present(path_), path_.string(),
            " is a link to a file that is gone: download the model again");
    fail_to("read", path_, code);
  }
  require(S_ISREG(status.st_mode), path_.string(), " is not a file");
  size_ = status.st_size;
  require(size_ > 0, path_.string(), " is empty");

  const int descriptor = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) {
    fail_to("read", path_, errno);
  }
  void* mapping = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int code = errno;
  ::close(descriptor);
  if (mapping == MAP_FAILED) {
    fail_to("map", path_, code);
  }
  data_ = static_cast<std::byte*>(mapping);
  if (text().starts_with(kLfsPointer)) {
    ::munmap(data_, size_);
    fail(path_.string(), " is a Git LFS pointer, not the file itself: run `git lfs pull` there");
  }
}

MappedFile::~MappedFile() {
  ::munmap(data_, size_);
}

std::string_view MappedFile::text() const {
  return {reinterpret_cast<const char*>(data_), static_cast<size_t>(size_)};
}

void MappedFile::release(const std::byte* begin, int64_t bytes) const {
  // Reading a byte may map its neighbours too, as far as its page table reaches.
  constexpr int64_t kReach = int64_t{2} << 20;
  const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data_) % kReach);
  const int64_t offset = begin - data_ + skew;
  const int64_t first = std::max<int64_t>(offset / kReach * kReach - skew, 0);
  const int64_t end = std::min((offset + bytes + kReach - 1) / kReach * kReach - skew, size_);
  ::madvise(data_ + first, end - first, MADV_DONTNEED);
}

OutputFile::OutputFile(fs::path path, Durability durability)
    : path_(std::move(path)),
      partial_(str(path_.string(), ".partial-", ::getpid())),
      durability_(durability),
      descriptor_(::open(partial_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) {
    fail_to("write", path_, errno);
  }
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) {
    ::close(descriptor_);
  }
  if (!partial_.empty()) {
    ::unlink(partial_.c_str());
  }
}

void OutputFile::write_at(int64_t offset, const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t written =
        ::pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (written < 0 && errno != EINTR) {
      fail_to("write", path_, errno);
    }
    done += std::max<int64_t>(written, 0);
  }
#ifdef __linux__
  // The disk may as well work while the next bytes are made.
  if (durability_ == Durability::synced && bytes >= kLargeWrite) {
    ::sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
  }
#endif
}

void OutputFile::commit() {
  if (durability_ == Durability::synced && ::fsync(descriptor_) != 0 && errno != EINVAL) {
    fail_to("write", path_, errno);
  }
  if (::close(std::exchange(descriptor_, -1)) != 0) {
    fail_to("write", path_, errno);
  }
  move_file(partial_, path_);
  partial_.clear();
}

void write_text(const fs::path& file, std::string_view text) {
  OutputFile output(file);
  output.write_at(0, text.data(), std::ssize(text));
  output.commit();
}

bool holds_text(const fs::path& file, std::string_view text) {
  std::error_code absent;
  return fs::file_size(file, absent) == text.size() &&
         (text.empty() || MappedFile(file).text() == text);
}

void move_file(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    fail_to("write", to, errno);
  }
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    fail_to("create the folder", folder, error.value());
  }
}

void require_disk_space(const fs::path& folder, int64_t bytes) {
  constexpr int64_t kMegabyte = 1'000'000;
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  const bool known = !error && space.capacity > 0;  // network mounts may report nothing
  require(!known || std::cmp_less_equal(bytes, space.available), folder.string(), " has ",
          space.available / kMegabyte, " MB free, and ", (bytes + kMegabyte - 1) / kMegabyte,
          " MB are needed");
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

}  // namespace nybble
