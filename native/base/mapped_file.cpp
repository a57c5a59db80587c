#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "base/errors.h"
#include "base/storage.h"

namespace lazulite {

Ref<Storage> map_file(int descriptor) {
  const auto system_error = [] { return std::system_error(errno, std::generic_category()); };
  struct stat status;
  if (fstat(descriptor, &status) != 0) throw system_error();
  if (!S_ISREG(status.st_mode)) fail("map_file", "Only a regular file can be mapped.");
  const size_t bytes = status.st_size;
  if (bytes == 0) return allocate(0);

  // Writable, for exports; unreserved, so that a file larger than memory can be mapped.
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  if (data == MAP_FAILED) throw system_error();
  return borrow(data, bytes, [data, bytes] { munmap(data, bytes); });
}

}  // namespace lazulite
