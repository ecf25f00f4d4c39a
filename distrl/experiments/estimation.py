"""What logs say of a saved policy."""

import os
from pathlib import Path
from typing import Any

from distrl.config import yamltext
from distrl.config.data import DataSettings
from distrl.config.entries import Overrides, joined
from distrl.config.reader import changed_section
from distrl.errors import InputError
from distrl.policies.policy import load_policy
from distrl.roles.estimate import Estimate
from distrl.roles.estimation.estimator import NONE_HELD_OUT, Estimator
from distrl.storage import directory
from distrl.storage.filenames import CONFIG
from distrl.storage.logs.reading import read_logs
from distrl.storage.remote import views

TESTED_SHARE = 0.6
"""Of logs that the policy has never seen. The estimate's own networks learn from the rest."""


def estimate(
    run: str | os.PathLike[str],
    data: Any = None,
    *,
    overrides: Overrides = (),
    last: bool = False,
    trust_code: bool = False,
) -> Estimate:
    """The value of a run's best policy, and that of the logged behaviour, from logs alone.

    Args:
        run: A run's folder or URL.
        data: Other logs than the run's, as a path or a table. They must be new to the policy.
        overrides: Their `data` settings, such as `{"data.reward": "Profit"}`.
        last: Takes the run's last policy in place of its best.
        trust_code: Allows importing the code that a run at a URL names.
    """
    summary = directory.read_summary(run)
    if summary.get("estimate") and data is None and not (overrides or last):
        return Estimate(**summary["estimate"])
    policy = load_policy(run, last=last, trust_code=trust_code)
    saved = yamltext.read_file(Path(views.local(run, CONFIG), CONFIG)).value.get("data", {})
    if is_path := isinstance(data, str | os.PathLike):
        overrides = joined({"data.path": os.fspath(data)}, overrides)
    settings = changed_section(DataSettings.model_validate(saved), "data", overrides)
    if (place := settings.path if is_path or data is None else data) is None:
        raise InputError("this run had no logs. Give some with --data (in Python, data=).")
    if (codec := policy._codec.public).players:
        raise InputError("logs hold the steps of one player, and this policy is for several.")
    logs, known = read_logs(place, settings, codec, codec.stack).logs, summary.get("logs") or {}
    if logs.checksum == known.get("checksum"):
        if known["share"] < 1:
            raise InputError(
                "this run has learned from all of these logs. Give others with --data."
            )
        held_out = logs.split(saved["held_out"]).held_out
    elif data is None:
        raise InputError(
            "the logs, or how they are read, differ from those that this run has learned from. "
            "Restore them, or give logs that are new to the policy with --data."
        )
    elif logs.overlaps(known.get("samples", [])):
        raise InputError(
            "these logs hold rows that the policy has learned from, which would flatter it. Give "
            "only the rows that are new."
        )
    else:
        held_out = logs.split(TESTED_SHARE, to_choose=0).held_out
    if held_out is None:
        return NONE_HELD_OUT
    gamma = policy._agent.spec.settings.gamma
    return Estimator(held_out, codec, gamma).tested(policy._model, policy._samples)
