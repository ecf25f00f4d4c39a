# NAF, with sound defaults for an unknown env with continuous actions.
# Needs: env.id
# Reaches: see its presets pendulum, lunarlander-continuous and reacher
agent:
  name: naf
  reward_scale: auto
  noise_scale: {start: 1.0, end: 0.3, steps: 20_000}
network:
  hidden: [256, 256]
