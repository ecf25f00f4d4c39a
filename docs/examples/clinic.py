"""A SimPy model of a clinic with two doctors, which decides who is seen and who is sent on."""

import random

import gymnasium as gym
import numpy as np
import simpy

from distrl.simulators import from_loop

HOURS, DOCTORS, WAITING_COST = 8, 2, 4.0
"""The cost is for each hour that a patient waits."""


def day(decide, seed):
    rng, clock = random.Random(seed), simpy.Environment()
    doctors, earned = simpy.Resource(clock, DOCTORS), 0.0

    def observe(fee=0.0, hours=0.0):
        return np.float32([clock.now, doctors.count + len(doctors.queue), fee, hours])

    def patient(hours):
        nonlocal earned
        with doctors.request() as turn:
            came = clock.now
            yield turn
            earned -= WAITING_COST * (clock.now - came)
            yield clock.timeout(hours)

    def arrivals():
        nonlocal earned
        while clock.now < HOURS:
            fee, hours = rng.uniform(1, 10), rng.uniform(0.2, 1.5)
            reward, earned = earned, 0.0
            if decide(observe(fee, hours), reward):
                earned += fee
                clock.process(patient(hours))
            yield clock.timeout(rng.expovariate(6))

    clock.process(arrivals())
    clock.run()
    return observe(), earned


def clinic():
    return from_loop(day, gym.spaces.Box(0, np.inf, (4,)), gym.spaces.Discrete(2))


def if_there_is_room(observation):
    """The rule in use: take a patient unless another is waiting already."""
    return int(observation[1] <= DOCTORS)
