#include "runtime/launch.h"

#include <chrono>
#include <map>
#include <optional>

#include "runtime/file_watch.h"
#include "runtime/raw_bools.h"

namespace lazulite {
namespace {

std::optional<std::map<std::string, ProfileRow>> profile;
// The seconds of all timed launches, by which a host node tells those that ran inside it.
double timed_seconds = 0;

void run(Backend& backend, const Program& program, std::span<const Call> calls) {
  if (calls.size() > 1) return backend.run_together(calls);
  if (involves_raw_bools(calls[0])) return launch_with_raw_bools(backend, program, calls[0]);
  if (program.code.empty()) return backend.run(calls[0]);
  backend.run(program, calls[0]);
}

int64_t bytes_touched(const Call& call) {
  if (primitive(call.op).kind == Primitive::View) return 0;
  int64_t bytes = 0;
  for (const Tensor* input : call.inputs) bytes += input->bytes();
  for (const Tensor* output : call.outputs) bytes += output->bytes();
  return bytes;
}

[[gnu::noinline]] void run_timed(Backend& backend, const Program& program,
                                 std::span<const Call> calls) {
  const auto start = std::chrono::steady_clock::now();
  const double before = timed_seconds;
  run(backend, program, calls);
  backend.synchronize();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const double inside = timed_seconds - before;
  timed_seconds = before + elapsed.count();
  // A host node may have stopped it.
  if (!profile) return;
  ProfileRow& row = (*profile)[launch_name(calls[0].op, program)];
  row.calls += calls.size();
  row.seconds += elapsed.count() - inside;
  if (inside > 0) return;  // Those launches have counted the bytes.
  for (const Call& call : calls) row.bytes += bytes_touched(call);
}

void run_watched(Device device, const Program& program, std::span<const Call> calls) {
  FileWatch& watch = FileWatch::current();
  bool reads_a_file = false;
  for (const Call& call : calls) reads_a_file |= watch.note_inputs(call);
  (profile ? run_timed : run)(backend_for(device), program, calls);
  if (!reads_a_file) return;
  for (const Call& call : calls) watch.mark_outputs(device, call);
}

}  // namespace

void launch(Device device, const Program& program, const Call& call) {
  run_watched(device, program, {&call, 1});
}

void launch_together(Device device, std::span<const Call> calls) { run_watched(device, {}, calls); }

std::string launch_name(Op op, const Program& program) {
  std::string name;
  for (const Program::Instruction& instruction : program.code) {
    name.append(name.empty() ? "" : "+").append(name_of(instruction.op));
  }
  return name.empty() ? name_of(op) : name;
}

void start_profile() {
  if (profile) fail<std::runtime_error>("profile", "A profile is already being taken.");
  profile.emplace();
}

std::vector<ProfileRow> stop_profile() {
  std::vector<ProfileRow> rows;
  if (!profile) return rows;
  for (auto& [name, row] : *profile) rows.emplace_back(std::move(row)).name = name;
  profile.reset();
  return rows;
}

}  // namespace lazulite
