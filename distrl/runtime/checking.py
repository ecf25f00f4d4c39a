"""Trying a config without Ray. The findings are what `--json` prints."""

import contextlib
import dataclasses
import statistics
from typing import Any

import numpy as np

from distrl import machine, seeds
from distrl.config.entries import Overrides, Source
from distrl.envs.confinement import confined
from distrl.envs.spaces.parts import Part
from distrl.envs.trial import neighbours
from distrl.envs.trial.probe import Trial, play_randomly
from distrl.networks.devices import acting_device, torch_state
from distrl.redaction import masked, scrubbed
from distrl.roles.learner.placement import Placement
from distrl.runtime.driver.starts import first_checkpoint
from distrl.runtime.driver.trackers import require_installed
from distrl.runtime.dry_run import dry_run
from distrl.runtime.plan import Plan, make_plan
from distrl.runtime.plan.specs import Data
from distrl.runtime.ray.launch.own_files import travelling
from distrl.runtime.signals import watching_envs

TRIAL_EPISODES = 64
TRIAL_SECONDS = 3.0
MOST_ACTIONS = 40

Findings = dict[str, Any]


def check(source: Source, overrides: Overrides) -> Findings:
    plan = make_plan(source, overrides)
    config, flow = plan.config, plan.coordinator
    require_installed(config)
    first_checkpoint(plan)
    if ":" in config.agent.name:
        dry_run(plan)
    device = _device(plan)
    threads = plan.learner.threads_on(device["name"]) if "cache" in device else plan.learner.threads
    return {
        "config": config.saved() | masked(config.model_dump(include={"run_dir", "ray_address"}))[0],
        "secrets": sorted(config.secrets()),
        "cluster_files": [str(file) for file in travelling(config.cluster.files).files],
        "env": None,
        "notes": [],
        "random_policy": None,
        **(_on_env(plan) if plan.data is None or plan.data.has_env else {}),
        "data": plan.data and _on_logs(plan.data),
        "network": plan.footprint.description,
        "processes": {
            "actors": flow.actors,
            "envs_each": flow.envs_each,
            "envs": flow.shares.envs,
            "shards": flow.shards,
            "evaluators": int(plan.has_evaluator_process),
            "learner_device": device["name"],
            "learner_threads": threads,
            "actors_device": plan.actor.device,
        },
        "device": device,
        "learns_from_rollouts": plan.has_fixed_rounds,
        "updates_per_step": None if config.is_offline else plan.agent.data.updates_per_step(config),
        "memory": {
            "replay_bytes": plan.replay_memory,
            "replay_disk_bytes": plan.replay_disk,
            "cache_bytes": plan.cache_memory,
            "dictionary_bytes": plan.dictionary_memory,
            "episode_bytes": plan.episode_memory,
            "checkpoint_bytes": plan.checkpoint_bytes,
            "free_bytes": machine.free_memory(),
        },
    }


def _on_env(plan: Plan) -> Findings:
    (trial, native), codec = _try(plan), plan.env.recipe.codec
    scores = [episode.score for episode in trial.episodes]
    return {
        "env": {
            "name": scrubbed(plan.env.recipe.source.name),
            "observation_space": plan.env.observation_space,
            "action_space": plan.env.action_space,
            "inputs": {
                part.key: _input(part, codec.stack) + ", for critics" * part.is_privileged
                for part in codec.parts
            },
            "action_mask": None if codec.players else codec.mask_source,
            "teams": codec.players
            and [[codec.players.names[i] for i in team] for team in codec.players.teams],
            "has_time_limit": plan.env.recipe.has_limit,
            "native_vector": native,
            "stepping": "processes" if plan.env.recipe.in_processes else "serial",
            "waiting_seconds": plan.env.recipe.waiting_seconds,
            "steps_per_second": trial.steps / trial.seconds,
            "info_keys": sorted({key for episode in trial.episodes for key in episode.info}),
        },
        "notes": list(
            map(scrubbed, plan.env.notes + _on_goals(plan) + _on_speed(plan, native, trial))
        ),
        "random_policy": {
            "episodes": len(scores),
            "steps": trial.steps,
            "score": statistics.fmean(scores) if scores else None,
        },
    }


def _on_logs(data: Data) -> Findings:
    (logs, codec, reading), held_out = data.loaded, data.split.held_out
    taken, table = logs.action[logs.layout.source[logs.layout.stepped]], codec.table
    actions: Findings
    if codec.actions.kind == "discrete":
        counts = np.bincount(taken, minlength=codec.actions.size)
        commonest = np.sort(np.argsort(-counts, kind="stable")[:MOST_ACTIONS])
        actions = {"counts": {codec.action_name(one): int(counts[one]) for one in commonest}}
    else:
        actions = {"low": codec.action_name(taken.min(0)), "high": codec.action_name(taken.max(0))}
    return reading._asdict() | {
        "steps": logs.steps,
        "checksum": logs.checksum,
        "inputs": {part.key: _input(part, codec.stack) for part in codec.parts},
        "columns": table and dataclasses.asdict(table),
        "actions": actions,
        "mean_reward": float(logs.reward[logs.layout.source[logs.layout.stepped]].mean()),
        "held_out": held_out and [len(one.episodes) for one in held_out[1:]],
    }


def _on_speed(plan: Plan, is_native: bool, trial: Trial) -> list[str]:
    source = plan.env.recipe.source
    if is_native or plan.env.recipe.in_processes or not source.has_vector:
        return []
    why = "replay.hindsight needs single envs" if plan.config.replay.hindsight else None
    if not (why := why or source.why_no_vector(plan.actor.must_end)):
        return []
    return [
        f"The env has a vector form, which is usually several times as fast, but {why}. So its "
        f"envs are stepped one by one, at {trial.steps / trial.seconds:,.0f} steps a second."
    ]


def _on_goals(plan: Plan) -> list[str]:
    if not plan.env.has_goals or plan.config.replay.hindsight:
        return []
    how = "" if plan.agent.data.can_relabel else ", with sac, xqc or dqn"
    return [
        f"This is a goal env. If its rewards are sparse, set replay.hindsight=4{how}: failed "
        "episodes then teach how to reach the goals that they did achieve."
    ]


def _device(plan: Plan) -> dict[str, Any]:
    """What the learner would choose. On a cluster, only its own node can tell."""
    if plan.hardware.is_cluster:
        return {"name": plan.config.learner.device, "reasons": {"device": "chosen on the cluster"}}
    with torch_state(1, plan.config.seed, plan.gpu):
        placement = Placement(plan.learner)
    chosen = {"name": str(placement.device), "cache": placement.cache, "graph": placement.graph}
    return chosen | {"reasons": placement.reasons}


def _try(plan: Plan) -> tuple[Trial, bool]:
    """Makes one actor's envs, plays in them, and passes what they show through the network."""
    rng = seeds.stream(plan.config.seed, seeds.Role.PLAYER)
    device, actor = "cpu" if plan.hardware.is_cluster else plan.actor.device, plan.actor
    with (
        confined(),
        seeds.global_streams(rng.spawn(1)[0]),
        watching_envs(plan.config.step_timeout) as watchdog,
        contextlib.closing(
            actor.recipe.open(actor.envs, rng, must_end=actor.must_end, watchdog=watchdog)
        ) as envs,
    ):
        neighbours.require_apart(actor.recipe, envs)
        trial = play_randomly(envs, rng, TRIAL_EPISODES, TRIAL_SECONDS)
        with torch_state(threads=1, seed=plan.config.seed):
            act = plan.agent.model(acting_device(device), only_acts=True).acting(
                False, [rng] * envs.count
            )
            act(envs.observation, envs.first | True, envs.first | True, envs.reward)
        return trial, envs.is_native


def _input(part: Part, stack: int) -> str:
    if part.kind == "image":
        channels, height, width = part.shape
        layout = "" if part.channels == "none" else f", channels {part.channels}"
        text = f"an image of {height}×{width}, {channels} channel{'s' * (channels > 1)}{layout}"
    elif part.kind == "category":
        text = f"one-hot, {sum(part.sizes)} wide"
    else:
        text = f"a vector of {part.shape[0]}"
    return text if stack == 1 else f"{text}, the last {stack} stacked"
