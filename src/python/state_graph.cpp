#include "python/state_graph.hpp"

#include "python/state_digest.hpp"

#include <algorithm>

namespace xspawn::python {
namespace {

// The target is borrowed, and is None if it has been freed.
PyObject* target_of(const py::object& weak) {
    PyObject* target = reinterpret_cast<PyWeakReference*>(weak.ptr())->wr_object;
    return Py_REFCNT(target) > 0 ? target : Py_None;
}

} // namespace

std::size_t parent_list::size() const {
    if (m_first == nullptr) {
        return 0;
    }
    return m_rest ? m_rest->size() + 1 : 1;
}

void parent_list::add(state_holder* holder) {
    if (m_first == nullptr) {
        m_first = holder;
    } else if ((*this)[size() - 1] != holder) {
        if (!m_rest) {
            m_rest = std::make_unique<std::vector<state_holder*>>();
        }
        m_rest->push_back(holder);
    }
}

void parent_list::remove(const state_holder* holder) {
    if (m_rest) {
        std::erase(*m_rest, holder);
    }
    if (m_first != holder) {
        return;
    }
    m_first = nullptr;
    if (m_rest && !m_rest->empty()) {
        m_first = m_rest->front();
        m_rest->erase(m_rest->begin());
    }
}

bool state_node::was_freed() const {
    return weak && target_of(weak) == Py_None;
}

bool state_node::is(PyObject* object) const {
    if (object != address || may_be_freed) {
        return false;
    }
    return weak ? !was_freed() : digest == digest_of(object);
}

void state_holder::read(PyObject* container, std::vector<held>& content) const {
    if (is_of_nature) {
        content.clear();
    } else {
        read_content(how, container, content);
    }
    if (is_of_nature || (how == access::slot && PyFunction_Check(container))) {
        add_nature(container, content);
    }
}

bool state_holder::is_of_instance() const {
    return how == access::attribute && !is_by_thread && !owner->is_root && !owner->is_code;
}

identity::identity(const identity& other) : m_word(other.m_word) {
    Py_XINCREF(plain_key());
}

identity::identity(identity&& other) noexcept : m_word(std::exchange(other.m_word, 0)) {}

identity& identity::operator=(identity other) noexcept {
    std::swap(m_word, other.m_word);
    return *this;
}

identity::~identity() {
    Py_XDECREF(plain_key());
}

identity identity::of_node(state_node* node) {
    return identity(reinterpret_cast<std::uintptr_t>(node) | static_cast<unsigned>(tag::node));
}

identity identity::of_plain_key(PyObject* key) {
    return identity(reinterpret_cast<std::uintptr_t>(Py_XNewRef(key)));
}

identity identity::of_digest(PyObject* value) {
    return identity((digest_of(value) & ~tag_mask) | static_cast<unsigned>(tag::digest));
}

identity identity::of_value(PyObject* value) {
    const bool is_kept = value == nullptr || is_plain_key(value) || PyCode_Check(value);
    return is_kept ? of_plain_key(value) : of_digest(value);
}

PyObject* identity::plain_key() const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the word is a tagged pointer.
    return kind() == tag::plain_key ? reinterpret_cast<PyObject*>(m_word) : nullptr;
}

state_node* identity::node() const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the word is a tagged pointer.
    return kind() == tag::node ? reinterpret_cast<state_node*>(m_word & ~tag_mask) : nullptr;
}

bool identity::matches(PyObject* object) const {
    if (object == nullptr || m_word == 0) {
        return object == nullptr && m_word == 0;
    }
    if (kind() == tag::node) {
        return node()->is(object);
    }
    return plain_key() == object || lookup() == of_digest(object).m_word;
}

py::object identity::object() const {
    const state_node* recorded = node();
    if (recorded != nullptr && recorded->weak && !recorded->was_freed()) {
        return py::reinterpret_borrow<py::object>(recorded->address);
    }
    return py::reinterpret_borrow<py::object>(plain_key());
}

std::uint64_t identity::lookup() const {
    if (kind() == tag::node) {
        return reinterpret_cast<std::uintptr_t>(node()->address);
    }
    return plain_key() != nullptr ? of_digest(plain_key()).m_word : m_word;
}

std::array<std::uint64_t, 2> identity::lookups(PyObject* object) {
    return {reinterpret_cast<std::uintptr_t>(object), of_digest(object).m_word};
}

entry_index::entry_index(const std::vector<state_entry>& entries, bool has_keys)
    : m_entries(entries), m_has_keys(has_keys) {}

const identity& entry_index::identity_at(std::size_t position) const {
    return m_has_keys ? m_entries[position].key : m_entries[position].value;
}

std::optional<std::size_t> entry_index::find(const held& live, std::size_t expected) {
    PyObject* wanted = m_has_keys ? live.key : live.value;
    if (expected < m_entries.size() && identity_at(expected).matches(wanted)) {
        return expected;
    }
    if (m_positions.empty()) {
        for (std::size_t position = 0; position < m_entries.size(); ++position) {
            m_positions.emplace(identity_at(position).lookup(), position);
        }
    }
    for (const std::uint64_t lookup : identity::lookups(wanted)) {
        const auto found = m_positions.find(lookup);
        if (found != m_positions.end() && identity_at(found->second).matches(wanted)) {
            return found->second;
        }
    }
    return std::nullopt;
}

bool holds_exactly(const std::vector<state_entry>& entries, const std::vector<held>& live) {
    return std::ranges::equal(entries, live, [](const state_entry& entry, const held& now) {
        return entry.key.matches(now.key) && entry.value.matches(now.value);
    });
}

} // namespace xspawn::python
