"""The guard that keeps the check from repeating a side effect, and notices chance in it.

The guard sees what goes through Python, on every system. `_core.confine` also stops native code.
"""

import logging
import os
import random
import sys
import tempfile
from types import FrameType
from typing import IO, Any

from xspawn._base import imports

_Seed = int | float | str | bytes | bytearray | None
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# These audit events are refused. Each key says what its events do.
_REFUSED = {
    "changes files": """os.remove os.rename os.rmdir os.mkdir os.link os.symlink os.truncate
        os.chmod os.chown os.utime os.setxattr os.removexattr os.chdir""",
    "makes a connection": """socket.connect socket.bind socket.sendto socket.sendmsg
        socket.getaddrinfo socket.gethostbyname socket.gethostbyaddr sqlite3.connect
        syslog.syslog""",
    "starts other work": """subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn
        os.spawn os.startfile _winapi.CreateProcess os.kill os.killpg webbrowser.open""",
    "asks for input": "builtins.input",
}
_EFFECTS = {event: effect for effect, events in _REFUSED.items() for event in events.split()}


def _is_library_importing() -> bool:
    """Tell whether the innermost module whose body is running is an installed one."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and not imports.is_users(frame.f_globals)


def _open_nowhere(handler: logging.FileHandler) -> IO[str]:
    return open(os.devnull, "w", encoding="utf-8")


def generator_states() -> dict[str, object]:
    """Return the states of the global random generators, as values that can be compared."""
    states: dict[str, object] = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        name, key, *rest = numpy.random.get_state()
        states["numpy"] = name, key.tobytes(), *rest
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().tolist()
        if torch.cuda.is_initialized():
            states["torch.cuda"] = torch.cuda.get_rng_state().tolist()
    return states


class Guard:
    """A watch on the statements between `begin` and `end`.

    Making one changes this process for good, since an audit hook cannot be removed.
    """

    def __init__(self) -> None:
        self.effect = ""  # This names the side effect that the running statement has tried to have.
        self.chance = ""  # This says why the statement may give another result when it runs again.
        self.files_read: list[str] = []
        self._is_watching = False
        self._is_random_seeded = False
        self._states: dict[str, object] = {}
        tempfile.gettempdir()  # This writes a file at its first call, so call it before the hook.
        sys.addaudithook(self._audit)
        self._watch_entropy()
        # A script is to log where the notebook does, and the check is to log nowhere.
        logging.FileHandler._open = _open_nowhere  # type: ignore[assignment,method-assign]

    def _watch_entropy(self) -> None:
        """Patch the sources of entropy, to notice a generator that is made without a seed."""
        urandom, seed = os.urandom, random.Random.seed
        global_seed, set_state = random.seed, random.setstate

        def noted_urandom(size: int) -> bytes:
            self._note_chance()
            return urandom(size)

        def noted_seed(generator: random.Random, a: _Seed = None, version: int = 2) -> None:
            if a is None:
                self._note_chance()
            seed(generator, a, version)

        def noted_global_seed(a: _Seed = None, version: int = 2) -> None:
            self._is_random_seeded = a is not None
            global_seed(a, version)

        def noted_set_state(state: tuple[object, ...]) -> None:
            self._is_random_seeded = True
            set_state(state)

        os.urandom = noted_urandom
        vars(random)["_urandom"] = noted_urandom  # `random` has imported the function by name.
        random.Random.seed = noted_seed  # type: ignore[assignment,method-assign]
        random.seed, random.setstate = noted_global_seed, noted_set_state

    def _note_chance(self) -> None:
        if self._is_watching and not _is_library_importing():
            self.chance = "makes random numbers with no seed"

    def _effect_of(self, event: str, args: tuple[Any, ...]) -> str:
        """Return the side effect of an audit event, or "". Note the files that are read."""
        if event == "open" and not isinstance(args[0], int):
            path = os.fsdecode(args[0])
            if args[2] & _WRITING:
                # A temporary file that has no name is opened by its folder.
                return "" if path == os.devnull or os.path.isdir(path) else "writes a file"
            is_code = path.endswith((".py", ".pyc")) or path.startswith(("/proc", "/sys", "/dev"))
            is_users_data = not is_code and imports.is_local_file(os.path.abspath(path))
            if is_users_data and not _is_library_importing():
                self.files_read.append(path)
        if event == "os.mkdir" and os.path.isdir(args[0]):
            return ""
        if event == "sqlite3.connect" and args[0] == ":memory:":
            return ""
        return _EFFECTS.get(event, "")

    def _audit(self, event: str, args: tuple[object, ...]) -> None:
        if not self._is_watching or not (event == "open" or event in _EFFECTS):
            return
        if (effect := self._effect_of(event, args)) and not _is_library_importing():
            self.effect = effect
            raise PermissionError(f"export's check does not run what {effect}")

    def _is_seeded(self, generator: str) -> bool:
        if generator == "numpy":  # Seeding drops the generator's first seed sequence.
            return sys.modules["numpy"].random.get_bit_generator().seed_seq is None
        if generator in ("torch", "torch.cuda"):  # Without a seed, torch chooses a longer one.
            return bool(sys.modules[generator].initial_seed() < 2**32)
        return self._is_random_seeded

    def begin(self) -> None:
        self.effect, self.chance, self.files_read = "", "", []
        self._states = generator_states()
        self._is_watching = True

    def end(self) -> None:
        self._is_watching = False
        for name, state in generator_states().items():
            if self._states.get(name, state) != state and not self._is_seeded(name):
                self.chance = f"draws {name}'s random numbers, which had no seed"
