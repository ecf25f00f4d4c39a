"""The findings in words."""

from distrl import machine
from distrl.config.filenames import SECRETS
from distrl.experiments.formatting import counted, for_waiting, number, printable
from distrl.runtime.checking import Findings

MOST_KEYS = 20


def in_words(findings: Findings) -> dict[str, str]:
    lines = _env_lines(findings) if findings["env"] else {}
    lines |= _data_lines(findings["data"]) if findings["data"] else {}
    return lines | _plan_lines(findings) | _notes(findings)


def _data_lines(data: Findings) -> dict[str, str]:
    episodes = "none. The table is one stream, and is held out in stretches"
    if data["episodes"] is not None:
        ended = data["terminations"]
        episodes = f"{data['episodes']:,}: {ended:,} end in a terminal row, and the rest are cut"
    gaps = "no pause cuts an episode"
    if data["max_gap"] is not None:
        gaps = (
            f"{counted(data['gaps'], 'pause')} of more than {number(data['max_gap'])}, each a cut"
        )
    lines = {
        "logs": f"{counted(data['rows'], 'row')} give {counted(data['steps'], 'step')}, with a "
        f"mean reward of {number(data['mean_reward'])}",
        "episodes": episodes,
        "gaps": f"{gaps}; {counted(data['incomplete'], 'row')} cut for an empty cell",
    }
    if data["columns"]:
        lines["columns"] = printable("; ".join(map(_column, data["columns"]["observation"])))
    if counts := data["actions"].get("counts"):
        shares = (f"{name}: {n:,} ({n / data['steps']:.0%})" for name, n in counts.items())
        lines["logged actions"] = printable(f"discrete. {'; '.join(shares)}")
    else:
        lines["logged actions"] = "continuous, from {low} to {high}".format(**data["actions"])
    held = data["held_out"] and "{:,} to choose the policy, and {:,} to test it".format(
        *data["held_out"]
    )
    return lines | {"held out": held or "none, so no value can be estimated"}


def _column(column: Findings) -> str:
    listed = ", ".join(map(str, column["values"] or ()))
    kind = f"a category ({listed:.80})" if listed else "numbers"
    return f"{column['name']}: {kind}{', with empty cells' * column['has_gaps']}"


def _env_lines(findings: Findings) -> dict[str, str]:
    env, random = findings["env"], findings["random_policy"]
    native = ", through its own vector env" if env["native_vector"] else ""
    native = ", each env in a process of its own" if env["stepping"] == "processes" else native
    mask = f", with a mask from its {env['action_mask']}" if env["action_mask"] else ""
    inputs = "; ".join(f"{key}: {text}" for key, text in env["inputs"].items())
    played = f"no episode has finished in {random['steps']:,} steps"
    if random["episodes"]:
        played = f"scores {number(random['score'])} over {counted(random['episodes'], 'episode')}"
    return {
        "env": f"{env['name']}, {env['steps_per_second']:,.0f} steps/s in one actor{native}",
        **({"players": _teams(env["teams"])} if env["teams"] else {}),
        "observations": env["observation_space"],
        "read as": inputs.removeprefix("observation: "),
        "actions": env["action_space"] + mask,
        "random policy": played,
    }


def _teams(teams: list[list[str]]) -> str:
    listed = [printable(f"{', '.join(team):.200}") for team in teams]
    return (
        f"one team: {listed[0]}"
        if len(teams) == 1
        else f"{len(teams)} teams: {' against '.join(listed)}"
    )


def _plan_lines(findings: Findings) -> dict[str, str]:
    config, roles, memory = findings["config"], findings["processes"], findings["memory"]
    size, rate = machine.describe_bytes, findings["updates_per_step"]
    name = config["agent"]["name"]
    acting = "" if roles["actors_device"] == "cpu" else f" (acting on {roles['actors_device']})"
    fewer = f"{roles['envs_each'] - 1} or " if roles["envs"] % (roles["actors"] or 1) else ""
    envs = fewer + counted(roles["envs_each"], "env")
    processes = [
        f"{counted(roles['actors'], 'actor')} of {envs}{acting}" if roles["actors"] else "no actor",
        counted(roles["shards"], "shard"),
        counted(roles["evaluators"], "evaluator"),
        f"the learner on {roles['learner_device']}",
    ]
    updates = "as many as the learner can make"
    if rate:
        updates = f"{rate:.3g} per step, each on a batch of {config['learner']['batch_size']}"
    needs = f"about {size(memory['replay_bytes'])} of the {size(memory['free_bytes'])} free"
    if memory["replay_disk_bytes"]:
        needs += f", and {size(memory['replay_disk_bytes'])} of disk"
    memory_line = f"a full replay needs {needs}"
    if not roles["shards"]:
        if not findings["learns_from_rollouts"]:
            rounds = rate and f"one for each round of at least {1 / rate:,.0f} steps"
            updates = rounds or "one whenever episodes end"
        memory_line = "this agent has no replay, so the replay settings play no part"
    if memory["cache_bytes"]:
        memory_line += f"; the device cache needs {size(memory['cache_bytes'])}"
    if memory["dictionary_bytes"]:
        memory_line += f"; the dictionaries need up to {size(memory['dictionary_bytes'])}"
    if memory["episode_bytes"]:
        memory_line += (
            f"; steps on their way to the learner need up to {size(memory['episode_bytes'])}"
        )
    return {
        "agent": f"{name}, which acted, updated, saved and loaded" if ":" in name else name,
        "network": findings["network"],
        "processes": f"runtime {config['runtime']}: {', '.join(processes)}",
        **findings["device"]["reasons"],
        "updates": updates,
        "memory": memory_line,
        "checkpoints": f"at least {size(memory['checkpoint_bytes'])} of disk in the end",
    }


def _notes(findings: Findings) -> dict[str, str]:
    config, env, notes = findings["config"], findings["env"], {}
    if findings["secrets"]:
        notes["secrets"] = f"{', '.join(findings['secrets'])}, which only {SECRETS} will hold"
    if files := findings["cluster_files"]:
        data = [file for file in files if not file.endswith(".py")]
        code = counted(len(files) - len(data), "Python file")
        notes["on a cluster"] = f"these travel to the nodes: {', '.join([code, *data])}"
    if env is None:
        return notes
    if env["info_keys"]:
        shown, more = env["info_keys"][:MOST_KEYS], len(env["info_keys"]) - MOST_KEYS
        notes["metrics"] = f"from info: {', '.join(shown)}" + f" and {more:,} more" * (more > 0)
    if (metric := config["eval"]["metric"]) not in ("score", *env["info_keys"]):
        notes["warning"] = f"eval.metric is {metric}, which no random episode gave"
    remarks = list(findings["notes"])
    if waited := env["waiting_seconds"]:
        advice = for_waiting(env["stepping"])
        remarks.append(
            f"The env waits about {number(round(1000 * waited))} ms in a step. {advice}."
        )
    if not env["has_time_limit"]:
        remarks.append(
            "The env declares no time limit, so evaluation cuts episodes at "
            f"{config['env']['cutoff_steps']:,} steps, or at twice the longest that training "
            "has seen end. env.max_episode_steps sets a limit."
        )
    for index, remark in enumerate(remarks, 1):
        notes["note" if len(remarks) == 1 else f"note {index}"] = remark
    return notes
