"""The module may leave only Python's and the system's names undefined: it is linked so that a
function of ours which no file defines would show only when it is loaded."""

import struct
import sys
import zipfile

ARM64, SYMBOL_TABLE, LOADS_LIBRARY, FIRST_LIBRARY = 0x0100000C, 0x2, 0xC, 1


def text_at(binary, offset):
    return binary[offset : binary.index(0, offset)].decode()


def check(binary):
    magic, processor, _, _, count = struct.unpack_from("<5I", binary)
    assert (magic, processor) == (0xFEEDFACF, ARM64)
    at, unbound, libraries = 32, [], []
    for _ in range(count):
        kind, size, first, second, third = struct.unpack_from("<5I", binary, at)
        if kind == LOADS_LIBRARY:
            libraries.append(text_at(binary, at + first))
        if kind == SYMBOL_TABLE:
            for name, sort, _, notes, _ in struct.iter_unpack(
                "<IBBHQ", binary[first:][: 16 * second]
            ):
                if sort == 1 and notes >> 8 != FIRST_LIBRARY:
                    unbound.append(text_at(binary, third + name))
        at += size
    assert libraries == ["/usr/lib/libSystem.B.dylib"], libraries
    assert [name for name in unbound if not name.lstrip("_").startswith("Py")] == []
    return len(unbound)


with zipfile.ZipFile(sys.argv[1]) as wheel:
    assert check(wheel.read("xspawn/_core.so")) > 100
    assert [check(wheel.read(f"xspawn/xspawn-{name}")) for name in ("command", "guardian")] == [
        0,
        0,
    ]
print(f"{sys.argv[1]}: all is linked")
