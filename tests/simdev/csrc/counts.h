// How much work the host has issued.
#pragma once

#include <atomic>
#include <cstdint>

namespace sim::counts {

inline std::atomic<int64_t> launches{0};
inline std::atomic<int64_t> replays{0};
inline std::atomic<int64_t> captures{0};

}  // namespace sim::counts
