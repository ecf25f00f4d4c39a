"""Small envs with habits on which a trainer can go wrong in silence."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Lamp(gym.Env):
    """One of two lamps is lit, and pressing its button pays 1. There are `length` steps."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)
    length = 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.light(), {}

    def step(self, action):
        reward, self.steps = self.reward(action), self.steps + 1
        return self.light(), float(reward), self.steps == self.length, False, self.info()

    def light(self):
        self.lit = int(self.np_random.integers(2))
        return np.float32([self.lit == 0, self.lit == 1])

    def reward(self, action):
        return action == self.lit

    def info(self):
        return {}


class Lottery(Lamp):
    """Every policy is worth 0."""

    length = 1

    def reward(self, action):
        return 10 * self.np_random.standard_normal()


class Weather(Lamp):
    """Pressing the right button pays 1, which the weather dwarfs."""

    length = 1

    def reward(self, action):
        return super().reward(action) + 20 * self.np_random.standard_normal()


class Invoice(Lamp):
    """It pays 1 a step, and charges 1,000 at the 150th."""

    length = 150

    def reward(self, action):
        return -1000 if self.steps == 149 else 1


class Solver(Lamp):
    """In a third of its episodes, it loses 2 a step and raises at the fourth. Others pay 5."""

    def reset(self, **options):
        first = super().reset(**options)
        self.is_doomed = self.np_random.random() < 1 / 3
        return first

    def reward(self, action):
        if self.is_doomed and self.steps == 3:
            raise ArithmeticError("no solution")
        return -2 if self.is_doomed else 1


class Courier(Lamp):
    """It arrives with its fourth right press, and only then says when."""

    length = 6

    def reset(self, **options):
        self.right = 0
        return super().reset(**options)

    def step(self, action):
        seen, reward, ended, cut, _ = super().step(action)
        self.right += reward
        info = {"arrival": self.steps, "arrived": True} if self.right == 4 else {}
        return seen, reward, ended or bool(info), cut, info


class Diary(Lamp):
    """Each reset turns to the next of 21 pages, and a step pays its number."""

    length, page = 1, -1

    def reset(self, **options):
        self.page = (self.page + 1) % 21
        return super().reset(**options)

    def reward(self, action):
        return self.page


class Dice(Lamp):
    def reward(self, action):
        return np.random.random()


class Turnstile(Lamp):
    """It shows nothing, and opens once both buttons have been pressed. Each step costs 1."""

    def reset(self, **options):
        self.pressed = set()
        return super().reset(**options)[0] * 0, {}

    def step(self, action):
        self.pressed.add(int(action))
        self.steps += 1
        return np.zeros(2, np.float32), -1.0, len(self.pressed) == 2, self.steps == 30, {}


class Shop(Lamp):
    """Button 1 pays `sign`."""

    def __init__(self, sign=1, **others):
        self.sign, self.others = sign, others

    def reward(self, action):
        return self.sign * action


class Thermometer(Lamp):
    """The lamps are as bright as `scale`. A third reading stays at `level`."""

    observation_space = spaces.Box(0, 100, (3,))

    def __init__(self, level=20.0, scale=1.0):
        self.level, self.scale = level, scale

    def light(self):
        return np.float32([*self.scale * super().light(), self.level])


class Board(Lamp):
    """Its mask is what it is given. An action that is not `legal` raises."""

    def __init__(self, sizes, mask, legal):
        self.action_space, self.legal = spaces.MultiDiscrete(sizes), set(map(tuple, legal))
        self.action_masks = lambda: np.array(mask, bool)

    def reward(self, action):
        assert tuple(action) in self.legal, action
        return action[0] == self.lit


class Pool(gym.vector.VectorEnv):
    """Episodes of one step, from a stream that only its maker seeds."""

    metadata: ClassVar = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = Lamp.observation_space, Lamp.action_space

    def __init__(self, **options):
        self.num_envs, self.rng = options.get("num_envs", 1), np.random.default_rng(42)

    def reset(self, *, seed=None, options=None):
        self.is_over = False
        return np.zeros((self.num_envs, 2), np.float32), {}

    def step(self, actions):
        count, self.is_over = self.num_envs, not self.is_over
        over = np.full(count, self.is_over)
        return np.zeros((count, 2), np.float32), self.rng.random(count), over, over & False, {}
