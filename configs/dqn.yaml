# Double DQN, with sound defaults for an unknown env with discrete actions.
# Needs: env.id
# Reaches: the usual marks on CartPole, LunarLander, FrozenLake, Taxi and CliffWalking
agent:
  name: dqn
  reward_scale: auto
  tau: 0.02
  epsilon: {start: 1.0, end: 0.05, steps: 30_000}
learner:
  lr: {start: 1e-3, end: 1e-4, steps: 300_000}
