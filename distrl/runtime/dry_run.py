"""Making a user's agent act, update, save and load once, on frames that the env has shown."""

import tempfile
from pathlib import Path

from distrl.networks.devices import CPU, torch_state
from distrl.roles.learner import rehearsal
from distrl.runtime.plan import Plan
from distrl.storage.checkpoints.statefile import read_state, write_state


def dry_run(plan: Plan) -> None:
    """Raises what a run would raise."""
    agent = plan.agent
    with torch_state(threads=1, seed=plan.config.seed), tempfile.TemporaryDirectory() as folder:
        model, acting = agent.model(), agent.model(only_acts=True)
        trainer = agent.trainer(model)
        chunk = rehearsal.played(agent, rehearsal.behaviour_of(agent, acting), plan.env.frames)
        for name, read in (("value", model.values), ("q_values", model.q_values)):
            if hasattr(model.module, name):
                read(rehearsal.observed(agent, plan.env.frames))
        for _ in range(2):  # The second update is that of the loaded state.
            rehearsal.learn_from(chunk, agent, trainer, CPU)
            trainer.metrics()
            write_state(
                Path(folder), {"model": model.state_dict(), "trainer": trainer.state_dict()}
            )
            state, model = read_state(Path(folder)), agent.model()
            model.load_state_dict(state["model"])
            trainer = agent.trainer(model)
            trainer.load_state_dict(state["trainer"])
