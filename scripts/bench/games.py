"""Trains a preset on a game with a known answer, and checks its best policy against that."""

import argparse
import functools
import json
import subprocess
import tempfile
from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

HISTORIES = ("", "p", "b", "pb")
EXPLOITABILITY = """
import json, sys, pyspiel
from open_spiel.python import policy
from open_spiel.python.algorithms import exploitability
table = policy.TabularPolicy(game := pyspiel.load_game("kuhn_poker"))
for key, chances in json.load(sys.stdin).items():
    table.policy_for_key(key)[:] = chances
print(exploitability.exploitability(game, table))
"""


class Kuhn(AECEnv):
    """Action 0 passes, and 1 bets."""

    metadata: ClassVar = {"name": "kuhn"}
    possible_agents = ("player_0", "player_1")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (9,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.cards, self.history = self.rng.permutation(3)[:2], ""
        self.agents, self.agent_selection = list(self.possible_agents), "player_0"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {name: {} for name in self.agents}

    def observe(self, agent):
        return kuhn_observation(self.cards[int(agent[-1])], self.history)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.history += "pb"[action]
        self.agent_selection = self.agents[len(self.history) % 2]
        if self.history not in HISTORIES:
            showdown = (1 if self.cards[0] > self.cards[1] else -1) * (1 + (self.history != "pp"))
            won = {"bp": 1, "pbp": -1}.get(self.history, showdown)
            self.rewards = {"player_0": won, "player_1": -won}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def kuhn_observation(card, history):
    seen = np.zeros(9, np.float32)
    seen[[card, *(3 + 2 * place + (move == "b") for place, move in enumerate(history))]] = 1
    return seen


def kuhn(run):
    import harness

    import distrl

    policy = distrl.load_policy(run)
    table = {
        f"{card}{history}": policy.probabilities(
            kuhn_observation(card, history), player=f"player_{len(history) % 2}"
        ).tolist()
        for card in range(3)
        for history in HISTORIES
    }
    command = [harness.peer_python("openspiel"), "-c", EXPLOITABILITY]
    found = subprocess.check_output(command, input=json.dumps(table), text=True)
    return f"an exploitability of {float(found):.4f}"


def tictactoe(run):
    import distrl

    policy = distrl.load_policy(run, actions="greedy")
    grid = np.arange(9).reshape(3, 3)
    lines = [*grid, *grid.T, grid.diagonal(), grid[::-1].diagonal()]

    @functools.cache
    def losses(board, seat):
        """The lines of play from this position that the policy loses."""
        cells, mover = np.array(board), np.count_nonzero(board) % 2
        if any((cells[line] == 2 - mover).all() for line in lines):
            return int(mover == seat)
        moves = np.flatnonzero(cells == 0)
        if mover == seat and len(moves):
            planes = np.stack([cells == 1 + mover, cells == 2 - mover], 1).reshape(3, 3, 2)
            seen = {"observation": planes.astype(np.int8), "action_mask": cells == 0}
            moves = [policy.act(seen, player=f"player_{1 + mover}")]
        return sum(losses((*board[:m], 1 + mover, *board[m + 1 :]), seat) for m in moves)

    return f"{[losses((0,) * 9, seat) for seat in (0, 1)]} lines of play lost, by seat"


def two_moves_ahead(observation, action_mask):
    """For connect four: it wins if it can, and otherwise avoids a move that lets the other win."""
    planes = observation["observation"].astype(int)
    board, moves = planes[..., 0] - planes[..., 1], np.flatnonzero(action_mask)

    def after(cells, column, side):
        cells = cells.copy()
        cells[np.flatnonzero(cells[:, column] == 0)[-1], column] = side
        return cells

    def wins(cells, side):
        own = np.pad(cells == side, ((0, 1), (0, 1))).ravel()
        bits = int.from_bytes(np.packbits(own).tobytes())
        return any(bits & bits >> n & bits >> 2 * n & bits >> 3 * n for n in (1, 7, 8, 9))

    def worth(column):
        if wins(cells := after(board, column, 1), 1):
            return 1
        return -any(wins(after(cells, one, -1), -1) for one in np.flatnonzero(cells[0] == 0))

    worths = np.array(list(map(worth, moves)))
    return int(np.random.choice(moves[worths == worths.max()]))


def connect_four(run):
    import distrl
    from distrl.experiments.tournament import tournament

    won = [
        distrl.evaluate(run, 400, opponent=one).info["won"] for one in ("random", two_moves_ahead)
    ]
    rated = {
        one["policy"]: one["rating"] for one in tournament([str(run.path)], 20, 0, True)["ratings"]
    }
    order = sorted(rated, key=lambda name: (" at " not in name, len(name), name))
    ratings = ", ".join(f"{rated[name]:.0f}" for name in order)
    return (
        f"wins {won[0]:.1%} against random and {won[1]:.1%} against the search; ratings {ratings}"
    )


def speaker_listener(run):
    import distrl

    return f"a score of {distrl.evaluate(run, 1000).mean:.2f}"


GAMES = {
    "tictactoe": (tictactoe, "self-play", ["env.id=pettingzoo.classic.tictactoe_v3:env"]),
    "kuhn": (kuhn, "self-play", [f"env.id={__file__}:Kuhn"]),
    "connect-four": (connect_four, "connect-four", []),
    "speaker-listener": (speaker_listener, "speaker-listener", []),
}

if __name__ == "__main__":
    import distrl

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=GAMES)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    check, preset, own = GAMES[arguments.game]
    with tempfile.TemporaryDirectory() as folder:
        given = [f"run_dir={folder}/run", *own, *arguments.overrides]
        trained = distrl.train(preset, given, progress=False)
        steps, seconds = trained.summary["env_steps"], trained.summary["seconds"]
        print(f"{arguments.game} {arguments.overrides}: {steps:,} steps in {seconds:.0f} s")
        print(check(trained))
