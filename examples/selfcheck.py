"""The labs' self-check. Hand it out in the same folder as the notebooks."""

import contextlib


@contextlib.contextmanager
def self_check():
    """Say whether the assertions in the block hold. The notebook goes on either way."""
    try:
        yield
    except AssertionError as hint:
        print(f"Not yet: {hint}")
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        print(f"Not yet: your code raised {type(error).__name__}: {first_line}")
    else:
        print("Correct.")
