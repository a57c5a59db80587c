#include "cpu/instruction_set.h"

#include <atomic>

#if defined(LAZULITE_HAS_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(LAZULITE_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "base/errors.h"

namespace lazulite::cpu {

// An extension serves only the dense or the quantized products, and borrows the other loops.
#define EXTENDED_SET(name, base, dense, quantized)                 \
  namespace name {                                                 \
  LAZULITE_DECLARE_LOOPS                                           \
  constinit const InstructionSet kSet{#name,                       \
                                      base::kElementwiseLoops,     \
                                      base::kReductionLoops,       \
                                      dense::kMatrixLoops,         \
                                      base::kRowLoops,             \
                                      base::kAttentionLoops,       \
                                      base::kRecurrenceLoops,      \
                                      quantized::kQuantizedLoops}; \
  }
#define INSTRUCTION_SET(name) EXTENDED_SET(name, name, name, name)

INSTRUCTION_SET(portable)
#ifdef LAZULITE_HAS_X86
INSTRUCTION_SET(avx2)
#endif
#ifdef LAZULITE_HAS_AVX512
INSTRUCTION_SET(avx512)
EXTENDED_SET(avx512_vnni, avx512, avx512, avx512_vnni)
EXTENDED_SET(avx512_bf16, avx512, avx512_bf16, avx512_vnni)
#endif
#ifdef LAZULITE_HAS_NEON
INSTRUCTION_SET(neon)
EXTENDED_SET(neon_dotprod, neon, neon, neon_dotprod)
#endif

namespace {

#ifdef LAZULITE_HAS_NEON
bool has_dot_products() {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}
#endif

// Best first.
std::vector<const InstructionSet*> supported() {
  std::vector<const InstructionSet*> sets;
#ifdef LAZULITE_HAS_X86
  __builtin_cpu_init();
#ifdef LAZULITE_HAS_AVX512
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      // The gain from the bfloat16 instruction has been measured only on AMD's cores.
      if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"))
        sets.push_back(&avx512_bf16::kSet);
      sets.push_back(&avx512_vnni::kSet);
    }
    sets.push_back(&avx512::kSet);
  }
#endif
  // Every CPU with these two has F16C as well, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2::kSet);
#endif
#ifdef LAZULITE_HAS_NEON
  if (has_dot_products()) sets.push_back(&neon_dotprod::kSet);
  sets.push_back(&neon::kSet);
#endif
  sets.push_back(&portable::kSet);
  return sets;
}

std::atomic<const InstructionSet*> selected{supported().front()};

}  // namespace

const InstructionSet& loops() { return *selected.load(std::memory_order_relaxed); }

std::vector<std::string> available_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet* set : supported()) names.push_back(set->name);
  return names;
}

void select_instruction_set(std::string_view name) {
  std::string choices;
  for (const InstructionSet* set : supported()) {
    if (set->name == name) return selected.store(set);
    choices.append(choices.empty() ? "" : " or ").append(set->name);
  }
  fail("instruction_set", "This CPU has no instruction set '", name, "'. Choose ", choices, ".");
}

}  // namespace lazulite::cpu
