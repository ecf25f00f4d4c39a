# IQN with Munchausen targets, with sound defaults for an unknown env with discrete actions.
# Needs: env.id
# Reaches: the usual marks on CartPole and LunarLander
agent:
  name: iqn
  reward_scale: auto
  tau: 0.02
  epsilon: {start: 1.0, end: 0.02, steps: 30_000}
network:
  hidden: [128]
replay:
  alpha: 0.2
learner:
  batch_size: 128
  lr: {start: 1e-3, end: 1e-4, steps: 300_000}
