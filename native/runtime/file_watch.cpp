#include "runtime/file_watch.h"

#include <algorithm>

#include "graph/lock.h"

namespace lazulite {
namespace {

FileWatch* innermost = nullptr;

bool is_in_doubt(const Storage& storage) {
  return storage.reads && !storage.reads->is_sound.load(std::memory_order_acquire);
}

void mark_sound(FileReads& reads) {
  reads.is_sound.store(true, std::memory_order_release);
  reads.files.clear();
}

// False for a view of memory that others hold, which keeps the marks that it has.
bool owns_memory(const Call& call, const Tensor& output) {
  if (output.storage->file) return false;
  if (output.storage->use_count() == 1) return true;
  uint32_t holders = 1;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    holders += call.is_expendable(i) && call.input(i).storage == output.storage;
  }
  holders += output.storage->gpu_holds;
  return output.storage->use_count() <= holders;
}

}  // namespace

FileWatch::FileWatch() : outer_(std::exchange(innermost, this)) {}

FileWatch::~FileWatch() {
  innermost = outer_;
  if (!reads_) return;
  reads_->is_finished = true;
  // The GPU may still be reading, so its results stay in doubt until they are asked for.
  const auto has_changed = [](const auto& file) { return file->has_changed(); };
  if (!used_gpu_ && std::ranges::none_of(reads_->files, has_changed)) mark_sound(*reads_);
}

FileWatch& FileWatch::current() { return *innermost; }

void FileWatch::note(const Ref<const MappedFile>& file) {
  if (!reads_) reads_ = Ref(new FileReads);
  if (std::ranges::find(reads_->files, file) != reads_->files.end()) return;
  file->require_unchanged();
  reads_->files.push_back(file);
}

bool FileWatch::note_inputs(const Call& call) {
  bool reads_a_file = false;
  for (const Tensor* input : call.inputs) {
    const Storage& storage = *input->storage;
    if (!storage.file && !is_in_doubt(storage)) continue;
    reads_a_file = true;
    if (storage.file) {
      note(storage.file);
    } else if (storage.reads != reads_) {
      for (const Ref<const MappedFile>& file : storage.reads->files) note(file);
    }
  }
  return reads_a_file;
}

void FileWatch::mark_outputs(Device device, const Call& call) {
  used_gpu_ |= device.type != DeviceType::cpu;
  for (const Tensor* output : call.outputs) {
    Ref<FileReads>& reads = output->storage->reads;
    if (reads != reads_ && owns_memory(call, *output)) reads = reads_;
  }
}

void require_sound(const Storage& storage) {
  if (storage.file) storage.file->require_unchanged();
  if (!is_in_doubt(storage)) return;
  const GraphLock lock;
  for (const Ref<const MappedFile>& file : storage.reads->files) file->require_unchanged();
  if (storage.reads->is_finished) mark_sound(*storage.reads);
}

}  // namespace lazulite
