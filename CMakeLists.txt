cmake_minimum_required(VERSION 3.24)

# The version is stated once, in pyproject.toml.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(xspawn VERSION ${version} LANGUAGES CXX)

set(XSPAWN_KERNEL ON CACHE STRING "Build the kernel: ON, OFF, or AUTO for where xeus-python is")
option(XSPAWN_SELF_CONTAINED "Link libraries statically, as for a manylinux wheel" OFF)
option(XSPAWN_PORTABLE "On Linux, build what macOS gets" OFF)
option(XSPAWN_TESTS "Build the C++ tests" OFF)

include(cmake/platform.cmake)
if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
# Every kind of install gets the code that is tested and measured.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_MESSAGE NEVER)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
add_compile_definitions(XSPAWN_VERSION="${PROJECT_VERSION}")

if(CMAKE_CROSSCOMPILING)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
else()
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

function(ask_python variable expression)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import os, sys, sysconfig; print(${expression})"
                    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE
                    COMMAND_ERROR_IS_FATAL ANY)
    set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

# The state tracker and the debugger read the interpreter's own structures, under the GIL.
if(NOT CMAKE_CROSSCOMPILING)
    ask_python(is_free_threaded "bool(sysconfig.get_config_var('Py_GIL_DISABLED'))")
    if(Python_VERSION VERSION_GREATER_EQUAL 3.15 OR is_free_threaded)
        message(FATAL_ERROR "xspawn supports CPython 3.11 to 3.14, and no free-threaded build. "
                            "${Python_EXECUTABLE} is Python ${Python_VERSION}"
                            " (free-threaded: ${is_free_threaded}).")
    endif()
endif()

# The interpreter's environment has the libraries and takes the install, activated or not.
ask_python(python_base "sys.base_prefix")
ask_python(python_prefix "sysconfig.get_path('data')")
ask_python(python_site "os.path.relpath(*map(sysconfig.get_path, ['platlib', 'data']))")
list(APPEND CMAKE_PREFIX_PATH "${python_base}")
if(CMAKE_INSTALL_PREFIX_INITIALIZED_TO_DEFAULT)
    set_property(CACHE CMAKE_INSTALL_PREFIX PROPERTY VALUE "${python_prefix}")
endif()
set(XSPAWN_PACKAGE_DIR "${python_site}/xspawn"
    CACHE STRING "Where the Python package goes, below the install prefix")

find_package(Threads REQUIRED)
if(has_jobs)
    include(cmake/libraries.cmake)
else()
    include(cmake/headers.cmake)
endif()

if(SKBUILD)
    set(package_dir xspawn)
    set(data_dir ${SKBUILD_DATA_DIR}/share)
else()
    set(package_dir ${XSPAWN_PACKAGE_DIR})
    set(data_dir share)
endif()

# Every binary is in the package, and looks for libraries first in the prefix that it ends up in.
if(has_jobs AND NOT XSPAWN_SELF_CONTAINED)
    file(RELATIVE_PATH to_libraries /${XSPAWN_PACKAGE_DIR} /lib)
    set(CMAKE_INSTALL_RPATH "$ORIGIN/${to_libraries}")
    set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
endif()

# One library for each folder.
function(xspawn_library name)
    file(GLOB sources CONFIGURE_DEPENDS src/${name}/*.cpp ${${name}_sources})
    list(FILTER sources EXCLUDE REGEX "(_main|/(${left_out}))\\.cpp$")
    add_library(xspawn_${name} STATIC ${sources})
    target_include_directories(xspawn_${name} PUBLIC src)
    target_link_libraries(xspawn_${name} PUBLIC ${ARGN})
    # clang-tidy, which reads the Linux build, cannot use GCC's precompiled headers.
    if(NOT has_jobs AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT name STREQUAL "os")
        if(name STREQUAL "base")
            target_precompile_headers(xspawn_base PRIVATE
                                      <chrono> <fmt/format.h> <nlohmann/json.hpp>)
        else()
            target_precompile_headers(xspawn_${name} REUSE_FROM xspawn_base)
        endif()
    endif()
endfunction()

xspawn_library(os Threads::Threads ${os_libraries})
xspawn_library(base xspawn_os ${base_libraries})
xspawn_library(extract xspawn_base)
xspawn_library(diagnose xspawn_extract)
xspawn_library(workers xspawn_diagnose)
xspawn_library(relay xspawn_workers)
xspawn_library(ranks xspawn_relay)
xspawn_library(jobs xspawn_ranks ${zmq_libraries})
xspawn_library(cli xspawn_jobs ${cli_libraries})

if(has_jobs)
    add_executable(xspawn-job src/jobs/job_main.cpp)
    target_link_libraries(xspawn-job PRIVATE xspawn_jobs)
    install(TARGETS xspawn-job DESTINATION ${package_dir})
endif()

add_executable(xspawn-command src/cli/xspawn_main.cpp)
target_link_libraries(xspawn-command PRIVATE xspawn_cli)

add_executable(xspawn-guardian src/workers/guardian_main.cpp)
target_link_libraries(xspawn-guardian PRIVATE xspawn_workers)

file(GLOB binding_sources CONFIGURE_DEPENDS src/python/*.cpp)
list(FILTER binding_sources EXCLUDE REGEX "/(${left_out})\\.cpp$")
if(CMAKE_CROSSCOMPILING)
    add_cross_module(_core ${binding_sources})
else()
    pybind11_add_module(_core NO_EXTRAS ${binding_sources})
endif()
target_link_libraries(_core PRIVATE xspawn_jobs)

install(TARGETS _core xspawn-command xspawn-guardian DESTINATION ${package_dir})
install(DIRECTORY src/python/xspawn/ DESTINATION ${package_dir} PATTERN __pycache__ EXCLUDE)

if(XSPAWN_KERNEL)
    file(GLOB kernel_sources CONFIGURE_DEPENDS kernel/*.cpp)
    pybind11_add_module(_xeus NO_EXTRAS ${kernel_sources})
    target_link_libraries(_xeus PRIVATE xspawn_relay ${xeus_libraries} ${zmq_libraries})
    if(XSPAWN_SELF_CONTAINED)
        # The kernel stands in front of four functions; see kernel/interpose.hpp, dates.cpp and
        # welcome.cpp.
        target_compile_definitions(_xeus PRIVATE XSPAWN_SELF_CONTAINED)
        target_include_directories(_xeus SYSTEM PRIVATE
            $<TARGET_PROPERTY:xeus,INTERFACE_INCLUDE_DIRECTORIES>)
        target_link_options(_xeus PRIVATE
            LINKER:--wrap=zmq_socket,--wrap=zmq_msg_recv,--allow-multiple-definition)
    endif()
    install(TARGETS _xeus DESTINATION ${package_dir})
endif()

# pip writes a wheel's two programs, from pyproject.toml.
function(xspawn_program name entry)
    configure_file(share/bin/program.in bin/${name} @ONLY)
    install(PROGRAMS ${PROJECT_BINARY_DIR}/bin/${name} DESTINATION bin)
endfunction()

# The kernelspec is written at the install, which may name another prefix. A wheel cannot know its
# prefix, so there the path starts from the kernelspec's own folder.
if(SKBUILD)
    install(CODE [[set(XSPAWN_PREFIX "{resource_dir}/../../../..")]])
else()
    install(CODE [[get_filename_component(XSPAWN_PREFIX "${CMAKE_INSTALL_PREFIX}" ABSOLUTE)]])
    xspawn_program(xspawn xspawn.__main__)
    xspawn_program(xspawn-kernel xspawn._programs.kernel)
endif()
set(spec ${PROJECT_SOURCE_DIR}/share/jupyter/kernels/xspawn)
if(WIN32) # Its scripts have no fixed place. Jupyter reads "python" as its own interpreter.
    install(CODE [=[set(XSPAWN_COMMAND [["python", "-c", "import sys; sys.flags.safe_path or sys.path.pop(0); from xspawn._programs.kernel import main; main()"]])]=])
else()
    install(CODE [[set(XSPAWN_COMMAND "\"${XSPAWN_PREFIX}/bin/xspawn-kernel\"")]])
endif()
install(CODE "configure_file([[${spec}/kernel.json.in]] [[${PROJECT_BINARY_DIR}/kernel.json]] @ONLY)")
install(FILES ${PROJECT_BINARY_DIR}/kernel.json ${spec}/logo-svg.svg
        DESTINATION ${data_dir}/jupyter/kernels/xspawn)
install(FILES ${spec}/logo-svg.svg DESTINATION ${package_dir}) # For `xspawn register`.

if(XSPAWN_LICENSES) # Of what a self-contained wheel holds.
    install(DIRECTORY ${XSPAWN_LICENSES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses/bundled)
endif()

if(XSPAWN_TESTS)
    find_package(GTest REQUIRED)
    file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
    add_executable(xspawn-tests ${test_sources})
    target_link_libraries(xspawn-tests PRIVATE xspawn_cli GTest::gmock_main)
    target_compile_definitions(xspawn-tests PRIVATE
                               XSPAWN_GUARDIAN="$<TARGET_FILE:xspawn-guardian>")
    add_dependencies(xspawn-tests xspawn-guardian)
endif()
