#include "base/digest.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <random>

namespace xspawn {

std::string digest(std::string_view data) {
    const auto hash = XXH3_128bits(data.data(), data.size());
    return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string sample_digest(std::string_view data) {
    constexpr std::size_t pieces = 64;
    constexpr std::size_t piece_size = 64;
    const auto step = std::max(data.size() / pieces, piece_size);
    std::string sample;
    for (std::size_t at = 0; at < data.size(); at += step) {
        sample += data.substr(at, piece_size);
    }
    return digest(sample);
}

std::string random_id() {
    std::random_device source;
    return fmt::format("{:08x}{:08x}{:08x}{:08x}", source(), source(), source(), source());
}

} // namespace xspawn
