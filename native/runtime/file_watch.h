#pragma once

#include "runtime/backend.h"

// Keeps the bytes of an overwritten file from reaching a result. A file is checked when an
// evaluation first reads it, and again at the end. Until it passes, what derives from it is in
// doubt.
namespace lazulite {

// Watches over one evaluation. Hold the graph lock.
class FileWatch {
 public:
  FileWatch();
  ~FileWatch();
  FileWatch(const FileWatch&) = delete;

  static FileWatch& current();

  // Whether the call reads a mapped file, or a result in doubt. Throws if that file has changed.
  bool note_inputs(const Call& call);
  // For such a call, once it has run.
  void mark_outputs(Device device, const Call& call);

 private:
  void note(const Ref<const MappedFile>& file);

  FileWatch* const outer_;
  Ref<FileReads> reads_;
  bool used_gpu_ = false;
};

// Throws if the block is the pages of a file that has changed, or may derive from its new bytes.
// Wait for the GPU first.
void require_sound(const Storage& storage);

}  // namespace lazulite
