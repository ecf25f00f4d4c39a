"""Rejax's PPO on the work of bench-ppo, with the env compiled into the update: SECONDS.

Prints steps/s after it has compiled.
"""

import sys
import time

import jax
from rejax import PPO

ENVS, STEPS, ROUNDS = 16, 128, 20


def main(seconds: float) -> float:
    ppo = PPO.create(
        env="CartPole-v1",
        num_envs=ENVS,
        num_steps=STEPS,
        num_epochs=4,
        num_minibatches=4,
        max_grad_norm=0.5,
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "relu"},
    )

    @jax.jit
    def train(state):
        return jax.lax.fori_loop(0, ROUNDS, lambda _, one: ppo.train_iteration(one), state)

    state = ppo.init_state(jax.random.PRNGKey(0))
    for _ in range(2):  # The first call changes the state's types, so the second compiles too.
        state = jax.block_until_ready(train(state))
    calls, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        state, calls = jax.block_until_ready(train(state)), calls + 1
    return calls * ROUNDS * ENVS * STEPS / (time.perf_counter() - started)


if __name__ == "__main__":
    print(main(float(sys.argv[1])))
