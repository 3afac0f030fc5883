// Prompts on the stdin channel, without a wait: the caller asks, then looks for the answer until
// it has come. So a signal is never missed, and a prompt that was given up takes no later answer.
//
// Callers take turns: the GIL sees to that.
#pragma once

#include <xeus/xserver.hpp>

#include <map>
#include <optional>

namespace xspawn::kernel {

class prompter {
public:
    void connect(xeus::xserver& server);
    // `request` is an input_request.
    void ask(xeus::xmessage request);
    // The answer to the request with this id, if it has come.
    std::optional<std::string> answer(const std::string& id);

private:
    bool exchange(xeus::xmessage request);
    void collect();

    xeus::xserver* m_server = nullptr;
    std::string m_latest;
    std::map<std::string, std::string> m_answers;
};

} // namespace xspawn::kernel
