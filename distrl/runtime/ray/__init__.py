"""The runtime that gives each role a Ray process. Begin with `runner`, and `supervisor`."""
