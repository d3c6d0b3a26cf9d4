#include "kernels/elements_cpu.h"
#include "kernels/merge.h"

namespace kvdepot::kernels {

void RunMerge(const MergePlan& plan) {
  for (uint32_t token = 0; token < plan.tokens; ++token) {
    for (uint32_t head = 0; head < plan.heads; ++head) {
      const MergeWeights weights(plan.first.log_sum_exp.FloatAt(token, head),
                                 plan.second.log_sum_exp.FloatAt(token, head));
      for (uint32_t i = 0; i < plan.dim; ++i) {
        const float first = ReadElement(plan.element, plan.first.values.At(token, head, i));
        const float second = ReadElement(plan.element, plan.second.values.At(token, head, i));
        WriteElement(
            plan.element,
            weights.Blend(weights.first_empty ? 0 : first, weights.second_empty ? 0 : second),
            plan.output.values.At(token, head, i));
      }
      if (plan.output.log_sum_exp.data != nullptr) {
        plan.output.log_sum_exp.FloatAt(token, head) = weights.log_sum_exp;
      }
    }
  }
}

}  // namespace kvdepot::kernels
