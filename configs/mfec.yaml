# Model-free episodic control, with sound defaults for a deterministic env with discrete actions.
# Needs: env.id
# Reaches: the shortest path of FrozenLake without slipping
agent:
  name: mfec
  reward_scale: auto
  epsilon: {start: 1.0, end: 0.005, steps: 30_000}
learner:
  device: cpu
stop:
  steps: 200_000
