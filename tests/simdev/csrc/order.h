// Orders in which a GPU might run a graph's kernels, chosen to make a missing dependency show.
#pragma once

#include <random>

#include "kernel.h"

namespace sim {

// The nodes that touch memory which a later node touches too without waiting for them, where one of the two writes.
// It goes by first and last byte, so interleaved views count as well. That only changes the order.
inline std::vector<int> racing_nodes(const std::vector<Node>& nodes) {
  std::map<c10::StreamId, int> lanes;
  for (const Node& node : nodes) lanes.try_emplace(node.stream, lanes.size());
  if (lanes.size() == 1) return {};

  struct Access {
    const char* end;
    int node;
    int lane;
    bool written;
  };
  std::multimap<const char*, Access> accesses;
  // For each node, the last node of each stream that has finished when it has.
  std::vector<std::vector<int>> clocks(nodes.size(), std::vector<int>(lanes.size(), -1));
  for (int index = 0; index < std::ssize(nodes); ++index) {
    const Node& node = nodes[index];
    for (int earlier : node.after)
      for (size_t lane = 0; lane < lanes.size(); ++lane)
        clocks[index][lane] = std::max(clocks[index][lane], clocks[earlier][lane]);
    clocks[index][lanes[node.stream]] = index;
    if (!node.kernel) continue;
    for (const auto& [view, address, written] : node.kernel->operands()) {
      int64_t extent = 1;
      for (int64_t dim = 0; dim < view.dim(); ++dim) extent += (view.size(dim) - 1) * view.stride(dim);
      const auto* start = static_cast<const char*>(view.const_data_ptr());
      accesses.insert({start, {start + extent * view.itemsize(), index, lanes[node.stream], written}});
    }
  }

  std::vector<char> races(nodes.size());
  for (auto one = accesses.begin(); one != accesses.end(); ++one) {
    for (auto other = std::next(one); other != accesses.end() && other->first < one->second.end; ++other) {
      const Access *early = &one->second, *late = &other->second;
      if (early->node > late->node) std::swap(early, late);
      if ((early->written || late->written) && clocks[late->node][early->lane] < early->node) races[early->node] = true;
    }
  }
  std::vector<int> racing;
  for (int index = 0; index < std::ssize(nodes); ++index)
    if (races[index]) racing.push_back(index);
  return racing;
}

// A random order that depends only on `turn`. Racing nodes run only when no other can, and each in turn runs last
// of those, so that every replay loses at least one race if there is any.
inline std::vector<int> adversarial_order(const std::vector<Node>& nodes, const std::vector<int>& racing, size_t turn) {
  std::vector<int> delay(nodes.size()), unmet(nodes.size()), order;
  for (int index : racing) delay[index] = 1;
  if (!racing.empty()) delay[racing[turn % racing.size()]] = 2;
  std::vector<std::vector<int>> followers(nodes.size());
  for (int index = 0; index < std::ssize(nodes); ++index) {
    unmet[index] = nodes[index].after.size();
    for (int earlier : nodes[index].after) followers[earlier].push_back(index);
  }

  std::mt19937 random(turn);
  std::multimap<int64_t, int> ready{{0, 0}};
  while (!ready.empty()) {
    const int index = ready.extract(ready.begin()).mapped();
    if (nodes[index].kernel) order.push_back(index);
    for (int follower : followers[index])
      if (--unmet[follower] == 0) ready.insert({(int64_t{delay[follower]} << 32) + random(), follower});
  }
  return order;
}

}  // namespace sim
