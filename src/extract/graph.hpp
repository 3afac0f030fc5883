// The graph from a hand-over to all that it reaches.
// The caller drives the search, since only it can look inside live objects: it takes the next()
// node, and reports what that one leads to with reach(). Nothing here recurses.
#pragma once

#include <optional>
#include <vector>

namespace xspawn::extract {

class reach_graph {
public:
    using node = std::size_t;
    static constexpr node root = 0;

    // Adds a node that `from` leads to.
    node add(node from);
    // Notes another way to a node that is already there.
    void link(node from, node to);
    // Each added node once, the nearest to the root first.
    std::optional<node> next();

    // Every node after those that it leads to, as far as cycles allow.
    std::vector<node> load_order() const;
    // A shortest way from the root to `to`, without the root.
    std::vector<node> chain(node to) const;

private:
    struct entry {
        node first_from = root;
        std::vector<node> leads_to;
    };
    std::vector<entry> m_nodes{1};
    node m_next = 1;
};

} // namespace xspawn::extract
