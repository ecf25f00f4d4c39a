"""Training: from a config, or from a run's checkpoint, to a finished run."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from distrl import registry
from distrl.config import usercode
from distrl.config.edits import Saved
from distrl.config.entries import Overrides, Source, is_url, names_agent, override_layer
from distrl.config.settings import Config, dotted
from distrl.envs.catalog import EnvFactory
from distrl.errors import InputError
from distrl.experiments import display
from distrl.experiments.run import Run
from distrl.roles.coordinator.coordinator import Coordinator
from distrl.roles.messages import Notice
from distrl.runtime import signals
from distrl.runtime.contract import Runner
from distrl.runtime.driver import changes, starts, surroundings, trust
from distrl.runtime.driver.callbacks import Callback, Callbacks, OnEval
from distrl.runtime.driver.prefill import prefilled
from distrl.runtime.driver.recorder import Recorder
from distrl.runtime.driver.trackers import require_installed
from distrl.runtime.plan import Plan, plan_for, with_on_eval
from distrl.runtime.ray.launch.startup import granted_cores
from distrl.storage import directory, filenames, files
from distrl.storage.checkpoints.manager import Checkpoint, CheckpointManager
from distrl.storage.remote import views
from distrl.storage.remote.mirror import Mirror


def train(
    config: Source | None = None,
    overrides: Overrides | None = None,
    *,
    env: EnvFactory | None = None,
    agent: registry.AgentClass = None,
    data: Any = None,
    callback: Callback | None = None,
    on_eval: OnEval | None = None,
    progress: bool = True,
    resume: bool = False,
) -> Run:
    """Trains until a `stop` setting is reached. An interrupt saves, and returns the run.

    Args:
        config: A preset's name, a YAML file, or an agent as `file.py:Class`. By default, `agent`.
        overrides: Settings that replace the config's, such as `{"stop.steps": 50_000}`.
        env: A class or function that makes the env, in place of `env.id`.
        agent: A subclass of `distrl.agent.Agent`, in place of `agent.name`.
        data: A pandas or Arrow table of logs, in place of `data.path`.
        callback: Called with each new summary, about once a second. `False` stops the run.
        on_eval: Called with an `EvalEvent` for each multiple of `eval.every_steps`, in order.
            `False` stops the run. So does Optuna's `TrialPruned`, which is raised again once the
            run is saved.
        progress: Whether to show progress.
        resume: If `run_dir` holds a run, continues that as `distrl.resume` does. What has
            changed in `config` since the run last read it applies as overrides do.

    Raises:
        InputError: The settings or the env cannot be used.
        RunError: The run failed. Its policies and checkpoints are kept.
        SystemExit: SIGTERM or SIGHUP stopped this process's previous run.
    """
    if config is None and agent is not None:
        config = registry.name_of(agent)
    if not isinstance(config, str | os.PathLike):
        raise InputError(
            "train needs a config: a preset or a file. Pass an agent's class as agent=."
        )
    call = _Call(overrides or (), env, agent, Callbacks(callback, on_eval), progress, data)
    with _entered() as home, contextlib.ExitStack() as cleanup:
        settings = registry.read_config(config, call.overrides, agent)
        if resume and settings.run_dir is None:
            raise InputError("--resume needs to know which run. Add run_dir=FOLDER.")
        if is_url(settings.run_dir):
            call = _mirrored(call, str(settings.run_dir), resume, cleanup, dotted(settings.saved()))
            settings = settings.model_copy(
                update={"run_dir": str(cast(Mirror, call.mirror).folder)}
            )
        if resume and directory.holds_run(path := home / Path(str(settings.run_dir)).expanduser()):
            return _resume(path, home, call, config, settings)
        plan = _planned(settings, call)
        with contextlib.chdir(home):
            start = [starts.first_checkpoint(plan)]
        with (
            surroundings.environment_restored(),
            _prepared(plan) as (plan, runner),
            directory.claim(settings.run_dir, _stem(config), home) as path,
        ):
            return _run(runner, plan, path, start, [], call)


def resume(
    path: str | os.PathLike[str],
    overrides: Overrides | None = None,
    *,
    env: EnvFactory | None = None,
    agent: registry.AgentClass = None,
    data: Any = None,
    callback: Callback | None = None,
    on_eval: OnEval | None = None,
    progress: bool = True,
    trust_code: bool = False,
) -> Run:
    """Continues a run from its newest checkpoint, with its saved settings and `overrides` on top.

    A finished run is returned as it is, unless `overrides` move its `stop` settings on. The other
    arguments are those of `train`. A run at a URL imports code that `overrides` do not name only
    with `trust_code`.
    """
    call = _Call(overrides or (), env, agent, Callbacks(callback, on_eval), progress, data)
    with _entered() as home, contextlib.ExitStack() as cleanup:
        if not is_url(place := os.fspath(path)):
            return _resume(Path(place).expanduser(), home, call)
        views.local(place)  # So that a mistyped URL is left untouched.
        own = {".".join(one.key): one.value for one in override_layer(call.overrides)}
        own |= {"agent.name": registry.name_of(agent)} if agent else {}
        call = _mirrored(call, place, True, cleanup, None if trust_code else own)
        return _resume(cast(Mirror, call.mirror).folder, home, call)


class _Call(NamedTuple):
    """What the caller of `train` or `resume` has given."""

    overrides: Overrides
    env: EnvFactory | None
    agent: registry.AgentClass
    callbacks: Callbacks
    progress: bool
    table: Any
    mirror: Mirror | None = None
    distrusted: Sequence[str] = ()
    """Settings that the run at the mirror's URL has no say in."""


def _mirrored(
    call: _Call, url: str, resumes: bool, cleanup: contextlib.ExitStack, own: dict[str, Any] | None
) -> _Call:
    """`own` are the settings that vouch for the run's code, or None to trust it all."""
    folder = cleanup.enter_context((mirror := Mirror(url)).working(resumes))
    if own is not None and (folder / filenames.CONFIG).exists():
        own = own | ({"env.id": usercode.name_of(call.env)} if call.env else {})
        call = call._replace(distrusted=trust.vouch(folder / filenames.CONFIG, own))
    return call._replace(mirror=mirror)


@contextmanager
def _entered() -> Iterator[Path]:
    """Gives the current folder, as it is before any of the user's code runs."""
    signals.exit_if_told()
    with (
        surroundings.open_streams(),
        surroundings.environment_restored(surroundings.SET_BY_LIBRARIES),
        surroundings.folder_restored() as home,
    ):
        yield home


def _resume(
    path: Path, home: Path, call: _Call, source: Source | None = None, own: Config | None = None
) -> Run:
    """`own` are the settings that `source` and the overrides would give a new run."""
    overrides, env, agent, _, progress, _, mirror, distrusted = call
    with directory.reclaim(home / path) as path:
        settings = registry.read_config(
            source, overrides, agent, Saved(path / filenames.CONFIG, distrusted)
        )
        if own is not None:
            changes.require_known_edits(own, settings, path)
        saved = registry.read_saved(path / filenames.CONFIG, settings.agent.name, agent)
        changes.refuse(saved, settings)
        asked = path if mirror and is_url(settings.run_dir) else settings.run_dir or path
        if (home / Path(asked).expanduser()).resolve() != path.resolve():
            raise InputError(
                "a resume cannot change run_dir. Copy the run's folder, and resume the copy."
            )
        if settings.env.id is None and env is None and not settings.is_offline:
            raise InputError(
                "this run's env was defined in a script or notebook. In Python, pass its class or "
                "factory as env=; or set env.id=file.py:Class."
            )
        known = directory.known(path)
        has_finished = known.get("status") == "finished"
        if known.get("checkpoint_steps") and not CheckpointManager(path, print).holds_any():
            if has_finished and settings.stop == saved.stop:
                return Run(path)
            raise InputError(
                f"the checkpoints of {path} are gone. Restore them, or start a new run with "
                f"init_from={path}."
            )
        # Planning reads the sizes of the checkpoints.
        placed = settings.model_copy(update={"run_dir": str(path)})
        plan = files.read(path, lambda _: _planned(placed, call))
        warnings = list[str]()
        changed = changes.between(saved, plan.config, path)
        keeps_scores = not changes.outdate_scores(changed)
        with contextlib.chdir(home):
            start = [starts.latest_checkpoint(plan, path, warnings.append, keeps_scores)]
            if drops_replay := changes.drops_replay(changed, plan, start[0]):
                start = [prefilled(plan, dataclasses.replace(start[0], replay=[]))]
        if start[0].coordinator is None and known.get("env_steps"):
            warnings.append("the run had made no checkpoint yet, so it starts again.")
        reached = Coordinator(plan.coordinator, start[0].coordinator).reached()
        if reached and has_finished:
            if progress:
                print(f"{path} has reached {reached}. To go on, raise that or set it to null.")
            return Run(path)
        files.remove_partial(path)
        notices = [Notice(f"{key} changes from {a} to {b}") for key, (a, b) in changed.items()]
        old, new = saved.secrets(), plan.config.secrets()
        notices += [
            Notice(f"{key} has a new secret") for key in new if old.get(key, new[key]) != new[key]
        ]
        if progress:
            print(*(f"{notice.text}\n" for notice in notices), sep="", end="")
        notices += [Notice(warning, is_warning=True) for warning in warnings]
        with surroundings.environment_restored(), _prepared(plan) as (plan, runner):
            if not keeps_scores and (kept := changes.retire_scores(path, start[0])):
                text = f"scores start afresh with these settings. The best policy so far is {kept}."
                notices.append(Notice(text, is_warning=True))
            if drops_replay:
                aside = changes.set_replay_aside(path, start[0])
                notices.append(Notice(f"the replay starts empty. The old one is in {aside}.", True))
            return _run(runner, plan, path, start, notices, call)


def _planned(settings: Config, call: _Call) -> Plan:
    require_installed(settings)
    plan = plan_for(settings, call.env, call.agent, granted_cores(), call.table)
    return with_on_eval(plan) if call.callbacks.on_eval else plan


def _stem(config: Source) -> str:
    """What a new run's folder is named after."""
    return usercode.split_name(str(config))[1].lower() if names_agent(config) else Path(config).stem


def _prepared(plan: Plan) -> AbstractContextManager[tuple[Plan, Runner]]:
    if plan.config.runtime == "ray":
        from distrl.runtime.ray.runner import prepared
    else:
        from distrl.runtime.inline import prepared
    return prepared(plan)


def _run(
    runner: Runner,
    plan: Plan,
    path: Path,
    start: list[Checkpoint],
    notices: list[Notice],
    call: _Call,
) -> Run:
    title = f"{plan.config.agent.name} on {plan.env.recipe.source.name}"
    shown = display.choose(path, title) if call.progress else display.Silent()
    recorder = Recorder(plan, path, start[0], shown, callbacks := call.callbacks)
    if mirror := call.mirror:
        recorder.log.info("mirrored to %s", mirror.url)
        mirror.alert, mirror.on_loss = recorder.log.alert, lambda: recorder.request_stop("failure")
        if call.progress:
            print(f"The run works in {path}, and is mirrored to {mirror.url}")
    for note in plan.env.notes:
        recorder.log.alert(note)
    for notice in notices:
        (recorder.log.alert if notice.is_warning else recorder.log.info)(notice.text)
    with signals.stop_requests(recorder.request_stop):
        try:
            runner(plan, recorder, start.pop)
            recorder.require_score()
        except KeyboardInterrupt:
            recorder.request_stop("SIGINT")
        except BaseException as error:
            recorder.close(error)
            raise
        recorder.close()
    if callbacks.raised is not None:
        raise callbacks.raised
    return Run(path)
