#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/bus_errors.h"
#include "base/errors.h"
#include "base/storage.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

namespace lazulite {
namespace {

int64_t nanoseconds(timespec time) { return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec; }

// macOS starts with 256, which the shards of a large model would use up.
void leave_descriptors_beyond(int descriptor) {
  rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || rlim_t(descriptor) < limit.rlim_cur / 2) return;
  limit.rlim_cur = std::min(2 * limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

MappedFile::MappedFile(int descriptor, std::string name) : name_(std::move(name)) {
  const auto system_error = [] { return std::system_error(errno, std::generic_category()); };
  struct stat status;
  if (fstat(descriptor, &status) != 0) throw system_error();
  if (!S_ISREG(status.st_mode) || status.st_size == 0) {
    fail("map_file", name_, " is empty or not a regular file, so it cannot be mapped.");
  }
  version_ = {status.st_size, nanoseconds(status.st_mtim)};
  status_changed_ = nanoseconds(status.st_ctim);

  descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (descriptor_ < 0) throw system_error();
  leave_descriptors_beyond(descriptor_);
  sample_ = sample_contents();
  // Writable, as a GPU's buffer is; unreserved, so that a file larger than memory can be mapped.
  void* data =
      mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  if (data == MAP_FAILED) {
    const std::system_error error = system_error();
    close(descriptor_);
    throw error;
  }
  data_ = static_cast<std::byte*>(data);
  guard_ = guard_pages(data_, bytes());
}

MappedFile::~MappedFile() {
  end_guard(*guard_);
  munmap(data_, bytes());
  close(descriptor_);
}

std::string MappedFile::sample_contents() const {
  constexpr size_t kPieces = 16, kPieceBytes = 256;
  std::string sample(kPieces * kPieceBytes, '\0');
  for (size_t i = 0; i < kPieces; ++i) {
    if (pread(descriptor_, &sample[i * kPieceBytes], kPieceBytes, bytes() / kPieces * i) < 0) break;
  }
  return sample;
}

bool MappedFile::has_changed() const {
  if (has_changed_) return true;
  struct stat status;
  if (has_lost_pages(*guard_) || fstat(descriptor_, &status) != 0 ||
      Version{status.st_size, nanoseconds(status.st_mtim)} != version_) {
    return has_changed_ = true;
  }
  // A writer may set the modification time back, as `cp -p` does. It cannot hide the change of
  // status, but a harmless rename or deletion makes one too, so the contents decide.
  if (const int64_t time = nanoseconds(status.st_ctim); time != status_changed_) {
    if (sample_contents() != sample_) return has_changed_ = true;
    status_changed_ = time;
  }
  return false;
}

void MappedFile::require_unchanged() const {
  if (!has_changed()) return;
  fail<std::runtime_error>(
      "load", name_,
      " was overwritten, or became unreadable, while its arrays were in use. Load it again. To "
      "replace a file that is in use, write a new one and rename it over the old.");
}

void MappedFile::release_pages() const { madvise(data_, bytes(), MADV_DONTNEED); }

Ref<Storage> map_file(int descriptor, std::string name) {
  const Ref<const MappedFile> file(new MappedFile(descriptor, std::move(name)));
  Ref<Storage> storage = borrow(file->data(), file->bytes(), [] {});
  storage->file = file;
  return storage;
}

}  // namespace lazulite
