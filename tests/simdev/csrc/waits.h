// Nothing here ever waits, so this counts the times that a CUDA host would have.
#pragma once

#include <map>
#include <mutex>
#include <string>

namespace sim {

class HostWaits {
 public:
  // Never destroyed: a tensor may still be read while the process exits.
  static HostWaits& get() {
    static auto* instance = new HostWaits;
    return *instance;
  }

  void add(const std::string& cause) {
    std::lock_guard lock(mutex_);
    ++counts_[cause];
  }

  void clear() {
    std::lock_guard lock(mutex_);
    counts_.clear();
  }

  // A line for each cause: its count, a space, and its name.
  std::string report() {
    std::lock_guard lock(mutex_);
    std::string lines;
    for (const auto& [cause, count] : counts_) lines += std::to_string(count) + " " + cause + "\n";
    return lines;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, int64_t> counts_;
};

}  // namespace sim
