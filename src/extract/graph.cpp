#include "extract/graph.hpp"

#include <algorithm>

namespace xspawn::extract {

reach_graph::node reach_graph::add(node from) {
    const node added = m_nodes.size();
    m_nodes.at(from).leads_to.push_back(added);
    m_nodes.push_back({from, {}});
    return added;
}

void reach_graph::link(node from, node to) {
    m_nodes.at(from).leads_to.push_back(to);
}

std::optional<reach_graph::node> reach_graph::next() {
    return m_next < m_nodes.size() ? std::optional(m_next++) : std::nullopt;
}

std::vector<reach_graph::node> reach_graph::load_order() const {
    std::vector<node> order;
    std::vector<bool> seen(m_nodes.size());
    std::vector<std::pair<node, std::size_t>> path{{root, 0}};
    seen[root] = true;
    while (!path.empty()) {
        auto& [current, edge] = path.back();
        if (edge == m_nodes[current].leads_to.size()) {
            order.push_back(current);
            path.pop_back();
        } else if (const node to = m_nodes[current].leads_to[edge++]; !seen.at(to)) {
            seen[to] = true;
            path.emplace_back(to, 0);
        }
    }
    order.pop_back();
    return order;
}

std::vector<reach_graph::node> reach_graph::chain(node to) const {
    std::vector<node> way;
    for (; to != root; to = m_nodes.at(to).first_from) {
        way.push_back(to);
    }
    std::ranges::reverse(way);
    return way;
}

} // namespace xspawn::extract
