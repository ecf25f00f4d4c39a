"""Starting or joining a Ray, and bringing the user's code to its processes."""
