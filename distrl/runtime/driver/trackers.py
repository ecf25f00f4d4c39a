"""Sending a run's settings, metrics and best policy to MLflow and to Weights & Biases."""

import contextlib
import itertools
import json
import os
import queue
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from distrl.config import extras
from distrl.config.settings import Config, dotted
from distrl.errors import first_line
from distrl.policies.policy_file import copy_without_secrets
from distrl.roles.messages import Metric
from distrl.storage import files
from distrl.storage.filenames import BEST, TRACKERS

SECONDS_TO_FINISH, SECONDS_BEFORE_RETRYING = 60.0, 10.0
MOST_WAITING = 1_000_000
"""Metrics that are kept for a tracker that is away."""


class Service(Protocol):
    identity: str

    def __init__(self, identity: str | None, run_dir: Path) -> None:
        """Starts a tracked run, or goes on with the one of this `identity`."""

    def describe(self, settings: dict[str, Any]) -> None: ...

    def log(self, metrics: list[Metric]) -> None: ...

    def finish(self, status: str, best: Path | None) -> None: ...


class Mlflow:
    def __init__(self, identity: str | None, run_dir: Path) -> None:
        from mlflow import MlflowClient, entities

        self._client, self._entities = (client := MlflowClient()), entities
        identity = identity or os.environ.get("MLFLOW_RUN_ID")
        run = (
            client.get_run(identity)
            if identity
            else client.create_run(self._experiment(), run_name=run_dir.name)
        )
        self.identity: str = run.info.run_id
        self._known = run.data.params

    def describe(self, settings: dict[str, Any]) -> None:
        client, entities, known = self._client, self._entities, self._known
        client.update_run(self.identity, "RUNNING")
        texts = {
            k: (v if isinstance(v, str) else json.dumps(v))[:6000] for k, v in settings.items()
        }
        # A parameter can never change, so what a resume has changed becomes a tag.
        tags = [
            entities.RunTag(f"resumed.{k}", v) for k, v in texts.items() if known.get(k, v) != v
        ]
        new = [entities.Param(key, text) for key, text in texts.items() if key not in known]
        client.log_batch(self.identity, params=new, tags=tags)

    def log(self, metrics: list[Metric]) -> None:
        now, kind = int(1000 * time.time()), self._entities.Metric
        rows = [kind(_mlflow_name(one.name), one.value, now, one.env_steps) for one in metrics]
        self._client.log_batch(self.identity, rows)

    def finish(self, status: str, best: Path | None) -> None:
        if best is not None:
            self._client.log_artifact(self.identity, str(best))
        ending = {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED")
        self._client.set_terminated(self.identity, ending)

    def _experiment(self) -> str:
        if identity := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return identity
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "distrl")
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))


class Wandb:
    def __init__(self, identity: str | None, run_dir: Path) -> None:
        import wandb

        # Its metadata would hold the command line, and its record of git any edit to a config.
        private = {"x_disable_meta": True, "disable_git": True, "save_code": False}
        settings = wandb.Settings(console="off", silent=True, login_timeout=1, **private)  # type: ignore[arg-type]
        _require_wandb_key(wandb)
        self.identity = identity or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        self._run = wandb.init(
            id=self.identity,
            resume="allow",
            reinit="create_new",
            project=os.environ.get("WANDB_PROJECT", "distrl"),
            name=os.environ.get("WANDB_NAME", run_dir.name),
            dir=os.environ.get("WANDB_DIR", run_dir),
            settings=settings,
        )

    def describe(self, settings: dict[str, Any]) -> None:
        self._run.config.update(settings, allow_val_change=True)
        # Its own steps may only rise, and an evaluation is logged at an earlier one.
        self._run.define_metric("*", step_metric="env_steps")

    def log(self, metrics: list[Metric]) -> None:
        for (env_steps, _), some in itertools.groupby(metrics, lambda one: one[:2]):
            self._run.log({one.name: one.value for one in some} | {"env_steps": env_steps})

    def finish(self, status: str, best: Path | None) -> None:
        if best is not None:
            self._run.log_artifact(str(best), f"policy-{self.identity}", "model")
        self._run.finish(exit_code=int(status == "failed"))


def _require_wandb_key(wandb: Any) -> None:
    """Without one, it would ask on the terminal."""
    from requests.utils import get_netrc_auth

    settings = wandb.setup().settings
    has_login = (
        settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url)
    )
    if not (has_login or settings.mode in ("offline", "dryrun", "disabled")):
        raise RuntimeError("it has no key. Set WANDB_API_KEY, or run `wandb login`")


SERVICES: dict[str, type[Service]] = {"mlflow": Mlflow, "wandb": Wandb}


def require_installed(config: Config) -> None:
    for name in config.trackers:
        extras.require_present(name, "trackers")


class Tracker:
    """It works on a thread of its own, so that a service that fails or hangs holds nothing up."""

    def __init__(self, name: str, config: Config, run_dir: Path, warn: Callable[[str], None]):
        self._name, self._run_dir, self._warn = name, run_dir, warn
        self._settings, self._not_secret = dotted(config.saved()), config.env.not_secret
        self._inbox: queue.SimpleQueue[list[Metric] | str] = queue.SimpleQueue()
        self._service: Service | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def log(self, metrics: list[Metric]) -> None:
        self._inbox.put(metrics)

    def close(self, status: str) -> None:
        self._inbox.put(status)
        with contextlib.suppress(KeyboardInterrupt):
            self._thread.join(SECONDS_TO_FINISH)
        self._is_closed = True
        if self._thread.is_alive():
            self._warn(f"{self._name} has not taken the end of the run. Its folder has it all.")

    def _work(self) -> None:
        waiting, retry_at = list[Metric](), 0.0
        status: str | None = None
        while not self._is_closed:
            if status is not None or time.monotonic() >= retry_at:
                try:
                    self._send(waiting, status)
                except Exception as error:
                    if not (retry_at or self._is_closed):
                        cause = first_line(error)
                        self._warn(f"{self._name} failed ({cause}). Training goes on without it.")
                    retry_at = time.monotonic() + SECONDS_BEFORE_RETRYING
            if status is not None:
                return
            news = [self._inbox.get(), *(self._inbox.get() for _ in range(self._inbox.qsize()))]
            status = next((one for one in news if isinstance(one, str)), None)
            waiting += [metric for one in news if isinstance(one, list) for metric in one]
            del waiting[:-MOST_WAITING]

    def _send(self, waiting: list[Metric], status: str | None) -> None:
        file = self._run_dir / TRACKERS / self._name
        if self._service is None:
            known = file.read_text(encoding="utf-8").strip() if file.exists() else None
            self._service = SERVICES[self._name](known, self._run_dir)
        if self._settings:
            files.write_text(file, self._service.identity)
            self._service.describe(self._settings)
            self._settings = {}
        while waiting:
            self._service.log(waiting[:1000])
            del waiting[:1000]
        if status is not None:
            with tempfile.TemporaryDirectory() as folder:
                best = Path(folder, BEST) if (self._run_dir / BEST).exists() else None
                if best is not None:
                    copy_without_secrets(self._run_dir / BEST, best, self._not_secret)
                self._service.finish(status, best)


def _mlflow_name(name: str) -> str:
    """It takes only some characters, and nothing that reads as another path."""
    return re.sub(r"[^\w ./-]|(?<=/)[./]|/$", "_", name)[:250]
