// Autocast by CUDA's own lists of operators, so that dtypes come out as they would on a GPU.
#pragma once

#include <ATen/Operators.h>
#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace sim {

// torch's macros expect the library to be called `m`.
inline void register_autocast_policies(torch::Library& m) {
#define LOWER_PRECISION(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FLOAT32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FLOAT32_UNLESS_GIVEN(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define WIDEST_INPUT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(LOWER_PRECISION)
  AT_FORALL_FP32(FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT32_UNLESS_GIVEN)
  AT_FORALL_PROMOTE(WIDEST_INPUT)
#undef LOWER_PRECISION
#undef FLOAT32
#undef FLOAT32_UNLESS_GIVEN
#undef WIDEST_INPUT
}

}  // namespace sim
