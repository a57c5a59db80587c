#include "cpu/attention_forward.h"

namespace lazulite::cpu {

void attention(const Call& call) {
  using namespace attending;
  Tensor& result = call.output();
  result.allocate();
  if (result.size() == 0) return;
  dispatch_real(result.dtype, [&]<typename T>() {
    const DenseProblem<T> problem(call, with_contiguous_features(call.input(1)),
                                  with_contiguous_features(call.input(2)));
    Forward<T, DenseProblem<T>>(problem, result).run();
  });
}

}  // namespace lazulite::cpu
