# Chooses the files of src/os/. Sets has_jobs, os_sources, os_libraries and left_out.

set(has_jobs OFF)
set(os_libraries ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT XSPAWN_PORTABLE)
    set(has_jobs ON)
    set(os_sources posix/* linux/*)
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(os_sources posix/* portable/* fallback/* linux/survey)
elseif(APPLE)
    set(os_sources posix/* portable/* fallback/* darwin/*)
    set_source_files_properties(src/os/posix/stack.cpp PROPERTIES
        COMPILE_DEFINITIONS "_XOPEN_SOURCE=700;_DARWIN_C_SOURCE"
        COMPILE_OPTIONS -Wno-deprecated-declarations)
elseif(MINGW)
    set(os_sources windows/* fallback/*)
    set(os_libraries ntdll ws2_32)
    add_compile_definitions(_WIN32_WINNT=0x0A00)
    add_link_options(-static -s)
elseif(WIN32)
    message(FATAL_ERROR "On Windows, install one of xspawn's wheels: it is not built with MSVC.")
else()
    message(FATAL_ERROR "src/os/ has no port to ${CMAKE_SYSTEM_NAME}.")
endif()
list(TRANSFORM os_sources REPLACE "(.+)" "src/os/\\1.cpp")

# What needs ZeroMQ or a fork, or stands in for that.
if(has_jobs)
    set(left_out "no_supervisor|link_python|no_fork_hooks")
else()
    set(left_out "agent|agent_table|channel|engine_run|rank_process|supervisor|link_zmq|fork_hooks")
    set(XSPAWN_KERNEL OFF)
endif()

# For an interpreter that cannot run here.
function(add_cross_module name)
    add_library(${name} MODULE ${ARGN})
    target_include_directories(${name} SYSTEM PRIVATE ${XSPAWN_PYTHON_HEADERS})
    if(WIN32)
        set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .pyd)
        target_link_libraries(${name} PRIVATE ${XSPAWN_PYTHON_LIBRARY})
    else() # zig makes no bundles, and Python loads a library just as well.
        set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared PARENT_SCOPE)
        set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .so)
        target_link_options(${name} PRIVATE LINKER:-undefined,dynamic_lookup)
    endif()
endfunction()
