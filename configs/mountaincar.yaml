# Double DQN on MountainCar-v0.
# Needs: nothing more
# Reaches: -115, within 100,000 steps
extends: dqn
env:
  id: MountainCar-v0
agent:
  reward_scale: 1
  n_step: 5
  loss: squared
  epsilon: ladder
learner:
  lr: 1e-3
eval:
  episodes: 32
stop:
  score: -106
