"""`distrl check`: the plan of a run, and what its env does under random actions."""

import contextlib
import statistics
from typing import Any

from distrl import machine, seeds
from distrl.config.entries import Overrides, Source
from distrl.envs.codec import Part
from distrl.envs.probe import Trial, play_randomly
from distrl.envs.watchdog import interrupting
from distrl.networks.devices import torch_state
from distrl.plan import Plan, make_plan
from distrl.runs.starts import first_checkpoint
from distrl.runs.wording import number

TRIAL_EPISODES = 64
TRIAL_SECONDS = 3.0

Findings = dict[str, Any]


def check(source: Source, overrides: Overrides) -> Findings:
    plan = make_plan(source, overrides)
    config, pace, codec = plan.config, plan.coordinator, plan.env.recipe.codec
    first_checkpoint(plan)
    trial, native = _try(plan)
    scores = [episode.score for episode in trial.episodes]
    rounds = plan.agent.diet.rounds
    ratio = config.replay.samples_per_insert if plan.agent.diet.replay else None
    return {
        "config": config.model_dump(mode="json"),
        "env": {
            "name": plan.env.recipe.source.name,
            "observation_space": plan.env.observation_space,
            "action_space": plan.env.action_space,
            "inputs": {part.key: _input(part, codec.stack) for part in codec.parts},
            "action_mask": codec.mask_source,
            "has_time_limit": plan.env.has_limit,
            "native_vector": native,
            "steps_per_second": trial.steps / trial.seconds,
            "info_keys": sorted({key for episode in trial.episodes for key in episode.info}),
        },
        "random_policy": {
            "episodes": len(scores),
            "steps": trial.steps,
            "score": statistics.fmean(scores) if scores else None,
        },
        "network": plan.footprint.description,
        "processes": {
            "actors": pace.actors,
            "envs_each": pace.envs_each,
            "shards": pace.shards,
            "evaluators": int(plan.has_evaluator_process),
            "learner_device": plan.learner.device,
            "learner_threads": plan.learner.threads,
        },
        "updates_per_step": 1 / rounds.steps
        if rounds
        else ratio and ratio / config.learner.batch_size,
        "memory": {
            "replay_bytes": plan.replay_memory,
            "replay_disk_bytes": plan.replay_disk,
            "dictionary_bytes": plan.dictionary_memory,
            "checkpoint_bytes": plan.checkpoint_bytes,
            "free_bytes": machine.free_memory(),
        },
    }


def in_words(findings: Findings) -> dict[str, str]:
    return _env_lines(findings) | _plan_lines(findings) | _notes(findings)


def _env_lines(findings: Findings) -> dict[str, str]:
    env, random = findings["env"], findings["random_policy"]
    native = ", through its own vector env" if env["native_vector"] else ""
    mask = f", with a mask from its {env['action_mask']}" if env["action_mask"] else ""
    inputs = "; ".join(f"{key}: {text}" for key, text in env["inputs"].items())
    played = f"no episode has finished in {random['steps']:,} steps"
    if random["episodes"]:
        played = f"scores {number(random['score'])} over {_count(random['episodes'], 'episode')}"
    return {
        "env": f"{env['name']}, {env['steps_per_second']:,.0f} steps/s in one actor{native}",
        "observations": env["observation_space"],
        "read as": inputs.removeprefix("observation: "),
        "actions": env["action_space"] + mask,
        "random policy": played,
    }


def _plan_lines(findings: Findings) -> dict[str, str]:
    config, roles, memory = findings["config"], findings["processes"], findings["memory"]
    size, rate = machine.describe_bytes, findings["updates_per_step"]
    processes = [
        f"{_count(roles['actors'], 'actor')} of {_count(roles['envs_each'], 'env')}",
        _count(roles["shards"], "shard"),
        _count(roles["evaluators"], "evaluator"),
        f"the learner on {roles['learner_device']}",
    ]
    updates = "as many as the learner can make"
    if rate:
        updates = f"{rate:.3g} per step, of {config['learner']['batch_size']} transitions"
    needs = f"about {size(memory['replay_bytes'])} of the {size(memory['free_bytes'])} free"
    if memory["replay_disk_bytes"]:
        needs += f", and {size(memory['replay_disk_bytes'])} of disk"
    memory_line = f"a full replay needs {needs}"
    if not roles["shards"]:
        updates = "one whenever episodes end"
        if rate:
            updates = f"one for each round of at least {1 / rate:,.0f} steps"
        memory_line = "this agent has no replay, so the replay settings play no part"
    if memory["dictionary_bytes"]:
        memory_line += f"; the dictionaries need up to {size(memory['dictionary_bytes'])}"
    return {
        "agent": config["agent"]["name"],
        "network": findings["network"],
        "processes": f"runtime {config['runtime']}: {', '.join(processes)}",
        "updates": updates,
        "memory": memory_line,
        "checkpoints": f"at least {size(memory['checkpoint_bytes'])} of disk in the end",
    }


def _notes(findings: Findings) -> dict[str, str]:
    config, env, notes = findings["config"], findings["env"], {}
    if env["info_keys"]:
        notes["metrics"] = f"from info: {', '.join(env['info_keys'])}"
    if (metric := config["eval"]["metric"]) not in ("score", *env["info_keys"]):
        notes["warning"] = f"eval.metric is {metric}, which no random episode gave"
    if not env["has_time_limit"]:
        notes["note"] = (
            "the env declares no time limit, so evaluation cuts episodes at "
            f"{config['env']['cutoff_steps']:,} steps. env.max_episode_steps sets one"
        )
    return notes


def _try(plan: Plan) -> tuple[Trial, bool]:
    """Makes one actor's envs, plays in them, and passes what they show through the network."""
    rng = seeds.stream(plan.config.seed, seeds.Role.PLAYER)
    with (
        interrupting(plan.config.step_timeout) as stopwatch,
        contextlib.closing(plan.env.recipe.open(plan.actor.envs, rng, stopwatch=stopwatch)) as envs,
    ):
        trial = play_randomly(envs, rng, TRIAL_EPISODES, TRIAL_SECONDS)
        with torch_state(threads=1, seed=plan.config.seed):
            plan.agent.model().greedy(envs.observation)
        return trial, envs.is_native


def _input(part: Part, stack: int) -> str:
    if part.kind == "image":
        channels, height, width = part.shape
        layout = "" if part.channels == "none" else f", channels {part.channels}"
        text = f"an image of {height}×{width}, {_count(channels, 'channel')}{layout}"
    elif part.kind == "category":
        text = f"one-hot, {sum(part.sizes)} wide"
    else:
        text = f"a vector of {part.shape[0]}"
    return text if stack == 1 else f"{text}, the last {stack} stacked"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
