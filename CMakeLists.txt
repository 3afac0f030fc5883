cmake_minimum_required(VERSION 3.24)
project(xspawn VERSION 0.1.0 LANGUAGES CXX)

option(XSPAWN_KERNEL "Build the Jupyter kernel, which needs xeus" ON)
option(XSPAWN_TESTS "Build the C++ tests" OFF)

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

find_package(Threads REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(fmt REQUIRED)
find_package(cppzmq REQUIRED)
find_package(CLI11 REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.Embed)
find_package(pybind11 REQUIRED)

set(XSPAWN_PACKAGE_DIR
    "lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages/xspawn"
    CACHE STRING "Where the Python package goes, below the install prefix")

# One library for each folder. A folder may use only those that it lists.
function(xspawn_library name)
    file(GLOB sources CONFIGURE_DEPENDS src/${name}/*.cpp)
    list(FILTER sources EXCLUDE REGEX "_main\\.cpp$")
    add_library(xspawn_${name} STATIC ${sources})
    target_include_directories(xspawn_${name} PUBLIC src)
    target_link_libraries(xspawn_${name} PUBLIC ${ARGN})
endfunction()

xspawn_library(os Threads::Threads ${CMAKE_DL_LIBS})
xspawn_library(extract xspawn_os fmt::fmt nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})
xspawn_library(diagnose xspawn_extract)
xspawn_library(supervise xspawn_diagnose)
xspawn_library(relay xspawn_supervise)
xspawn_library(launch xspawn_relay cppzmq)
xspawn_library(cli xspawn_launch CLI11::CLI11)

add_executable(xspawn-job src/launch/job_main.cpp)
target_link_libraries(xspawn-job PRIVATE xspawn_launch)

add_executable(xspawn src/cli/xspawn_main.cpp)
target_link_libraries(xspawn PRIVATE xspawn_cli)
# The command finds the package and the interpreter from the prefix that it is installed in.
target_compile_definitions(xspawn_cli PRIVATE
    XSPAWN_PACKAGE_DIR="${XSPAWN_PACKAGE_DIR}"
    XSPAWN_PYTHON_NAME="python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
install(TARGETS xspawn DESTINATION bin)

add_executable(xspawn-guardian src/supervise/guardian_main.cpp)
target_link_libraries(xspawn-guardian PRIVATE xspawn_supervise)

file(GLOB binding_sources CONFIGURE_DEPENDS src/python/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${binding_sources})
target_link_libraries(_core PRIVATE xspawn_launch)

install(TARGETS _core xspawn-guardian xspawn-job DESTINATION ${XSPAWN_PACKAGE_DIR})
install(DIRECTORY src/python/xspawn/ DESTINATION ${XSPAWN_PACKAGE_DIR}
        PATTERN __pycache__ EXCLUDE)

if(XSPAWN_KERNEL)
    find_package(xeus-python 0.18.3 EXACT REQUIRED)
    file(GLOB kernel_sources CONFIGURE_DEPENDS kernel/*.cpp)
    add_executable(xspawn-kernel ${kernel_sources})
    target_link_libraries(xspawn-kernel PRIVATE xspawn_relay xeus-python cppzmq pybind11::embed)
    target_compile_definitions(xspawn-kernel PRIVATE XSPAWN_BUILD_PYTHON="${Python_EXECUTABLE}")

    set(XSPAWN_KERNEL_DIR share/jupyter/kernels/xspawn)
    set(XSPAWN_KERNEL_PATH "${CMAKE_INSTALL_PREFIX}/bin/xspawn-kernel")
    configure_file(${XSPAWN_KERNEL_DIR}/kernel.json.in kernel.json @ONLY)
    install(TARGETS xspawn-kernel DESTINATION bin)
    install(FILES kernel/shell.py DESTINATION ${XSPAWN_PACKAGE_DIR} RENAME _shell.py)
    install(FILES ${PROJECT_BINARY_DIR}/kernel.json ${XSPAWN_KERNEL_DIR}/logo-svg.svg
            DESTINATION ${XSPAWN_KERNEL_DIR})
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
