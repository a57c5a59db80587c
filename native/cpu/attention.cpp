#include "cpu/attention_forward.h"
#include "cpu/self_attention.h"

namespace lazulite::cpu {

void attention(const Call& call) {
  using namespace attending;
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 0) return;
  if (is_short_self_attention(call)) return short_self_attention(call);
  dispatch_real(result.dtype, [&]<typename T>() {
    const DenseProblem<T> problem(call, with_contiguous_features(call.input(1)),
                                  with_contiguous_features(call.input(2)));
    Forward<T, DenseProblem<T>>(problem, result).run();
  });
}

}  // namespace lazulite::cpu
