"""The Lightning adapter: the notebook launchers of Trainer and Fabric start clean ranks.

Lightning itself would fork. The strategies that would run the script again get such a launcher too.

Read against Lightning 2.6.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from xspawn._adapters import lightning_runs, lightning_stops
from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import assign, wraps
from xspawn._ranks import call, results
from xspawn._workers import popen

if TYPE_CHECKING:
    from xspawn._adapters.library_types import Launcher, PredictionLoop, Strategy, Trainer


def _run(index: int, uid: str) -> None:
    function, args, _ = call.received(uid)
    function(index, *args)


class _ResultFile:
    """A stand-in for the queue that carries rank 0's result.

    Lightning reads the queue when the ranks have ended. By then a tensor in it could not be
    received, and a large value would have blocked its sender.
    """

    def __init__(self) -> None:
        self._path = Path(roles.current.workspace["folder"], f"result-{os.urandom(8).hex()}")

    def put(self, value: object) -> None:
        self._path.write_bytes(results.dump_value(value))

    def get(self) -> object:
        data = self._path.read_bytes()
        self._path.unlink()
        return results.load_value(data, 0)


class _Multiprocessing:
    """A stand-in for torch.multiprocessing, which would put the ranks' tensors in shared memory.

    Lightning takes a module's weights out of shared memory again, but nothing else.
    """

    def __init__(self, real: ModuleType) -> None:
        self._real = real

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def get_context(self, method: str) -> object:
        return SimpleNamespace(SimpleQueue=_ResultFile)

    def start_processes(
        self, function: Callable[..., object], args: tuple[object, ...] = (), **options: object
    ) -> object:
        with call.SendableCall(function, args, {}) as sent:
            how = popen.StartOptions("process", sent.take_snapshot(), {})
        with popen.starting_as(how):
            return self._real.start_processes(_run, (sent.uid,), **options)


@needs("mp", _MultiProcessingLauncher="launch is_interactive_compatible ()._start_method")
def adapt_launcher(library: ModuleType) -> None:
    launcher_type = library._MultiProcessingLauncher
    assign(library, "mp", _Multiprocessing(library.mp))
    assign(launcher_type, "is_interactive_compatible", True)

    @wraps(launcher_type, "launch")
    def _(
        original: Callable[..., object], launcher: "Launcher", *args: object, **kwargs: object
    ) -> object:
        # The method is set in the launcher itself, so that it prepares its ranks as it does under
        # spawn.
        launcher._start_method = "spawn"
        return original(launcher, *args, **kwargs)


@needs(Strategy="launcher ()._launcher")
def adapt_strategy(library: ModuleType) -> None:
    """Give the spawning launcher to strategies that start their ranks by running the script.

    These are ddp, fsdp, deepspeed and ModelParallelStrategy.
    """
    package, getter = library.__name__.removesuffix(".strategy"), library.Strategy.launcher.fget

    def launcher(strategy: "Strategy") -> object:
        found = getter(strategy)
        scripts = sys.modules.get(f"{package}.launchers.subprocess_script")
        if not (scripts and type(found) is scripts._SubprocessScriptLauncher):
            return found
        if not roles.is_for_notebook() or found.cluster_environment.creates_processes_externally:
            return found
        spawning = importlib.import_module(f"{package}.launchers.multiprocessing")
        strategy._launcher = spawning._MultiProcessingLauncher(strategy)
        setattr(strategy._launcher, lightning_runs.IN_PLACE_OF_SCRIPT, True)
        return strategy._launcher

    assign(library.Strategy, "launcher", property(launcher))


def _no_weights() -> dict[str, object]:
    """Stand in for a module's `state_dict` method."""
    return {}


def _stands_for_script(trainer: "Trainer") -> bool:
    """Tell whether the trainer's launcher has replaced one that would run the script again."""
    return hasattr(trainer.strategy.launcher, lightning_runs.IN_PLACE_OF_SCRIPT)


@needs(
    _MultiProcessingLauncher="_wrapping_function _collect_rank_zero_results "
    "_recover_results_in_main_process"
)
def adapt_results(library: ModuleType) -> None:
    """Bring rank 0's state back to the notebook.

    A script's own process is rank 0, so after `fit` it has all that rank 0 has.
    """
    launcher_type = library._MultiProcessingLauncher

    @wraps(launcher_type, "_wrapping_function")
    def _(
        original: Callable[..., object],
        launcher: object,
        rank: int,
        trainer: "Trainer | None",
        function: Callable[..., object],
        *rest: object,
    ) -> object:
        if trainer is None or not hasattr(launcher, lightning_runs.IN_PLACE_OF_SCRIPT):
            return original(launcher, rank, trainer, function, *rest)

        def run(*args: object, **kwargs: object) -> object:
            lightning_runs.begin(trainer, rank)
            work = functools.partial(function, *args, **kwargs)
            return lightning_stops.run_in_rank(launcher, trainer, rank, work)

        return original(launcher, rank, trainer, run, *rest)

    @wraps(launcher_type, "_collect_rank_zero_results")
    def _(
        original: Callable[..., Any], launcher: object, trainer: "Trainer", returned: object
    ) -> object:
        if not hasattr(launcher, lightning_runs.IN_PLACE_OF_SCRIPT):
            return original(launcher, trainer, returned)
        state = lightning_runs.collect(trainer)
        # Lightning would take a sharded model's weights from rank 0 alone.
        trainer.lightning_module.state_dict = _no_weights
        output = original(launcher, trainer, returned)
        if output is not None:
            output.extra["xspawn"] = state
        return output

    @wraps(launcher_type, "_recover_results_in_main_process")
    def _(
        original: Callable[..., object], launcher: "Launcher", output: Any, trainer: "Trainer"
    ) -> None:
        original(launcher, output, trainer)
        if "xspawn" in output.extra:
            lightning_runs.recover(trainer, output.extra["xspawn"])
            launcher._already_fit = False


@needs("_call_configure_model")
def adapt_configuring(call: ModuleType) -> None:
    @wraps(call, "_call_configure_model")
    def _(original: Callable[..., object], trainer: "Trainer") -> None:
        with lightning_runs.configuring(trainer.lightning_module):
            original(trainer)


@needs("_call_and_handle_interrupt _call_callback_hooks _interrupt")
def adapt_stopping(call: ModuleType) -> None:
    @wraps(call, "_call_and_handle_interrupt")
    def _(
        original: Callable[..., object], trainer: "Trainer", *args: object, **kwargs: object
    ) -> object:
        run = functools.partial(original, trainer, *args, **kwargs)
        if trainer.state.fn == "fit" and _stands_for_script(trainer) and trainer.num_nodes == 1:
            return lightning_stops.fit_until_stopped(trainer, run)
        return run()

    @wraps(call, "_call_callback_hooks")
    def _(
        original: Callable[..., object], trainer: object, hook: str, *args: object, **kwargs: object
    ) -> object:
        if hook == "on_train_batch_start":
            lightning_stops.before_batch()
        return original(trainer, hook, *args, **kwargs)


@needs(_PredictionLoop="return_predictions ()._return_predictions")
def adapt_predictions(library: ModuleType) -> None:
    """Return predictions from spawned ranks, as a script would have them. Lightning gives none."""
    usual = library._PredictionLoop.return_predictions

    def choose(loop: "PredictionLoop", is_wanted: bool | None) -> None:
        if _stands_for_script(loop.trainer):
            loop._return_predictions = is_wanted is None or is_wanted
        else:
            usual.fset(loop, is_wanted)

    assign(library._PredictionLoop, "return_predictions", property(usual.fget, choose))


@needs("MPIEnvironment.detect")
def adapt_mpi(library: ModuleType) -> None:
    @wraps(library.MPIEnvironment, "detect")
    def _(original: Callable[..., object]) -> object:
        # Asking starts MPI in this process, and only an MPI launcher can make the answer yes.
        signs = "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"
        return any(name in os.environ for name in signs) and original()
