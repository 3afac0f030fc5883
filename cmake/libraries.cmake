# Finds what xspawn links on Linux. Sets base_libraries, cli_libraries, zmq_libraries and
# xeus_libraries, and makes XSPAWN_KERNEL true or false.

if(XSPAWN_SELF_CONTAINED)
    # The unwinder stays the system's: exceptions pass between our two modules.
    add_compile_options(-ffunction-sections -fdata-sections)
    add_link_options(-static-libstdc++ LINKER:--exclude-libs,ALL,--gc-sections,--as-needed)
endif()

# An archive in any folder comes before a shared library in an earlier one.
function(find_linked variable name)
    if(XSPAWN_SELF_CONTAINED)
        find_library(${variable} NAMES lib${name}.a ${name} ${ARGN})
    else()
        find_library(${variable} ${name} ${ARGN})
    endif()
endfunction()

find_package(nlohmann_json 3.11 QUIET)
find_package(fmt 9 QUIET)
find_package(CLI11 2.6 QUIET)
find_package(pybind11 3 QUIET)
find_linked(XXHASH_LIBRARY xxhash)
find_linked(ZMQ_LIBRARY zmq)
find_path(CPPZMQ_FOLDER zmq_addon.hpp)

set(missing "")
macro(need found name)
    if(NOT ${found})
        list(APPEND missing "${name}")
    endif()
endmacro()
need(nlohmann_json_FOUND "nlohmann_json>=3.11")
need(fmt_FOUND "fmt>=9")
need(CLI11_FOUND "cli11>=2.6")
need(pybind11_FOUND "pybind11>=3")
need(XXHASH_LIBRARY xxhash)
need(ZMQ_LIBRARY zeromq)
need(CPPZMQ_FOLDER cppzmq)
if(missing)
    list(JOIN missing ", " missing)
    message(FATAL_ERROR "xspawn cannot be built from source here. It lacks these C++ libraries:\n"
                        "  ${missing}\n"
                        "Install one of xspawn's wheels, which needs none of them, or get them "
                        "from conda-forge under those names. See docs/install.md.")
endif()
include_directories(SYSTEM ${CPPZMQ_FOLDER})

if(XSPAWN_KERNEL STREQUAL "AUTO")
    find_package(xeus-python 0.18.3 EXACT QUIET)
    set(XSPAWN_KERNEL ${xeus-python_FOUND})
    if(NOT XSPAWN_KERNEL)
        message(WARNING "Building without the xeus kernel, which needs xeus-python 0.18.3. "
                        "\"Python (xspawn)\" will be ipykernel with the extension.")
    endif()
elseif(XSPAWN_KERNEL)
    find_package(xeus-python 0.18.3 EXACT REQUIRED)
endif()

set(base_libraries nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})
set(cli_libraries CLI11::CLI11)
if(NOT XSPAWN_SELF_CONTAINED)
    list(APPEND base_libraries fmt::fmt)
    set(zmq_libraries ${ZMQ_LIBRARY})
    if(XSPAWN_KERNEL)
        find_linked(CRYPTO_LIBRARY crypto REQUIRED) # xeus-zmq needs it too.
        set(xeus_libraries xeus-python ${CRYPTO_LIBRARY})
    endif()
    return()
endif()

list(APPEND base_libraries fmt::fmt-header-only)
find_linked(SODIUM_LIBRARY sodium REQUIRED)
set(zmq_libraries ${ZMQ_LIBRARY} ${SODIUM_LIBRARY} rt)
if(XSPAWN_KERNEL)
    # Its archive holds pybind11 2, which would take the place of our pybind11 3 in the link.
    get_target_property(original xeus-python-static LOCATION)
    execute_process(COMMAND ${CMAKE_NM} --format=just-symbols ${original}
                    OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "_Z[^\n]*pybind11[^\n]*" symbols "${symbols}")
    list(REMOVE_DUPLICATES symbols)
    list(TRANSFORM symbols REPLACE "(.+)" "\\1 \\1_xpy\n")
    file(WRITE ${PROJECT_BINARY_DIR}/renames ${symbols})
    set(renamed ${PROJECT_BINARY_DIR}/libxeus-python-renamed.a)
    execute_process(COMMAND ${CMAKE_OBJCOPY} --redefine-syms=${PROJECT_BINARY_DIR}/renames
                            ${original} ${renamed} COMMAND_ERROR_IS_FATAL ANY)
    set(xeus_libraries ${renamed})
    foreach(name xeus-zmq xeus crypto uuid)
        find_linked(${name}_file ${name} REQUIRED)
        list(APPEND xeus_libraries ${${name}_file})
    endforeach()
endif()
