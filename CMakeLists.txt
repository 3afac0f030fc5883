cmake_minimum_required(VERSION 3.24)
project(xspawn VERSION 0.1.0 LANGUAGES CXX)

set(XSPAWN_KERNEL ON CACHE STRING "Build the kernel: ON, OFF, or AUTO for where xeus-python is")
option(XSPAWN_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    message(FATAL_ERROR "xspawn runs only on Linux: src/os/ has no port to ${CMAKE_SYSTEM_NAME}.")
endif()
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
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_INSTALL_MESSAGE NEVER)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
add_compile_definitions(XSPAWN_VERSION="${PROJECT_VERSION}")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.Embed)

function(ask_python variable expression)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import os, sys, sysconfig; print(${expression})"
                    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE
                    COMMAND_ERROR_IS_FATAL ANY)
    set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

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
find_package(nlohmann_json REQUIRED)
find_package(fmt REQUIRED)
find_package(cppzmq REQUIRED)
find_package(CLI11 REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_package(pybind11 REQUIRED)

if(XSPAWN_KERNEL STREQUAL "AUTO")
    find_package(xeus-python 0.18.3 EXACT QUIET)
    set(XSPAWN_KERNEL ${xeus-python_FOUND})
    if(NOT XSPAWN_KERNEL)
        message(WARNING "Building without the kernel, which needs xeus-python 0.18.3. "
                        "Use %load_ext xspawn in ipykernel.")
    endif()
endif()

# A wheel keeps the three apart, and pip lays them out below a prefix as the other branch does.
if(SKBUILD)
    set(package_dir xspawn)
    set(program_dir ${SKBUILD_SCRIPTS_DIR})
    set(data_dir ${SKBUILD_DATA_DIR}/share)
else()
    set(package_dir ${XSPAWN_PACKAGE_DIR})
    set(program_dir bin)
    set(data_dir share)
endif()

# A binary looks for libraries first in the prefix that it ends up in, in the folder `place`.
function(xspawn_install place destination)
    file(RELATIVE_PATH to_libraries /${place} /lib)
    set_target_properties(${ARGN} PROPERTIES INSTALL_RPATH "$ORIGIN/${to_libraries}")
    install(TARGETS ${ARGN} DESTINATION ${destination})
endfunction()

# One library for each folder.
function(xspawn_library name)
    file(GLOB sources CONFIGURE_DEPENDS src/${name}/*.cpp)
    list(FILTER sources EXCLUDE REGEX "_main\\.cpp$")
    add_library(xspawn_${name} STATIC ${sources})
    target_include_directories(xspawn_${name} PUBLIC src)
    target_link_libraries(xspawn_${name} PUBLIC ${ARGN})
endfunction()

xspawn_library(os Threads::Threads ${CMAKE_DL_LIBS})
xspawn_library(base xspawn_os fmt::fmt nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})
xspawn_library(extract xspawn_base)
xspawn_library(diagnose xspawn_extract)
xspawn_library(workers xspawn_diagnose)
xspawn_library(relay xspawn_workers)
xspawn_library(ranks xspawn_relay)
xspawn_library(jobs xspawn_ranks cppzmq)
xspawn_library(cli xspawn_jobs CLI11::CLI11)

add_executable(xspawn-job src/jobs/job_main.cpp)
target_link_libraries(xspawn-job PRIVATE xspawn_jobs)

add_executable(xspawn src/cli/xspawn_main.cpp)
target_link_libraries(xspawn PRIVATE xspawn_cli)
# The command finds the package and the interpreter from the prefix that it is installed in.
target_compile_definitions(xspawn_cli PRIVATE
    XSPAWN_PACKAGE_DIR="${XSPAWN_PACKAGE_DIR}"
    XSPAWN_PYTHON_NAME="python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
xspawn_install(bin ${program_dir} xspawn)

add_executable(xspawn-guardian src/workers/guardian_main.cpp)
target_link_libraries(xspawn-guardian PRIVATE xspawn_workers)

file(GLOB binding_sources CONFIGURE_DEPENDS src/python/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${binding_sources})
target_link_libraries(_core PRIVATE xspawn_jobs)

xspawn_install(${XSPAWN_PACKAGE_DIR} ${package_dir} _core xspawn-guardian xspawn-job)
install(DIRECTORY src/python/xspawn/ DESTINATION ${package_dir} PATTERN __pycache__ EXCLUDE)

if(XSPAWN_KERNEL)
    find_package(xeus-python 0.18.3 EXACT REQUIRED)
    file(GLOB kernel_sources CONFIGURE_DEPENDS kernel/*.cpp)
    add_executable(xspawn-kernel ${kernel_sources})
    target_link_libraries(xspawn-kernel PRIVATE xspawn_relay xeus-python cppzmq pybind11::embed)
    target_compile_definitions(xspawn-kernel PRIVATE XSPAWN_BUILD_PYTHON="${Python_EXECUTABLE}")

    xspawn_install(bin ${program_dir} xspawn-kernel)
    install(FILES kernel/shell.py DESTINATION ${package_dir} RENAME _shell.py)

    # The kernelspec is written at the install, which may name another prefix. A wheel cannot know
    # its prefix, so there the path starts from the kernelspec's own folder.
    if(SKBUILD)
        install(CODE [[set(XSPAWN_PREFIX "{resource_dir}/../../../..")]])
    else()
        install(CODE [[get_filename_component(XSPAWN_PREFIX "${CMAKE_INSTALL_PREFIX}" ABSOLUTE)]])
    endif()
    set(spec ${PROJECT_SOURCE_DIR}/share/jupyter/kernels/xspawn)
    install(CODE "configure_file([[${spec}/kernel.json.in]] [[${PROJECT_BINARY_DIR}/kernel.json]] @ONLY)")
    install(FILES ${PROJECT_BINARY_DIR}/kernel.json ${spec}/logo-svg.svg
            DESTINATION ${data_dir}/jupyter/kernels/xspawn)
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
