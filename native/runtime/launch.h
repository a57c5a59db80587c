#pragma once

#include <string>
#include <vector>

#include "runtime/backend.h"

namespace lazulite {

// Runs the program, or the call's own op if the program is empty. Only an evaluation may call it.
void launch(Device device, const Program& program, const Call& call);

// The same for what `Backend::run_together` takes.
void launch_together(Device device, std::span<const Call> calls);

// The op's name, or those of a program's ops joined by "+".
std::string launch_name(Op op, const Program& program);

struct ProfileRow {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;
  // Of the inputs and the outputs; views count none.
  int64_t bytes = 0;
};

// Between the two, every launch on any thread is timed. Hold the graph lock.
void start_profile();
std::vector<ProfileRow> stop_profile();

}  // namespace lazulite
