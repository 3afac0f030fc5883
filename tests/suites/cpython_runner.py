"""Runs test_multiprocessing_spawn in this process, and writes down each outcome as it comes."""

import importlib
import json
import sys
import unittest
from pathlib import Path

END = "(end)"


def read(journal):
    """By test, its outcome and details. A test that began and never ended is "lost"."""
    lines = Path(journal).read_text().split("\n")[:-1]
    return {name: (outcome, details) for name, outcome, details in map(json.loads, lines)}


def name_of(test):
    return test.id().replace("test.test_multiprocessing_spawn.", "")


class Result(unittest.TestResult):
    def __init__(self, journal):
        super().__init__()
        self._journal = journal

    def note(self, name, outcome, details=""):
        with open(self._journal, "a") as file:
            print(json.dumps([name, outcome, details]), file=file)

    def startTest(self, test):
        self.note(name_of(test), "lost")

    def addSuccess(self, test):
        self.note(name_of(test), "passed")

    def addSkip(self, test, reason):
        self.note(name_of(getattr(test, "test_case", test)), "skipped", reason)

    def addError(self, test, error):
        self.note(name_of(test), "failed", self._exc_info_to_string(error, test))

    addFailure = addError

    def addSubTest(self, test, subtest, error):
        if error:
            self.addError(test, error)


def run(journal, words):
    """Run the tests that the journal lacks, and whose names hold one of `words` if there are any."""
    module = importlib.import_module("test.test_multiprocessing_spawn")
    done, result = read(journal), Result(journal)
    tests = [
        test
        for group in unittest.defaultTestLoader.loadTestsFromModule(module)
        for test in group
        if name_of(test) not in done and any(word in name_of(test) for word in words or [""])
    ]
    sys.excepthook = sys.__excepthook__  # In any kernel's cell it is IPython's.
    unittest.TestSuite(tests).run(result)
    result.note(END, "")


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2:])
