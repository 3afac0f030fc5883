// By way of jupyter_client: xspawn/_programs/kernel_link.py is the other side.

#include "cli/exact_json.hpp"
#include "cli/kernel_link.hpp"
#include "os/files.hpp"
#include "os/folder.hpp"
#include "os/program.hpp"

#include <thread>

namespace xspawn::cli {
namespace {

using namespace std::chrono_literals;

class python_link final : public kernel_link {
public:
    explicit python_link(const installation& own) {
        const auto log = os::open_to_append(m_folder.path() / "log");
        // As its stdin, which a virtual environment's launcher passes on.
        os::command command{
            {own.python, "-P", "-m", "xspawn._programs.kernel_link", m_folder.path().string()},
            os::own_environment(),
            {m_ends.far.get(), log.get(), log.get()}};
        std::ranges::copy(own.kernel("{connection_file}"), std::back_inserter(command.arguments));
        m_process = std::make_unique<os::child>(command);
        m_ends.far.close();
    }

    void send(const std::string& id, const std::string& type, const json& content) override {
        os::deliver(m_ends.near.get(), json::array({id, type, content}).dump());
    }

    std::optional<message> receive() override {
        os::packet packet;
        if (!os::wait_readable(m_ends.near.get(), 50ms)) {
            return std::nullopt;
        }
        if (!os::collect(m_ends.near.get(), packet)) {
            std::this_thread::sleep_for(5ms); // It is ending.
            return std::nullopt;
        }
        auto fields = parse_exactly(packet.data);
        return message{fields.at(0), fields.at(1), fields.at(2), std::move(fields.at(3))};
    }

    void interrupt() override { send("", "interrupt", {}); }

    std::optional<std::string> ending() override {
        return m_process->exit_code()
                   ? std::optional("ended\n" + os::read_file(m_folder.path() / "log"))
                   : std::nullopt;
    }

private:
    os::private_folder m_folder{os::temporary_root()};
    os::socket_ends m_ends = os::make_packet_sockets();
    std::unique_ptr<os::child> m_process;
};

} // namespace

std::unique_ptr<kernel_link> kernel_link::start(const installation& own) {
    return std::make_unique<python_link>(own);
}

} // namespace xspawn::cli
