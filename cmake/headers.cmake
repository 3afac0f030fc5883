# Without jobs and the xeus kernel, xspawn needs only headers. They are downloaded, unless
# XSPAWN_HEADERS names a folder that has them.

set(XSPAWN_HEADERS "" CACHE PATH "A folder with the headers of fmt, nlohmann_json, CLI11 and xxHash")
set(XSPAWN_ARCHIVES https://github.com CACHE STRING "Where those are downloaded from otherwise")

include(FetchContent)
function(download project commit folder)
    get_filename_component(name ${project} NAME)
    FetchContent_Declare(${name} URL ${XSPAWN_ARCHIVES}/${project}/archive/${commit}.tar.gz
                         DOWNLOAD_EXTRACT_TIMESTAMP ON SOURCE_SUBDIR nothing-to-build)
    FetchContent_MakeAvailable(${name})
    FetchContent_GetProperties(${name} SOURCE_DIR source)
    include_directories(SYSTEM ${source}/${folder})
endfunction()

if(XSPAWN_HEADERS)
    include_directories(SYSTEM ${XSPAWN_HEADERS})
else()
    download(fmtlib/fmt 1be298e1bd68957e4cd352e1f676f00e07dcfb57 include) # 12.2.0
    download(nlohmann/json 9cca280a4d0ccf0c08f47a99aa71d1b0e52f8d03 single_include) # 3.11.3
    download(CLIUtils/CLI11 cbd58a3696887b34c70949aef21a71735a0c2ad5 include) # 2.7.2
    download(Cyan4973/xxHash bbb27a5efb85b92a0486cf361a8635715a53f6ba .) # 0.8.2
endif()
add_compile_definitions(FMT_HEADER_ONLY XXH_INLINE_ALL)
if(NOT CMAKE_CROSSCOMPILING)
    find_package(pybind11 3 REQUIRED)
endif()
