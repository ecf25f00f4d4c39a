# SAC, with sound defaults for an unknown env with continuous actions.
# Needs: env.id
# Reaches: the usual marks on Pendulum, LunarLanderContinuous and Hopper
agent:
  name: sac
  reward_scale: auto
