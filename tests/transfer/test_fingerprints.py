"""Equal fingerprints imply equal pickles, whatever is changed in place."""

import collections
import dataclasses
import datetime
import decimal
import enum
import io
import pathlib
import pickle
import random
import uuid

import numpy as np
import pandas as pd
import pytest
import torch

from xspawn._transfer.changes import fingerprints, surveys


class Split(enum.Enum):
    TRAIN = 1
    TEST = 2


@dataclasses.dataclass
class Record:
    first: object = None
    second: object = None


class Slotted:
    __slots__ = ("first", "second")


class Hooked(Record):
    def __reduce__(self):
        return Hooked, (self.first, self.second)


class Rows(list):
    pass


class Content(pickle.Pickler):
    """torch writes a storage's address into its pickle, which says nothing about the value."""

    def reducer_override(self, obj):
        if isinstance(obj, torch.storage.TypedStorage):
            return tuple, ([obj._untyped_storage, str(obj.dtype)],)
        if isinstance(obj, torch.UntypedStorage):
            return bytes, (obj.tolist(),)
        return NotImplemented


def pickled(value):
    stream = io.BytesIO()
    Content(stream, 4).dump(value)
    return stream.getvalue()


def leaf(draw):
    small = draw.randrange(3)
    makers = [
        lambda: draw.choice([None, True, False, 0, 1, -1, -2, 0.0, -0.0, 1.0, "", "a", b"a"]),
        lambda: 2**64 + small * (2**61 - 1),  # These have one hash.
        lambda: draw.choice([Split.TRAIN, Split.TEST, Record, leaf, len, int]),
        lambda: datetime.datetime(2026, 1, 1, small, fold=draw.randrange(2)),
        lambda: datetime.datetime(
            2026, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(0, small))
        ),
        lambda: datetime.date(2026, 1, 1 + small),
        lambda: decimal.Decimal("1." + "0" * small),
        lambda: pathlib.Path(str(small)),
        lambda: uuid.UUID(int=small),
        lambda: draw.choice([np.float32, np.int32, np.str_, complex])(small),
        lambda: np.zeros((2, 3), draw.choice(["i8", "f8", "M8[s]"])),
        lambda: np.zeros(8)[small : small + 2],
        lambda: torch.zeros(2, 3),
        lambda: torch.nn.Parameter(torch.zeros(6)),
        lambda: torch.zeros(4, 6)[small],
        lambda: pd.DataFrame({"a": [0, 1], "b": ["x", "y"]}),
        lambda: bytearray(2),
        lambda: {small},
    ]
    return draw.choice(makers)()


def build(draw, depth, made):
    if made and draw.random() < 0.2:
        return draw.choice(made)
    if depth == 0 or draw.random() < 0.3:
        made.append(leaf(draw))
        return made[-1]
    inner = [build(draw, depth - 1, made) for _ in range(draw.randint(2, 4))]
    sort = draw.choice(
        [
            list,
            tuple,
            Rows,
            collections.deque,
            dict,
            collections.OrderedDict,
            Record,
            Hooked,
            Slotted,
        ]
    )
    if issubclass(sort, dict):
        value = sort(enumerate(inner))
    elif sort in (Record, Hooked, Slotted):
        value = sort()
        value.first, value.second = inner[:2]
    else:
        value = sort(inner)
    made.append(value)
    return value


def change_tensor(draw, tensor):
    match draw.randrange(7):
        case 0:
            tensor.data.view(-1)[0] += 1
        case 1:
            tensor.tag = draw.randrange(3)
        case 2:
            tensor.data = tensor.data.view(draw.choice([(2, 3), (3, 2), (6,)]))
        case 3 if not tensor.requires_grad:
            tensor.data = tensor.data.view(draw.choice([torch.int32, torch.float32]))
        case 4 if tensor.is_floating_point():
            tensor.requires_grad_(not tensor.requires_grad)
        case _:
            tensor.untyped_storage()[draw.randrange(tensor.untyped_storage().nbytes())] = 7


def change(draw, target, made):
    new = draw.choice(made) if draw.random() < 0.5 else leaf(draw)
    if isinstance(target, collections.OrderedDict) and draw.random() < 0.3:
        target.move_to_end(draw.choice(list(target)))
    elif isinstance(target, (list, dict, collections.deque)):
        target[draw.randrange(len(target))] = new
    elif isinstance(target, (Record, Slotted)) and not isinstance(target, Hooked):
        setattr(target, draw.choice(["first", "second"]), new)
    elif isinstance(target, Hooked):
        target.first = leaf(draw)  # Its pickle could hold no reference cycle.
    elif isinstance(target, torch.Tensor):
        change_tensor(draw, target)
    elif isinstance(target, np.ndarray):
        target.view("u1").flat[draw.randrange(target.nbytes)] = draw.randrange(2)
    elif isinstance(target, pd.DataFrame):
        target.iloc[draw.randrange(2), 0] += 1
    elif isinstance(target, bytearray):
        target[0] = draw.randrange(2)
    elif isinstance(target, set):
        target ^= {draw.randrange(3)}


def surveyed(depth):
    return lambda value: surveys.Survey(value, depth, list).fingerprint


WAYS = {
    "sent": fingerprints.of,
    **{depth.name: surveyed(depth) for depth in list(surveys.Depth)[1:]},
}


def check(seeds, fingerprint):
    changes_seen = 0
    for seed in seeds:
        draw, made = random.Random(seed), []
        value = [build(draw, 3, made) for _ in range(2)]
        known = {}
        for step in range(12):
            try:
                data = pickled(value)
            except RecursionError:
                break
            mark = fingerprint(value)
            assert mark is not None and mark == fingerprint(value), (seed, step)
            assert known.setdefault(mark, data) == data, (seed, step)
            change(draw, draw.choice(made), made)
        changes_seen += len(known) - 1
    assert changes_seen > 2 * len(seeds)


@pytest.mark.parametrize("way", WAYS)
def test_equal_fingerprints_imply_equal_pickles(way):
    check(range(150), WAYS[way])


@pytest.mark.soak
@pytest.mark.parametrize("way", WAYS)
def test_equal_fingerprints_imply_equal_pickles_at_length(way):
    check(range(150, 5000), WAYS[way])


def test_what_only_xspawn_sends_counts_too():
    whole = np.zeros(8)
    counts, frame, tensor = collections.Counter("ab"), pd.DataFrame({"a": [1]}), torch.zeros(1)
    value, marks = [whole[:2], counts, frame, tensor], set()
    for step in (
        lambda: None,
        lambda: whole.put(7, 1),
        lambda: setattr(counts, "source", "text"),
        lambda: setattr(frame, "name", "prices"),
        lambda: setattr(tensor, "grad", torch.ones(1)),
        lambda: tensor.grad.zero_(),
    ):
        step()
        mark = fingerprints.of(value)
        assert mark not in marks
        marks.add(mark)


def test_what_cannot_be_seen_into_counts_as_changed():
    assert fingerprints.of([(x for x in "ab")]) is None


def test_to_fill_a_frames_caches_is_no_change():
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}, index=["p", "q"])
    ways = WAYS["sent"], WAYS["PICKLED"]
    before = [fingerprint(frame) for fingerprint in ways]
    assert frame.loc["p", "a"] == 1 and frame.index.is_unique and len(frame.describe()) == 8
    assert [fingerprint(frame) for fingerprint in ways] == before


@pytest.mark.parametrize("odd_one", [None, 2**80, Record], ids=["plain", "huge number", "class"])
def test_each_change_in_a_long_list_of_records_is_seen(odd_one):
    """Threads share such a list, unless they find something in it that is not plain data."""
    records = [{"id": n, "path": f"{n}.jpg", "box": [n / 7, (n, None)]} for n in range(50_000)]
    records[30_000]["id"] = odd_one
    marks = [fingerprints.of(records)]
    for at in (0, 8191, 8192, 49_999):
        for edit in (
            lambda record: record.update(id=float(record["id"])),
            lambda record: record.update(path="other"),
            lambda record: record["box"].append(True),
            lambda record: record.update(box=list(record["box"])),
            lambda record: record.update(id=record.pop("id")),
        ):
            edit(records[at])
            marks.append(fingerprints.of(records))
            assert marks[-1] == fingerprints.of(records)
    records[7]["box"].append(records)
    marks.append(fingerprints.of(records))
    assert None not in marks
    assert len(set(marks)) == len(marks)
