"""The files beside a script, and its lines that load them."""

from xspawn._notebook.scripts import closures, values
from xspawn._notebook.scripts.header import Header

_UNPICKLER = '''\
class {name}({pickle}.Unpickler):
    """Finds the notebook's classes and functions in this file."""

    def find_class(self, module, name):
        if module != "__main__":
            return super().find_class(module, name)
        first, *rest = name.split(".")
        return {functools}.reduce(getattr, rest, globals()[first])'''
# torch.load accepts objects of these modules with `weights_only`.
_OF_WEIGHTS = {"torch", "torch._utils", "torch.storage", "collections", "builtins"}


class SavedFiles:
    """The files of one script, by name."""

    def __init__(self, folder: str, header: Header) -> None:
        self.contents: dict[str, bytes] = {}
        self._folder, self._header = folder, header
        # These are the script's names for the files' folder and its unpickler, once it needs them.
        self.constant = self._unpickler = ""
        self._has_closures = False

    def add(self, stem: str, saved: values.Saved) -> str:
        """Add a file, and return the expression that loads it."""
        name_of = self._header.name_of
        while (file := stem + saved.suffix).lower() in map(str.lower, self.contents):
            stem += "_"
        self.contents[file] = saved.data
        self.constant = self.constant or self._header.unused("SAVED")
        path = f'{self.constant} / "{file}"'
        self._has_closures |= closures.FINDER in saved.definitions
        if saved.definitions and not self._unpickler:
            self._unpickler = self._header.unused("Unpickler")
        if saved.form == "torch":
            return self._by_torch(path, saved)
        if saved.definitions:
            return f"{self._unpickler}({name_of('io')}.BytesIO(({path}).read_bytes())).load()"
        if saved.form == "pickle":
            return f"{name_of('pickle')}.loads(({path}).read_bytes())"
        loader = "load" if saved.form == "numpy" else "read_pickle"
        return f"{name_of(saved.form)}.{loader}({path})"

    def _by_torch(self, path: str, saved: values.Saved) -> str:
        load = f"{self._header.name_of('torch')}.load"
        if not saved.definitions:
            option = "" if saved.modules <= _OF_WEIGHTS else ", weights_only=False"
            return f"{load}({path}{option})"
        module = self._header.name_of("types", "SimpleNamespace")
        module += f"(__name__=__name__, Unpickler={self._unpickler})"
        return f"{load}(\n    {path},\n    pickle_module={module},\n    weights_only=False,\n)"

    def preamble(self) -> list[str]:
        """Return the blocks of code that the loading expressions need before them."""
        blocks, name_of = [], self._header.name_of
        if self.constant:
            here = f"{name_of('pathlib', 'Path')}(__file__)"
            blocks.append(f"{self.constant} = {here}.with_name({values.quoted(self._folder)})")
        if self._unpickler:
            names = {each: name_of(each) for each in ("pickle", "functools")}
            blocks.append(_UNPICKLER.format(name=self._unpickler, **names))
        if self._has_closures:
            blocks.append(closures.FINDER_TEXT)
        return blocks
