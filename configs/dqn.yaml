# Double DQN, with sound defaults for any env with discrete actions.
# Needs: env.id
# Reaches: see docs/performance.md
agent:
  name: dqn
  tau: 0.02
