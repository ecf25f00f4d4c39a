"""Many runs from one command: configs × a grid of settings × seeds."""
