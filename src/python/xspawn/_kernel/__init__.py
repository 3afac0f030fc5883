"""The part of the kernel that handles live objects. kernel/interpreter.cpp drives it."""
