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
        if "by peer" in first_line:  # torch's words for a collective that the other rank has left.
            print("Not yet: a rank waited in vain. All ranks must make the same collective calls.")
        else:
            print(f"Not yet: your code raised {type(error).__name__}: {first_line}")
    else:
        print("Correct.")
