# The cells that wrote this folder. The second map has reused two results of the first.
import collections

import xspawn

Score = collections.namedtuple("Score", "loss")


def fit(config):
    if config is None:
        raise ValueError("no configuration")
    if isinstance(config, dict):
        xspawn.report(step=1, loss=config["lr"])
        return Score(config["lr"])
    return config * 2


xspawn.map(fit, [3, {"lr": 0.5}], name="kept")
xspawn.map(fit, [0.25, "ab", {"lr": 0.5}, None, 3], name="kept")
