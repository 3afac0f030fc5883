"""The intake of a map's items, which lists them and leaves out those with earlier results."""

import functools
import os
import shutil
from collections.abc import Callable, Iterable, Sequence

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._maps import items, recipe, uses
from xspawn._maps.identity import ItemIdentifier
from xspawn._maps.inside.worker import title_of
from xspawn._maps.plan import MapPlan
from xspawn._ranks import result_classes, results
from xspawn._ranks.item_results import ItemResults
from xspawn._workers import metrics

_MOST_CHANGES_NAMED = 5
_HAS_DRAWN = (
    "xspawn: the items of the last map named {name!r} drew from one stream of random numbers, so "
    "the missing ones would repeat their numbers. All are computed again, and the earlier results "
    "are kept. To resume, give each item its own seed: np.random.default_rng(seed).\n"
)

# This pairs an item with a row of Job.metrics.
EarlierReport = tuple[metrics.ReportedItem, dict[str, float]]


def replay(reports: Iterable[EarlierReport]) -> None:
    """Record and draw what the reused items reported when they ran."""
    for item, row in reports:
        numbers = {name: value for name, value in row.items() if name not in metrics.OF_ITEMS_ROWS}
        roles.current.emit(metrics.event_for(numbers, row["time"], item, int(row["rank"])))


def _link_or_copy(source: str, target: str) -> None:
    if not os.path.exists(target):
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)


def _is_complete(job: _core.JobFolder) -> bool:
    table = _core.ItemTable(job.path)
    return table.has_total and set(ItemResults(table, None).states()) == {"succeeded"}


def _listed(changes: list[str]) -> str:
    named, more = changes[:_MOST_CHANGES_NAMED], len(changes) - _MOST_CHANGES_NAMED
    return "; ".join(named) + (f"; and {more} more" if more > 0 else "")


class Intake:
    """The items of one map, and the earlier results that can be reused for them.

    The constructor checks the items of a named map, and writes nothing. `enter` fills the folder.
    """

    def __init__(
        self,
        function: Callable[[object], object],
        given: Iterable[object],
        plan: MapPlan,
        name: str,
    ) -> None:
        self._function, self._plan, self._name = function, plan, name
        # This has, by index, the reused results that have been unpickled.
        self.loaded: dict[int, object] = {}
        self.earlier_reports: list[EarlierReport] = []
        self._recipe: recipe.Recipe | None = None
        self._earlier: list[_core.JobFolder] = []  # The results of these maps may be reused.
        # These are the changes since the latest reusable map, or else since the latest of this
        # name.
        self._changes: list[str] = []
        self._would_repeat_draws = False
        identifier = None
        if name:
            libraries = recipe.Libraries()
            self._recipe = recipe.of_map(function, plan, libraries)
            self._checker = uses.Checker(self._recipe, libraries)
            identifier = ItemIdentifier(libraries, self._recipe.of_items)
        self.feed: items.SequenceFeed | items.StreamFeed
        if (sequence := items.as_sequence(given)) is None:
            self.feed = items.StreamFeed(given, identifier)
        else:
            self.feed = items.SequenceFeed(sequence, identifier)
            if self._recipe:
                self.feed.packer.add_keys(sequence)
                self._recipe.item_keys = _core.digest(self.feed.packer.keys)

    def _find_earlier(self, own: recipe.Recipe, folder: str) -> None:
        """Find the earlier maps of this name whose results are valid, and note what changed."""
        usable: list[tuple[_core.JobFolder, recipe.Recipe]] = []
        for job in _core.jobs_named(self._name):
            theirs = recipe.read(job.path) if job.path != folder else None
            if theirs is None or (used := uses.read(job.path)) is None:
                continue
            if changes := own.changes_since(theirs) or self._checker.changes_since(theirs, used):
                if not usable:
                    self._changes = changes
            elif not any(use.kind == "draw" for use in used):
                usable.append((job, theirs))
            elif own.item_keys and own.item_keys == theirs.item_keys and _is_complete(job):
                # Results that share a stream of random numbers are reused either all or not at all.
                usable, self._would_repeat_draws = [(job, theirs)], False
                break
            else:
                self._would_repeat_draws = True
        for job, theirs in usable:
            self._earlier.append(job)
            self._changes = own.changes_in_items_since(theirs)
            own.take_over(theirs)

    def enter(self, folder: str, writer: _core.ItemWriter, keeps_loaded: bool) -> None:
        """Fill a new job's folder. With `keeps_loaded`, the reused results stay in memory."""
        feed, listing = self.feed, items.Listing(writer, self._function)
        self._folder, self._writer, self._keeps_loaded = folder, writer, keeps_loaded
        if isinstance(feed, items.SequenceFeed):
            assert isinstance(feed.items, Sequence)
            listing.write_all(feed.items)
        else:
            feed.list_in(listing)
        if self._recipe is None:
            return
        self._find_earlier(self._recipe, folder)
        uses.begin(uses.own_file(folder))
        self._recipe.write(folder)
        if not self._earlier:
            return
        for job in self._earlier:
            self._adopt(job.path)
        self._table = _core.ItemTable(writer)
        self._finding = functools.cache(result_classes.Finder(self._earlier[-1]))
        if isinstance(feed, items.SequenceFeed):
            feed.pending = self._find_missing(0)
            feed.reused = len(feed.items) - len(feed.pending)
        else:
            feed.find_missing = self._find_missing_in_stream

    def _adopt(self, earlier: str) -> None:
        """Link an earlier map's uses, results and classes into this map's folder."""
        for name, path in uses.files_to_hand_on(earlier).items():
            _link_or_copy(str(path), os.path.join(self._folder, uses.FOLDER, name))
        self._writer.adopt(earlier)
        source, own = (
            os.path.join(each, result_classes.DEFINITIONS) for each in (earlier, self._folder)
        )
        if os.path.isdir(source):
            shutil.copytree(source, own, copy_function=_link_or_copy, dirs_exist_ok=True)

    def _is_usable(self, index: int, payload: bytes) -> bool:
        """Tell whether an earlier result can still be unpickled. If not, it is computed again."""
        try:
            value = results.load(payload, self._finding)
        except Exception:
            return False
        if self._keeps_loaded:
            self.loaded[index] = value
        return True

    @functools.cached_property
    def _rows_by_origin(self) -> dict[tuple[str, int], list[dict[str, float]]]:
        """The earlier maps' metrics, by the job's id and the item's index there."""
        found: dict[tuple[str, int], list[dict[str, float]]] = {}
        for job in self._earlier:
            job_id = job.plan["id"]
            for row in _core.MetricsReader(job).read():
                if "item" in row:
                    found.setdefault((job_id, int(row["item"])), []).append(row)
        return found

    def _find_missing(self, first: int) -> list[int]:
        """Reuse the results of the items from `first` on, and return the indexes that have none."""
        packer = self.feed.packer
        missing = self._table.reuse(self._writer, packer, first, self._is_usable)
        if self._rows_by_origin:
            for index in sorted({*range(first, packer.count)} - {*missing}):
                origin = self._table.origin(packer, index)
                self._note_reports(index, self._rows_by_origin.get(origin, []) if origin else [])
        return missing

    def _note_reports(self, index: int, rows: list[dict[str, float]]) -> None:
        is_known = rows and isinstance(self.feed, items.SequenceFeed)
        title = title_of(index, self.feed.describe(index, b"") if is_known else "reused")
        run_id = os.path.basename(self._folder)
        for row in rows:
            item = metrics.ReportedItem(run_id, index, title, int(row.get("attempt", 0)))
            self.earlier_reports.append((item, row))

    def _find_missing_in_stream(self, first: int) -> list[int]:
        missing = self._find_missing(first)
        replay(self.earlier_reports)
        self.earlier_reports.clear()
        return missing

    def workers_needed(self) -> int:
        if isinstance(self.feed, items.SequenceFeed):
            return min(self._plan.workers, len(self.feed.pending))
        return max(1, min(self._plan.workers, self.feed.total or self._plan.workers))

    def announce(self) -> None:
        """Say what is reused, or why the earlier results are not."""
        feed = self.feed
        if self._earlier and isinstance(feed, items.SequenceFeed):
            self._say_reused()
        is_all_reused = isinstance(feed, items.SequenceFeed) and not feed.pending
        if self._would_repeat_draws and not self._earlier:
            notices.say(_HAS_DRAWN.format(name=self._name))
        elif self._changes and not is_all_reused:
            notices.say(
                f"xspawn: since the last map named {self._name!r}, {_listed(self._changes)}. "
                "What that concerns is computed again, and the earlier results are kept.\n"
            )

    def end_stream(self) -> None:
        """Say what was reused of a generator's items, which is known only at their end."""
        if isinstance(self.feed, items.StreamFeed):
            self.feed.find_missing = None  # The reference cycle would keep the results alive.
            if self._earlier:
                self._say_reused()

    def _say_reused(self) -> None:
        total = self.feed.total
        count = f"{self.feed.reused} of {total}" if total is not None else str(self.feed.reused)
        notices.say(f"xspawn: reused {count} results of the map named {self._name!r}.\n")
