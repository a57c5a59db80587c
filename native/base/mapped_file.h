#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/ref.h"

namespace lazulite {

struct GuardedPages;

// A whole file in memory, which another program may overwrite or cut short at any moment. Reading
// its pages never crashes, but what was read counts only if the file is unchanged afterwards.
class MappedFile : public Counted {
 public:
  // The descriptor may be closed afterwards. Errors call the file by `name`.
  MappedFile(int descriptor, std::string name);
  ~MappedFile();

  std::byte* data() const { return data_; }
  size_t bytes() const { return version_.bytes; }

  // Once it has changed, it stays so.
  bool has_changed() const;
  void require_unchanged() const;

  // Gives back the memory of the pages read so far. They are read again when needed.
  void release_pages() const;

 private:
  struct Version {
    int64_t bytes;
    int64_t modified;
    bool operator==(const Version&) const = default;
  };

  std::string sample_contents() const;

  const std::string name_;
  int descriptor_ = -1;
  std::byte* data_ = nullptr;
  GuardedPages* guard_ = nullptr;
  Version version_;
  std::string sample_;
  mutable std::atomic<int64_t> status_changed_;
  mutable std::atomic<bool> has_changed_{false};
};

// The mapped files that one evaluation read. All but `is_sound` is under the graph lock.
struct FileReads : Counted {
  std::vector<Ref<const MappedFile>> files;
  bool is_finished = false;
  // Set once the files were found unchanged after the evaluation, whose results then hold for good.
  std::atomic<bool> is_sound{false};
};

}  // namespace lazulite
